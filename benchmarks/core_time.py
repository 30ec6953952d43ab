"""Where the cores' time goes under compare's loads, by sampling with Linux's `perf`.

python -m benchmarks.core_time --quantization int8 --loads decode,serve16 [baton's flags]

Every core is sampled. Unlike --profile, this costs the server almost nothing, and shows idle cores, threads that wait
for each other, the router and the client. The last column is the share of the limit that Baton would reach if only
products and attention took time.
"""

import os
import re
import shutil
import signal
import subprocess
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from baton.bench.prompts import Dialect, token_ids_below
from baton.bench.run import fresh_salt
from benchmarks import trials
from benchmarks.compare import Endpoint
from benchmarks.limits import Ceiling, measure_machine
from benchmarks.rounds import header, row
from benchmarks.servers import STOP_SECONDS, baton, parser_for, serving
from engine.families.config import load_config
from engine.machine.cores import usable_cores
from engine.weights.files import model_folder

SAMPLE_SECONDS = 0.001
IDLE, FOREIGN = "Idle", "Other programs"
KINDS = {  # the first that matches a sample's "thread pid time: address symbol (library)"
    "Waiting": r"::(Pool|Signal|Stream|BusyFlags)::(?!for_)|^ *baton-.*\((\[|.*/lib(c|stdc))",
    "Attention": r"::(attend|score|mix)|[Ss]egment",
    "Products": r"Product|Panel|linear|experts|finish_block",
    "Other kernels": r"_native\.so",
    "Python and sockets": "",
}
COLUMNS = "Products", "Attention", "Other kernels", "Python and sockets", "Waiting", IDLE, FOREIGN


@contextmanager
def sampled(pids: set[int], shares: dict[str, float]) -> Iterator[None]:
    """Fills in each column's share of the cores' time in the block."""
    with tempfile.TemporaryDirectory() as folder:
        data, period = str(Path(folder, "perf.data")), str(round(SAMPLE_SECONDS * 1e9))
        with subprocess.Popen(
            ["perf", "record", "-qaB", "-ecpu-clock", "-kmonotonic", "-c", period, "-o", data]
        ) as perf:
            time.sleep(0.5)  # it reads every process's mappings first
            start = time.monotonic()
            try:
                yield
            finally:
                end = time.monotonic()
                perf.send_signal(signal.SIGINT)
                perf.wait(STOP_SECONDS)
        script = ["perf", "script", "-i", data, "-F", "comm,pid,time,ip,sym,dso"]
        lines = subprocess.run(script, capture_output=True, text=True, check=True).stdout.splitlines()
    samples = Counter[str]()
    for line in lines:
        if (head := re.search(r" (\d+) +(\d+\.\d+): ", line)) and start <= float(head[2]) <= end and int(head[1]):
            kinds = (kind for kind, rule in KINDS.items() if re.search(rule, line))
            samples[next(kinds) if int(head[1]) in pids else FOREIGN] += 1
    if not samples:
        raise SystemExit("perf took no samples; it needs root, or kernel.perf_event_paranoid at 0")
    total = usable_cores() * (end - start) / SAMPLE_SECONDS
    samples[IDLE] = max(0, round(total) - samples.total())  # a core that sleeps may not be sampled
    shares.update({column: samples[column] / total for column in COLUMNS})


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--loads", default="decode,prefill,serve16")
    parser.add_argument("--quantization", choices=("int8", "int4"))
    parser.add_argument("--rounds", type=int, default=3, help="the one that other programs disturb least is shown")
    parser.add_argument("--shorten", type=int, default=1, metavar="N", help="outputs are this many times shorter")
    parser.add_argument("--prefill-tokens", type=int, default=1024)
    options, flags = parser.parse_known_args()
    flags += ["--quantization", options.quantization] if options.quantization else []
    model, outputs = load_config(model_folder(options.model_path)), 128 // options.shorten
    known = {"decode": trials.decode(outputs), "prefill": trials.prefill(options.prefill_tokens)}
    known["serve16"] = trials.serve16(outputs)
    if not shutil.which("perf") or not set(options.loads.split(",")) <= known.keys():
        parser.error(f"it needs perf on the PATH, and --loads from {','.join(known)}")
    header("Load", "Tokens a second", "Of the limit", *COLUMNS, "Kernels' share of the limit")
    with serving(baton(options.model_path, "--max-total-tokens", "16384", *flags)) as server:
        endpoint = Endpoint(server.url, server, Dialect(token_ids=token_ids_below(model.vocab_size)))
        endpoint.call(endpoint.warm, 0, fresh_salt())
        pids = {os.getpid(), *(each.pid for each in server.processes())}
        for load in options.loads.split(","):
            trial, rounds, machines = known[load], [], []
            for number in range(options.rounds):
                machines.append(measure_machine())
                shares: dict[str, float] = {}
                with sampled(pids, shares):
                    rounds.append((endpoint.call(trial.measure, number, fresh_salt())[trials.SPEED], shares))
            assert trial.limit
            limit = median(trial.limit(Ceiling(each, model, options.quantization or "bf16")) for each in machines)
            speed, shares = min(rounds, key=lambda each: each[1][FOREIGN])
            cells = [speed / limit, *shares.values(), speed / limit / (shares["Products"] + shares["Attention"])]
            row(f"`{load}`", f"{speed:.3g}", *(f"{cell:.0%}" for cell in cells))


if __name__ == "__main__":
    main()
