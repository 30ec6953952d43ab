"""Kills and freezes processes under load, and checks that no stream is lost and no token changes.

python -m benchmarks.chaos --rounds 50                   # workers, under the soak's load
python -m benchmarks.chaos --rounds 50 --family qwen3.5
python -m benchmarks.chaos --faults 1000                 # routers, workers, etcd and the KV store, with a tiny model
"""

import random
import shutil
import signal
import tempfile
from collections import Counter
from pathlib import Path

import uvloop

from benchmarks.replicated.faults import outlive
from benchmarks.servers import parser_for
from benchmarks.soak.checkpoints import Models, write_tiny_model
from benchmarks.soak.clients import Load
from benchmarks.soak.disturbances import Disturbances
from benchmarks.soak.fleet import Fleet
from benchmarks.soak.rig import node, rigged
from benchmarks.tiny_families import FAMILIES
from engine.weights.files import model_folder

WORKER_TIMEOUT, CLIENTS = 3, 4
FLEET = ["--prefill-workers", "2", "--decode-workers", "2", "--local-prefill-tokens", "0", "--max-total-tokens", "8192"]
FLEET += ["--speculative-algorithm", "NGRAM", "--speculative-num-steps", "2", "--worker-timeout", str(WORKER_TIMEOUT)]


def run(model: Path, log: Path, rounds: int, new_tokens: int, seed: int = 0) -> Counter[str]:
    fleet = Fleet([node(log.stem, log.parent, models := Models([model]), "serve", *FLEET)])
    with rigged(fleet, models, Load(CLIENTS, new_tokens, seed)) as rig:
        rng = random.Random(seed)
        disturb = Disturbances(rig, rng)
        disturb.spares_last = False
        for number in range(rounds):
            role = "prefill" if number % 3 == 2 else "decode"
            if number % 2:
                disturb.kill(role)
            else:  # one in four may wake before the router has given it up
                disturb.freeze(role, rng.uniform(0, WORKER_TIMEOUT) if number % 8 == 4 else None)
            print(f"round {number + 1}: {'killed' if number % 2 else 'froze'} a {role} worker", flush=True)
            rig.let_clients_work()
        rig.rest()
        return rig.totals() + disturb.totals


def main() -> None:
    parser = parser_for(__doc__)
    amount = parser.add_mutually_exclusive_group()
    amount.add_argument("--rounds", type=int, default=50)
    amount.add_argument("--faults", type=int, help="on a fleet with two of everything; needs `make services`")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--family", choices=FAMILIES, help="run a tiny random checkpoint of it, not --model-path")
    options = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that etcd and the store are stopped too
    log = Path(tempfile.mkdtemp(prefix="baton-chaos-")) / "fleet.log"
    print(f"The fleet's log is {log}, which is kept if the run fails.", flush=True)
    is_tiny = options.family or options.faults
    model = write_tiny_model(log.parent / "model", options.family) if is_tiny else model_folder(options.model_path)
    if options.faults:
        totals = uvloop.run(outlive(model, log, options.faults, options.new_tokens, options.seed))
    else:
        totals = run(model, log, options.rounds, options.new_tokens, options.seed)
    shutil.rmtree(log.parent)
    print("No stream was lost and no token changed.")
    for name, count in sorted(totals.items()):
        print(f"{count:15,}  {name}")


if __name__ == "__main__":
    main()
