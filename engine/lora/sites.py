"""Where adapters apply on one rank. It has all of each A, and the rows of B for the outputs that it computes."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from engine.device.low_rank import padded_factors
from engine.parts.part import Weight
from engine.parts.spec import ModelSpec
from engine.weights.sharding import Sharding, Split


class Site(NamedTuple):
    """Some rows of a checkpoint's matrix, which get a pair of factors."""

    tensor: str
    rows: slice
    inputs: int
    outputs: int
    transposed: bool = False  # the rows are the inputs

    def numbers(self, rank: int) -> int:
        rank, inputs, outputs = padded_factors(rank, self.inputs, self.outputs)
        return rank * (inputs + outputs)


class Sites:
    def __init__(self, spec: ModelSpec, sharding: Sharding) -> None:
        self.all: list[Site] = []
        self.of: dict[Weight, slice] = {}  # of `all`; a layer's experts follow each other, for each of their matrices
        runs: dict[object, list[Weight]] = defaultdict(list)
        for each in filter(sharding.holds, _matrices(spec)):
            runs[each.expert_kin or each].append(each)
        for each in (each for run in runs.values() for each in run):
            own = _sites(each, sharding.split(None if each.expert else each.axis))
            self.of[each] = slice(len(self.all), len(self.all) + len(own))
            self.all += own


def slot_numbers(spec: ModelSpec, sharding: Sharding, rank_of: Callable[[str], int]) -> int:
    """What an adapter takes at most on any rank, so that all ranks agree on whether it fits."""
    common, of_experts = 0, [0] * sharding.mlp.ranks
    for each in _matrices(spec):
        ranks = sharding.split(None if each.expert else each.axis).ranks
        widest = Split(ranks - 1, ranks)
        numbers = sum(site.numbers(rank_of(site.tensor)) for site in _sites(each, widest))
        if each.expert:
            of_experts[each.expert[0] * len(of_experts) // each.expert[1]] += numbers
        else:
            common += numbers
    return common + max(of_experts)


def scratch_bytes(spec: ModelSpec, sharding: Sharding, rank: int) -> int:
    """That a GPU's kernels take for each token of a step: the results of A, and those of B before an activation."""

    def of(each: Weight) -> tuple[int, int]:
        sites, rows = _sites(each, sharding.split(None if each.expert else each.axis)), 1
        if each.expert:
            rows = round(each.use * each.expert[1])
        inner = sum(site.outputs for site in sites) * (each.axis == "mlp")
        return rows * len(sites) * padded_factors(rank, 0, 0)[0], rows * (inner + 2)

    pooled = sharding.mlp.ranks if sharding.pools_tokens else 1
    return 4 * pooled * sum(map(max, zip(*map(of, _matrices(spec)), strict=True)))


def _matrices(spec: ModelSpec) -> list[Weight]:
    return [each for each in (*spec.weights, spec.head) if each.is_matrix]


def _sites(weight: Weight, split: Split) -> list[Site]:
    sites = []
    for name, (rows, columns) in weight.tensors:
        own = split.own(rows)
        if heads := weight.by_head:
            size = heads.stop - heads.start
            inputs, outputs = (size, columns) if heads.transposed else (columns, size)
            firsts = range(own.start + heads.start, own.stop, heads.of)
            sites += [Site(name, slice(first, first + size), inputs, outputs, heads.transposed) for first in firsts]
        elif weight.use == 0:  # a table, whose factors PEFT saves as those of a matrix with a token for each input
            sites.append(Site(name, slice(None), rows, columns))
        else:
            sites.append(Site(name, own, columns, own.stop - own.start))
    return sites
