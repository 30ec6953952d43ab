"""How much memory the default fleet frees for a trainer, and how long it takes to release and resume.

python -m benchmarks.release

Other flags go to `baton serve`. Memory is what its processes have mapped, with a shared page counted once, and all of
every shared matrix that any of them holds open, mapped or not. A release also trims the heaps, so it can free more
than the KV.
"""

import time
from contextlib import suppress
from pathlib import Path
from statistics import median
from typing import Any

from benchmarks.memory import cached_kv_bytes, weight_bytes
from benchmarks.rounds import header, row
from benchmarks.servers import Server, baton, parser_for, serving
from engine.machine.shared_files import SharedFiles

MB = 1e6


def memory(server: Server) -> int:
    total, shared = 0, {}
    for process in server.processes():
        own = Path(f"/proc/{process.pid}")
        sizes = dict(line.split()[:2] for line in (own / "smaps_rollup").read_text().splitlines())
        total += (int(sizes["Pss_Anon:"]) + int(sizes["Pss_File:"])) << 10
        for link in (own / "fd").iterdir():
            with suppress(FileNotFoundError):
                if link.readlink().parent == SharedFiles().folder:
                    shared[link.stat().st_ino] = link.stat().st_blocks * 512
    return total + sum(shared.values())


def timed(server: Server, path: str, *tags: str) -> float:
    began = time.perf_counter()
    server.call(path, tags=tags)
    return time.perf_counter() - began


def reply(server: Server, tokens: int) -> Any:
    sampling = {"max_new_tokens": 8, "sampling_seed": 1}
    answer = server.call(
        "/generate", input_ids=list(range(100, 100 + tokens)), sampling_params=sampling, return_logprob=True
    )
    return answer.json()["meta_info"]["output_token_logprobs"]


def main() -> None:
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--prompt-tokens", type=int, default=2000, help="what fills the KV pools")
    options, flags = parser.parse_known_args()
    weights = weight_bytes(options.model_path)
    releases, resumes = [], []
    header("MB of KV", "Freed", "MB of weights", "Freed", "MB left")
    with serving(baton(options.model_path, *flags)) as server:
        expected = reply(server, options.prompt_tokens)
        for _ in range(options.rounds):
            server.call("/resume_memory_occupation", tags=["weights"])  # does nothing, but every rank then reports
            kv = cached_kv_bytes(server, options.model_path)
            full, seconds = memory(server), timed(server, "/release_memory_occupation", "kv_cache")
            without_kv = memory(server)
            releases.append(seconds + timed(server, "/release_memory_occupation", "weights"))
            left = memory(server)
            freed = f"{(full - without_kv) / kv:.0%}", f"{(without_kv - left) / weights:.0%}"
            row(round(kv / MB), freed[0], round(weights / MB), freed[1], round(left / MB))
            resumes.append(timed(server, "/resume_memory_occupation", "weights", "kv_cache"))
            if reply(server, options.prompt_tokens) != expected:
                raise SystemExit("a reply differs after the resume")
    print(f"release: {median(releases):.2f} s; resume: {median(resumes):.2f} s; every reply had the same bits")


if __name__ == "__main__":
    main()
