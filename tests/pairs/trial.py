"""Runs one case: every reply must be the plain run's, and counters must show that each feature had a part in it."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import count, takewhile
from operator import eq

from tests.checkpoints import EOS
from tests.pairs.factors import ROUNDINGS
from tests.pairs.fleets import FLEETS
from tests.pairs.models import Models
from tests.pairs.plain import TOKENIZER, Plain
from tests.pairs.streams import PREFIX, Stream
from tests.processes import wait_until

ATTEMPTS = 6  # at a wave's proofs, since a stream may be placed on a rank whose host tier lacks its prefix


class Trial(ExitStack):
    def __init__(self, root, hold, tokenizer):
        """`hold` is the file that hold.py looks for."""
        super().__init__()
        self._root, self._hold, self._tokenizer = root, hold, tokenizer

    def run(self, case):
        self._case, self._seeds, self._models = case, count(1000 * case.number), Models(case, self._root)
        self._threads = self.enter_context(ThreadPoolExecutor(8))  # first, so that it waits once the fleet has gone
        self._fleet = fleet = self.enter_context(FLEETS[case.front](case, self._models))
        fleet.check_layout()
        self._serve(self._models.folder)
        assert ("stored as" in self._plain.identity.dtype) == bool(case.layout)
        assert case.format not in ROUNDINGS or case.format in self._plain.identity.dtype
        fleet.load_lora_adapter("embeddings", self._models.adapters["embeddings"])
        for wave in case.waves:
            assert any(not (unproved := self._run_wave(wave)) for _ in range(ATTEMPTS)), (wave, unproved)
        in_use = "kv_pages_in_use", "rolling_pages_in_use"
        wait_until(lambda: not any(map(fleet.counters().__getitem__, in_use)), 150, fleet.log)
        assert "Traceback" not in fleet.log()

    def _serve(self, folder):
        self._served, self._plain = folder, self.enter_context(Plain(folder, self._models, self._tokenizer))

    def _run_wave(self, wave):
        """Gives what it failed to prove."""
        streams, fleet, plain = [Stream(ask, next(self._seeds)) for ask in wave.asks], self._fleet, self._plain
        if wave.disturbance == "router kill":
            fleet.start_doomed_router()
        if self._case.tier != "none":
            self._leave_prefixes_in_tier(streams)
        adapted = [each for each in streams if each.adapter]
        bases = [Stream(each.ask._replace(adapter="none"), each.seed) for each in adapted]
        replies = [reply.tokens for reply in plain.replies(streams + bases)]
        expected, without = replies[: len(streams)], {tuple(_ids(each)) for each in replies[len(streams) :]}
        before, disturb = fleet.counters(), getattr(self, f"_{wave.disturbance.replace(' ', '_')}")
        self._hold.touch()
        reads = [self._threads.submit(fleet.read, stream) for stream in streams]
        wait_until(lambda: all(stream.text or read.done() for stream, read in zip(streams, reads, strict=True)))
        if wave.disturbance == "router kill":  # the router that is asked has none of the streams, and so hears late
            wait_until(lambda: self._has_heard_of(streams, before), 60, fleet.log)
        begun = fleet.counters()  # before the disturbance adds its own traffic
        begun.subtract(before)
        counter = disturb()
        for read in reads:
            assert not read.done(), read.result() or "a stream ended before the disturbance"
        self._hold.unlink()
        for read in reads:
            read.result(timeout=120)
        grown = fleet.counters()
        grown.subtract(before)
        proofs = self._check_counters(begun, grown)
        proofs["adapter"] = not without & {tuple(_ids(each)) for each in expected}
        if plain is not self._plain:  # from its first difference, a stream goes on as the new weights would
            firsts = list(map(_agreeing, streams, expected))
            proofs["both weights"] = all(0 < len(it) < len(old) for it, old in zip(firsts, expected, strict=True))
            rests = self._plain.replies(streams, resumed=list(map(_ids, firsts)))
            expected = [first + rest.tokens for first, rest in zip(firsts, rests, strict=True)]
        for stream, tokens in zip(streams, expected, strict=True):
            _check_reply(stream, tokens)
        proofs[wave.disturbance] = not counter or grown[counter] >= len(streams)
        assert counter == "failovers" or not grown["failovers"], "a worker was lost"
        print(wave.disturbance, proofs)
        return [name for name, holds in proofs.items() if not holds]

    def _has_heard_of(self, streams, before):
        grown = self._fleet.counters() - before
        is_moved = grown["kv_transfer_bytes"] or self._case.transfer == "colocated"
        return is_moved and grown["rank_prompt_tokens"] >= len(streams) * PREFIX

    def _check_counters(self, begun, grown):
        case, tier = self._case, "host" if self._case.tier == "host" else "store"
        assert not (grown["kv_failed_reads"] or grown["kv_store_damaged_pages"] or grown["dropped_messages"])
        return {
            "drafter": (grown["spec_draft_tokens"] > grown["spec_accepted_tokens"] > 0) == (case.drafter != "none"),
            "tier": (begun[f"kv_{tier}_restored_tokens"] > 0) == (case.tier != "none"),
            "transfer": (begun["kv_transfer_bytes"] > 0) == (case.transfer != "colocated"),
            "back end": (begun["kv_direct_bytes"] > 0) == (case.transfer == "nixl"),
        }

    def _leave_prefixes_in_tier(self, streams):
        for stream in streams:
            self._fleet.generate([stream.prompt[:PREFIX]], model=stream.adapter or "default", max_tokens=1)
        self._fill_pools()

    def _fill_pools(self):
        """With prompts that go ahead of all others. Each goes to the idlest rank, so three reach both of two."""
        rng, length = random.Random(next(self._seeds)), self._fleet.server_info()["context_length"] - 1
        prompts = [rng.choices(range(256), k=length) for _ in range(3 if self._case.ranks.startswith("dp") else 1)]
        self._fleet.generate(prompts, max_tokens=1, priority=-1)

    # Disturbances. Each gives the counter, if it has one, that must grow by one for each stream.

    def _none(self):
        return None

    def _retraction(self):
        self._fill_pools()
        return "rebootstraps"

    def _pause(self, mode="in_place", meanwhile=lambda: None):
        self._fleet.call("/pause_generation", mode=mode)
        meanwhile()
        assert self._fleet.server_info()["paused"]
        self._fleet.call("/continue_generation")

    def _retracting_pause(self):
        self._pause("retract")
        return "rebootstraps"

    def _update_in_place(self):
        """To the same weights: with others, the reply would depend on timing."""
        self._pause(meanwhile=lambda: self._load(self._served))

    def _update(self):
        self._serve(self._models.updated if self._served == self._models.folder else self._models.folder)
        self._load(self._served)
        return "rebootstraps"

    def _load(self, folder):
        self._fleet.update_weights(folder, version := str(next(self._seeds)))
        assert {each["weight_version"] for each in self._fleet.server_info()["workers"]} == {version}

    def _release(self):
        self._fleet.release_memory_occupation()
        assert {"weights", "kv_cache"} <= set(self._fleet.server_info()["released"])
        self._fleet.resume_memory_occupation()
        return "rebootstraps"

    def _adapter_reload(self):
        """Open streams keep the content that they began with."""
        models, before = self._models, self._fleet.server_info()["adapters"]
        models.adapters, models.other_adapters = models.other_adapters, models.adapters
        for name, folder in models.adapters.items():
            self._fleet.load_lora_adapter(name, folder)
        assert not before.items() & self._fleet.server_info()["adapters"].items()
        self._plain.open(models.adapters)

    def _drain(self):
        worker = self._fleet.decoding_ranks()[0]["id"]
        self._fleet.call("/drain_worker", id=worker)
        self._fleet.call("/undrain_worker", id=worker)
        return "failovers"

    def _worker_kill(self):
        lost = self._fleet.decoding_ranks()[0]["id"]
        self._fleet.replace_decode_worker()
        self._fleet.wait_for_workers(without=[lost])
        return "failovers"

    def _router_kill(self):
        self._fleet.kill_doomed_router()
        return "resumed_streams"


def _check_reply(stream, tokens):
    assert (stream.text, stream.count) == (TOKENIZER.decode(_ids(tokens)), len(tokens)), stream.ask
    if stream.ask.api not in ("responses", "messages"):
        assert (stream.ids, stream.logprobs) == (_ids(tokens), [each.logprob for each in tokens]), stream.ask
    if stream.constraint:
        assert re.fullmatch(stream.constraint.pattern, stream.text) and tokens[-1].id == EOS, stream.text


def _ids(tokens):
    return [each.id for each in tokens]


def _agreeing(stream, tokens):
    """Those of `tokens` that the stream begins with."""
    if stream.logprobs:
        same = map(eq, zip(stream.ids, stream.logprobs, strict=True), [(each.id, each.logprob) for each in tokens])
    else:
        same = map(eq, TOKENIZER.encode(stream.text).ids, _ids(tokens))
    return tokens[: len(list(takewhile(bool, same)))]
