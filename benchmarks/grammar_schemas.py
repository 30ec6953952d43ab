"""How many real schemas are enforced exactly, and how long they take to compile.

python -m benchmarks.grammar_schemas accuracy JSONSCHEMABENCH [--suite JSON_SCHEMA_TEST_SUITE]
python -m benchmarks.grammar_schemas compile JSONSCHEMABENCH

The folders are checkouts of guidance-ai/jsonschemabench and json-schema-org/JSON-Schema-Test-Suite.
"""

import argparse
import json
import multiprocessing
import os
import random
import shutil
import statistics
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import httpx
from huggingface_hub import hf_hub_download
from llguidance import LLMatcher
from tokenizers import Tokenizer

from benchmarks.random_model import LLAMA_8B, write_random_model
from benchmarks.rounds import header, row
from benchmarks.servers import MODEL, baton, parser_for, serving
from engine.grammar.compiler import GrammarCompiler
from engine.grammar.libraries import BYTES
from engine.request import Grammar
from server.tools.fields import Function, Offer
from server.tools.formats import HERMES
from server.tools.grammar import reply_constraints
from server.tools.parser import Expected

Case = dict[str, Any]  # a schema, and tests that each have data and say whether that is valid
Verdicts = list[bool] | None  # whether each test's data is allowed; None if the schema is refused

DRAFTS = ("draft4", "draft6", "draft7", "draft2019-09", "draft2020-12")
LIBRARY_SECONDS = 20
# Only the tokenizer matters to a grammar, so the model is as small as can be.
TINY = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
TINY |= {"num_key_value_heads": 1, "max_position_embeddings": 65536}
OUTCOMES = ("Wholly right", "Refused", "Forbids a valid instance", "Allows an invalid instance")


def maskbench(folder: Path, count: int, seed: int) -> list[Case]:
    files = random.Random(seed).sample(sorted((folder / "maskbench" / "data").glob("*.json")), count)
    return [{"tests": [], **json.loads(file.read_bytes()), "name": file.stem} for file in files]


def suite(folder: Path) -> Iterator[Case]:
    """With the optional tests, but for draft 7's on contentMediaType, which later drafts made an annotation."""
    for draft in DRAFTS:
        declared = {"$schema": f"http://json-schema.org/draft-0{draft[-1]}/schema#"} if len(draft) == 6 else {}
        for file in sorted((folder / "tests" / draft).rglob("*.json")):
            for case in json.loads(file.read_bytes()) if not file.match("optional/content.json") else ():
                schema = declared | case["schema"] if isinstance(case["schema"], dict) else case["schema"]
                yield case | {"schema": schema, "name": f"{draft}/{file.stem}: {case['description']}"}


def texts(case: Case) -> list[str]:
    """A lone surrogate can be written only as an escape."""
    written = (json.dumps(test["data"], ensure_ascii=False) for test in case["tests"])
    return [text.encode(errors="backslashreplace").decode() for text in written]


def through_server(http: httpx.Client, tokenizer: Tokenizer, eos: int, closed: bool, case: Case) -> Verdicts:
    """An instance is given as the reply so far. It is allowed if the server takes it, and can then end the reply."""
    tag = {"format": {"type": "json_schema", "json_schema": case["schema"], "closed": False}}
    constraint = {"json_schema": json.dumps(case["schema"])} if closed else {"structural_tag": json.dumps(tag)}

    def after(ids: list[int]) -> int | None:
        sampling = constraint | {"temperature": 0, "logit_bias": {eos: 100}}
        body = {"input_ids": [100], "resume_ids": ids, "sampling_params": sampling | {"max_new_tokens": len(ids) + 1}}
        response = http.post("/generate", json=body)
        if response.status_code == 400 and "is refused" in response.text:
            return None
        assert response.status_code == 200, f"{case['name']}: {response.text}"
        return response.json()["output_ids"][0]

    if after([]) is None:
        return None
    return [after(tokenizer.encode(text, add_special_tokens=False).ids) == eos for text in texts(case)]


def llguidance_alone(case: Case) -> Verdicts:
    grammar = LLMatcher.grammar_from_json_schema(json.dumps(case["schema"]))
    if (matcher := LLMatcher(BYTES.llguidance, grammar, log_level=0)).is_error():
        return None
    return [matcher.deep_copy().consume_tokens([*text.encode(), 256]) for text in texts(case)]


def xgrammar_alone(case: Case) -> Verdicts:
    import xgrammar

    compiled = BYTES.xgrammar.compile_json_schema(json.dumps(case["schema"]), strict_mode=False)
    matchers = [(xgrammar.GrammarMatcher(compiled), text) for text in texts(case)]
    return [matcher.accept_string(text) and matcher.accept_token(256) for matcher, text in matchers]


def isolated(judge: Callable[[Case], Verdicts], cases: list[Case]) -> Iterator[Verdicts]:
    """A library that fails, crashes or runs out of time has refused the schema. Its warnings are dropped."""
    cases = cases[::-1]
    while cases:
        with multiprocessing.get_context("fork").Pool(1, lambda: os.dup2(os.open(os.devnull, os.O_WRONLY), 2)) as pool:
            while cases:
                try:
                    yield pool.apply_async(judge, [cases.pop()]).get(LIBRARY_SECONDS)
                except multiprocessing.TimeoutError:
                    yield None
                    break
                except Exception:
                    yield None


def report(name: str, cases: list[Case], results: Iterator[Verdicts], explain: bool = False) -> None:
    counts = Counter[str]()
    for case, verdicts in zip(cases, results, strict=True):
        wrong = {
            allowed for allowed, test in zip(verdicts or (), case["tests"], strict=False) if allowed != test["valid"]
        }
        counts[OUTCOMES[1 if verdicts is None else 3 if True in wrong else 2 if wrong else 0]] += 1
        if explain and True in wrong:
            print(f"{case['name']} allows an invalid instance")
    row(name, len(cases), *(counts[each] for each in OUTCOMES))


def accuracy(options: argparse.Namespace, folder: Path, tokenizer: Tokenizer) -> None:
    sets = {"maskbench": maskbench(options.bench, options.count, options.seed)}
    sets |= {"test suite": list(suite(options.suite))} if options.suite else {}
    header("", "Schemas", *OUTCOMES)
    eos = tokenizer.get_vocab_size()
    write_random_model(folder, LLAMA_8B | TINY | {"vocab_size": eos + 1, "eos_token_id": eos})
    command = baton(str(folder), "--prefill-workers", "0", "--max-total-tokens", "131072")
    with serving(command) as server, httpx.Client(base_url=server.url, timeout=600, trust_env=False) as http:
        for (name, cases), closed in product(sets.items(), (True, False)):
            with ThreadPoolExecutor(4) as threads:
                results = threads.map(partial(through_server, http, tokenizer, eos, closed), cases)
                report(f"{name}: Baton" + ("" if closed else ", `closed: false`"), cases, results, explain=True)
    assert BYTES.xgrammar  # loaded before any fork
    for name, cases in sets.items() if not options.baton_only else ():
        report(f"{name}: llguidance alone", cases, isolated(llguidance_alone, cases))
        report(f"{name}: xgrammar alone", cases, isolated(xgrammar_alone, cases))


def required_tools(count: int) -> Grammar:
    def function(index: int) -> Function:
        properties = {f"query_{index}": {"type": "string"}, f"limit_{index}": {"type": "integer"}}
        parameters = {"type": "object", "properties": properties, "required": list(properties)}
        return Function(name=f"server_{index % 9}.tool_{index}", parameters=parameters)

    offer = Offer({index: function(index) for index in range(count)}, forced=True)
    return reply_constraints([], Expected(calls=HERMES), offer, ())[0].grammar((0,))


def compile_times(options: argparse.Namespace, folder: Path, tokenizer: Tokenizer) -> None:
    """From a worker's question to its matcher, refusals included. Nothing is cached."""
    with closing(GrammarCompiler(folder, tokenizer.get_vocab_size(), cache_bytes=0)) as compiler:

        def milliseconds(grammar: Grammar, must_compile: bool = True) -> float:
            started = time.perf_counter()
            error = compiler.matcher(grammar).exception(600)
            assert not (error and must_compile), error
            return 1000 * (time.perf_counter() - started)

        print(f"a worker's first grammar: {milliseconds(Grammar('regex', 'a', (0,))):.0f} ms")
        cases = maskbench(options.bench, options.count, options.seed)
        times = [milliseconds(Grammar("json_schema", json.dumps(case["schema"]), (0,)), False) for case in cases]
        ranks = statistics.quantiles(times, n=100)
        print(f"schemas: median {ranks[49]:.1f} ms, p90 {ranks[89]:.0f}, p99 {ranks[98]:.0f}, most {max(times):.0f}")
        for count in 30, 256, 1024:
            times = [milliseconds(required_tools(count)) for _ in range(3)]
            print(f"{count} required tools: {statistics.median(times):.0f} ms")


def main() -> None:
    parser = parser_for(__doc__, None)
    parser.add_argument("measure", choices=["accuracy", "compile"])
    parser.add_argument("bench", type=Path)
    parser.add_argument("--suite", type=Path)
    parser.add_argument("--baton-only", action="store_true")
    parser.add_argument("--count", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--tokenizer", default=MODEL)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        file = shutil.copy(hf_hub_download(options.tokenizer, "tokenizer.json"), folder)
        tokenizer = Tokenizer.from_file(str(file))
        tokenizer.encode_special_tokens = True
        (accuracy if options.measure == "accuracy" else compile_times)(options, Path(folder), tokenizer)


if __name__ == "__main__":
    main()
