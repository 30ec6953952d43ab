"""Times each kind of operation in the step that an engine has just run, beside its limit and cuBLAS."""

from collections import defaultdict
from typing import Any

from torch import Tensor

from benchmarks.gpu_run.timing import Ceilings, Timer
from engine.assemble import Engine
from engine.device.cuda import Operation
from engine.device.interface import Matrix

_ATTENTION = "attend", "attend_latent"


class Profile:
    """The engine must be settled. Its batch is still on the device; its activations and last keys get spoiled."""

    def __init__(self, engine: Engine, timer: Timer, ceilings: Ceilings) -> None:
        self._timer, self._ceilings, batch = timer, ceilings, engine.executor.space.batch
        self._tokens, self._outputs = (int(timer.fetch(each)) for each in (batch.token_count, batch.output_count))
        self._rows, self._positions = (
            timer.fetch(each)[: self._tokens] for each in (batch.token_rows, batch.positions)
        )
        self._output_index = timer.fetch(batch.output_index)[: self._outputs]
        self._output_count = batch.output_count
        self._groups: dict[str, list[Operation]] = defaultdict(list)
        for operation in timer.device.record(lambda: (engine.executor._forward(), engine.executor._sample())):
            if operation.function.__name__ != "publish":  # it cannot be repeated
                self._groups[self._name(operation)].append(operation)

    def rows(self) -> list[dict[str, Any]]:
        """The furthest from its limit comes first. A group runs over all the layers, so no cache holds its weights."""
        device, rows = self._timer.device, []
        device.expect(self._tokens)
        costs = {name: self._cost(operations[0]) for name, operations in self._groups.items()}
        for name, operations in self._groups.items():
            seconds, limit = (
                self._timer.seconds(device.launches(operations, device.bucket)),
                self._ceilings.seconds(*costs[name]),
            )
            row = {"operation": name, "calls": len(operations), "us": 1e6 * seconds / len(operations)}
            row |= {
                "limit us": 1e6 * limit,
                "cuBLAS us": None,
                "lost in a step us": 1e6 * (seconds - limit * len(operations)),
            }
            if operations[0].function.__name__ == "linear" and not operations[0].args[2].format:
                weights = [each.args[2].data.flatten(0, 1) for each in operations]
                row["cuBLAS us"] = (
                    1e6 * self._timer.cublas_seconds(self._live(operations[0]), weights) / len(operations)
                )
            rows.append(row | {"bytes": costs[name][0], "flops": costs[name][1]})
        return sorted(rows, key=lambda row: -row["lost in a step us"])

    def _is_for_outputs(self, operation: Operation) -> bool:
        name, args = operation.function.__name__, operation.args
        return name == "sample" or (name in _ATTENTION and args[4]) or any(each is self._output_count for each in args)

    def _name(self, operation: Operation) -> str:
        name, args = operation.function.__name__, operation.args
        shape = f" {args[2].inputs} to {len(args[2].data)}x{args[2].outputs}" if name == "linear" else ""
        shape += " in a window" * (name == "attend" and args[2].window > 0)
        return name + shape + " (outputs)" * self._is_for_outputs(operation)

    def _live(self, operation: Operation) -> int:
        return self._outputs if self._is_for_outputs(operation) else self._tokens

    def _cost(self, operation: Operation) -> tuple[float, float]:
        """The fewest bytes that it can move, and its arithmetic on tensor cores."""
        name, args, rows = operation.function.__name__, operation.args, self._live(operation)
        moved = sum(
            rows * each.shape[1] * each.itemsize for each in args if isinstance(each, Tensor) and each.dim() == 2
        )
        if name in ("linear", "linear_by_head"):
            return moved + _bytes(args[2]), 2 * rows * _numbers(args[2])
        if name == "run_experts":  # by the last layer's routing
            counts, matrices = self._timer.fetch(args[3].counts), next(iter(args[2].values()))
            busy, pairs = int(counts.count_nonzero()), int(counts.sum())
            return moved + busy * sum(map(_bytes, matrices)), 2 * pairs * sum(map(_numbers, matrices))
        if name == "recur":  # each row's state is read and written once
            return moved + 2 * len(self._rows.unique()) * args[2].state[0].nbytes, 4 * rows * args[2].state.shape[1]
        if name == "attend":
            (context, pairs), layer = self._seen(args[2].window, args[4]), args[2]
            return (
                moved + context * 2 * layer.kv_heads * layer.head_dim * layer.kv.itemsize,
                4 * pairs * layer.heads * layer.head_dim,
            )
        if name == "attend_latent":
            (heads, width), layer = args[1].shape[1:], args[2]
            context, pairs = self._seen(0 if layer.selection is None else layer.selection.shape[1], args[4])
            return context * width * layer.kv.itemsize, 2 * pairs * heads * (width + args[0].shape[2])
        if name == "select_positions":
            (heads, width), (context, pairs) = args[0].shape[1:], self._seen(0, False)
            return moved + context * width * args[2].itemsize, 2 * pairs * heads * width
        return moved, 0

    def _seen(self, most: int, outputs_only: bool) -> tuple[int, int]:
        """The fewest positions that the rows read, and the pairs of a token and a position. A `most` of 0 is all."""
        seen = (self._positions.long() + 1).clamp(max=most or 1 << 30)
        context = sum(int(seen[self._rows == row].max()) for row in self._rows.unique())
        return context, int((seen[self._output_index] if outputs_only else seen).sum())


def _numbers(weight: Matrix) -> int:
    return len(weight.data) * weight.outputs * weight.inputs


def _bytes(weight: Matrix) -> float:
    return _numbers(weight) * (weight.format.number_bytes if weight.format else weight.data.itemsize)
