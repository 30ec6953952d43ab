"""Which of a model's matrices an adapter's tensors belong to."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from engine.lora.file import AdapterError, AdapterFile, Stored
from engine.parts.naming import Cut, Fused
from engine.parts.spec import ModelSpec
from engine.weights.checkpoint import OnRead

DTYPES = {"BF16": torch.bfloat16, "F16": torch.float16, "F32": torch.float32}


class Factors(NamedTuple):
    """They add scale * b @ a to a matrix, or its transpose to an embedding."""

    a: Tensor
    b: Tensor
    scale: float
    module: str  # as the adapter names it


def matched(file: AdapterFile, spec: ModelSpec, on_read: OnRead) -> tuple[dict[str, Factors], list[str]]:
    """The factors by our names for their matrices, and the modules in parts that are not served, such as vision towers.

    Raises AdapterError.
    """
    matrices = {
        name: shape[::-1] if each.use == 0 else shape
        for each in (*spec.weights, spec.head)
        if each.is_matrix
        for name, shape in each.tensors
    }
    known = {name: Fused(shape, {name: Cut(slice(None))}) for name, shape in matrices.items()}
    known |= {name: fused for name, fused in spec.fused.items() if fused.cuts.keys() <= matrices.keys()}
    order, found, unserved = {name: index for index, name in enumerate(known)}, dict[str, Factors](), []
    for stored in file.modules:
        tensor, key = _target(stored, file.recipe.target_parameters, spec, order)
        if spec.ignores(tensor):
            unserved.append(stored)
            continue
        if not (fused := known.get(spec.naming.ours(tensor))):
            raise AdapterError(f"the adapter changes {stored}, which is no matrix of this model; is it for another?")
        rank, scale = file.recipe.rank_and_scale(key)
        a, b = (_tensor(file.tensors[f"{stored}.{half}"]) for half in "AB")
        for name, factors in _pieces(Factors(a, b, scale, key), rank, fused):
            if (other := found.setdefault(name, factors)) is not factors:
                raise AdapterError(f"the adapter changes one matrix twice, as {other.module} and {key}")
        on_read(a.numel() + b.numel())
    if not found:
        raise AdapterError(f"the adapter changes only parts of the model that are not served, such as {unserved[0]}")
    return found, unserved


def _target(stored: str, targets: tuple[str, ...], spec: ModelSpec, order: dict[str, int]) -> tuple[str, str]:
    """The checkpoint's name for the tensor, and the name that PEFT matches its patterns against.

    PEFT wraps a module once for each of its `target_parameters`, the first innermost, and saves no parameter's name.
    """
    module, depth = stored.replace(".base_layer", ""), stored.count(".base_layer")
    named = {target: f"{module}.{target.rpartition('.')[2]}" for target in targets}
    targeted = {name for target, name in named.items() if f".{name}".endswith(f".{target}")}
    ranked = sorted((order[ours], name) for name in targeted if (ours := spec.naming.ours(name)) in order)
    if depth < len(ranked):
        return ranked[-1 - depth][1], ranked[-1 - depth][1]
    return f"{stored}.weight", stored


def _pieces(whole: Factors, rank: int, fused: Fused) -> Iterator[tuple[str, Factors]]:
    *stacked, outputs, inputs = fused.shape
    if next(iter(fused.cuts.values())).transposed:
        outputs, inputs = inputs, outputs
    experts = stacked[0] if stacked else 1
    shapes, expected = [[*whole.a.shape], [*whole.b.shape]], [[experts * rank, inputs], [outputs, experts * rank]]
    if shapes != expected:
        raise AdapterError(
            f"lora_A and lora_B of {whole.module} have shapes {shapes[0]} and {shapes[1]}, but at rank {rank} this"
            f" model needs {expected[0]} and {expected[1]}; is the adapter for another?"
        )
    a, b = whole.a.view(experts, rank, inputs), whole.b.view(outputs, rank, experts).permute(2, 0, 1).contiguous()
    for name, cut in fused.cuts.items():
        rows = b[cut.expert or 0].unflatten(0, (cut.groups, -1))[:, cut.rows].flatten(0, 1)
        yield name, whole._replace(a=a[cut.expert or 0], b=rows)


def _tensor(stored: Stored) -> Tensor:
    return torch.frombuffer(stored.data, dtype=DTYPES[stored.dtype]).view(stored.shape)
