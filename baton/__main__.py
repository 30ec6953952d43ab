import sys
from pathlib import Path

if not sys.flags.safe_path:
    sys.path[0] = str(Path(__file__).parents[1])  # not the current folder, which may have a server.py of its own

from baton.cli import main

sys.exit(main())
