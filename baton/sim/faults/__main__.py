import sys

from baton.sim.faults.seeds import main

sys.exit(main())
