"""Sends the requests of tests/engines.py to a fleet, and compares what comes back."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np

ALL_REMOTE = ("--local-prefill-tokens", 0)


def body(prompt, params):
    sampling = {
        name: getattr(params, name)
        for name in params.__struct_fields__
        if name not in ("seed", "choice", "top_logprobs", "score_from", "grammar", "mask", "probe_ids")
    }
    if params.grammar:
        sampling[params.grammar.kind] = params.grammar.source
    return {
        "input_ids": prompt,
        "sampling_params": {**sampling, "sampling_seed": params.seed, "ignore_eos": True, "top_k": params.top_k or -1},
        "return_logprob": True,
        "top_logprobs_num": params.top_logprobs,
        "logprob_start_len": 0 if params.score_from else -1,
        "token_ids_logprob": params.probe_ids,
        "return_sampling_mask": bool(params.mask),
        "sampling_logprobs_mode": params.mask,
    }


def served(fleet, jobs, at_once=True):
    with ThreadPoolExecutor(len(jobs) if at_once else 1) as pool:
        return [reply["meta_info"] for reply in pool.map(lambda job: fleet.generate(**body(*job)), jobs)]


def assert_same_bits(infos, replies):
    for info, reply in zip(infos, replies, strict=True):
        assert [row[:2] for row in info["output_token_logprobs"]] == [[each.logprob, each.id] for each in reply.tokens]
        assert [row[:2] for row in info["input_token_logprobs"][1:]] == [
            [each.logprob, each.id] for each in reply.scores
        ]
        masks, logprobs = (info.get(f"output_token_sampling_{name}", []) for name in ("mask", "logprobs"))
        assert [_packed(mask, np.int32) for mask in masks] == [each.mask for each in reply.tokens if each.mask]
        assert [_packed(row, np.float32) for row in logprobs] == [
            each.mask_logprobs for each in reply.tokens if each.mask
        ]
        probed = info.get("input_token_ids_logprobs", [])[1:] + info.get("output_token_ids_logprobs", [])
        assert [
            _packed([-np.inf if logprob is None else logprob for logprob, _, _ in row], np.float32) for row in probed
        ] == [each.probes for each in reply.scores + reply.tokens if each.probes]


def _packed(values, dtype):
    return np.array(values, dtype).tobytes()


def assert_all_pages_come_back(fleet):
    fleet.wait_until(
        lambda: not any(worker["pages_in_use"] + worker["rolling_pages_in_use"] for worker in fleet.workers())
    )


def as_flags(settings):
    for name, value in settings.items():
        yield f"--{name.replace('_', '-')}"
        if value is not True:
            yield value
