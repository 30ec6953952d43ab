"""The ways in which tools store a quantized matrix, and how each becomes one of our formats."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from engine.device.quantized import SCALE_DTYPES, Quantized, joined, nibbles, paired
from engine.errors import LaunchError
from engine.formats import Format
from engine.parts.naming import Fused, Shape
from engine.parts.scheme import CODES, Kind, Scheme

_E4M3 = torch.float8_e4m3fn
_WIDE = torch.float16, torch.float32
_EXPONENTS = torch.uint8, torch.float8_e8m0fnu  # powers of two, offset by 127
_REALS = torch.bfloat16, *_WIDE
_INDICES = torch.int32, torch.int64
_AWQ_OUTPUTS = 0, 2, 4, 6, 1, 3, 5, 7  # of a word's nibbles
_AWQ_WORDS = 32  # of each row at a time, since unpacking takes many times their memory


class Header(NamedTuple):
    name: str
    shape: Shape
    dtype: torch.dtype


class _Expected(NamedTuple):
    shape: Shape
    dtypes: tuple[torch.dtype, ...]
    optional: bool = False
    shared: bool = False  # by a layer's experts


@dataclass(frozen=True)
class Layout:
    """Of one matrix, or of a layer's experts along a first dimension."""

    scheme: Scheme
    kind: Kind
    shape: Shape  # of the weights, with the inputs last
    headers: Mapping[str, Header]  # by role
    where: object  # for errors
    pieces: int = 1  # an expert's tensors are those of so many matrices, each below the one before
    turned: bool = False  # an expert's tensors have the outputs last

    @classmethod
    def find(
        cls, scheme: Scheme, shape: Shape, headers: Mapping[str, Header], where: object, fused: Fused | None = None
    ) -> "Layout":
        """Raises LaunchError unless the tensors are those of a kind that the config declares."""
        cuts = list(fused.cuts.values()) if fused and len(shape) == 3 else []
        pieces, turned = len(cuts) // shape[0] if cuts and scheme.method == "compressed-tensors" else 1, False
        if cuts and cuts[0].transposed:
            if scheme.method not in ("mxfp4", "modelopt"):
                name = max(each.name for each in headers.values())
                raise LaunchError(f"{name} in {where} quantizes stacked experts in a way that is not supported")
            shape, turned = (shape[0], shape[2], shape[1]), scheme.method == "modelopt"
        layouts = [cls(scheme, kind, shape, headers, where, pieces, turned) for kind in scheme.kinds]
        # Of two that fit, the one with zero points or more bits holds whatever the other does.
        nearest = min(layouts, key=lambda each: (len(each._problems()), each.kind.symmetric, -each.kind.bits))
        if problems := nearest._problems():
            raise LaunchError(f"{where} does not match its quantization_config: {problems[0]}")
        return nearest

    @property
    def format(self) -> Format:
        ordered = "groups" in self.headers and (self.scheme.act_order or self.scheme.method != "gptq")
        return self.kind.format(self.shape[-1], self.headers["scales"].dtype in _WIDE, ordered)

    def read(self, stored: Mapping[str, Tensor], expert: int | None = None) -> Quantized:
        """`stored` has the tensors of `headers`. Raises LaunchError if their values make no sense."""
        expected = self._expected()
        tensors = {role: each.view(expected[role].shape) for role, each in stored.items()}
        if expert is None:
            return self._matrix(tensors)
        tensors = {role: each if expected[role].shared else each[expert] for role, each in tensors.items()}
        cut = {role: (each.t() if self.turned else each).chunk(self.pieces) for role, each in tensors.items()}
        piece = replace(self, shape=(self.shape[-2] // self.pieces, self.shape[-1]))
        parts = [piece._matrix({role: each[index] for role, each in cut.items()}) for index in range(self.pieces)]
        return joined(parts, torch.cat) if self.pieces > 1 else parts[0]

    def _matrix(self, tensors: Mapping[str, Tensor]) -> Quantized:
        format, (outputs, inputs) = self.format, self.shape
        if "shape" in tensors and tuple(tensors["shape"].tolist()) != self.shape:
            self._refuse("shape", f"is not {list(self.shape)}")
        codes, order, groups = (
            self._codes(tensors[CODES]),
            self._order(tensors.get("groups")),
            -(-inputs // format.group),
        )
        if order is not None:
            codes = paired(nibbles(codes)[:, _even(order)]) if format.bits == 4 else codes[:, order]
        if lacking := groups * format.group * format.bits // 8 - codes.shape[1]:
            codes = torch.nn.functional.pad(codes, (0, lacking))
        rows = torch.arange(outputs) // (self.kind.rows or outputs)
        columns = torch.arange(groups) * format.group // (self.kind.inputs or inputs)

        def for_each_group(table: Tensor) -> Tensor:
            return table.contiguous() if table.shape == (outputs, groups) else table[:, columns][rows]

        zeros = self._zeros(tensors["zeros"]) if "zeros" in tensors else None
        if zeros is not None and not format.zeros and (zeros != format.middle).any():
            self._refuse("zeros", "has zero points off the middle, but the config says that they are symmetric")
        zeros = for_each_group(zeros) if zeros is not None and format.zeros else codes.new_empty(outputs, 0)
        scales, factors = for_each_group(self._scales(tensors["scales"])), self._factor(tensors).repeat(outputs, 1)
        return Quantized(format, inputs, codes, scales, zeros, factors, order)

    @property
    def _is_transposed(self) -> bool:
        return self.scheme.method in ("awq", "gptq")

    def _expected(self) -> dict[str, _Expected]:
        kind, method, (*experts, outputs, inputs) = self.kind, self.scheme.method, self.shape
        outputs //= self.pieces
        rows, groups = -(-outputs // (kind.rows or outputs)), -(-inputs // (kind.inputs or inputs))
        per_word, codes = 32 // kind.bits, self.headers.get(CODES)

        def of(dtypes: tuple[torch.dtype, ...], *shape: int, optional: bool = False) -> _Expected:
            shape = shape[::-1] if self.turned else (self.pieces * shape[0], *shape[1:])
            if self.turned and not _essential(shape):
                return _Expected(shape, dtypes, shared=True)
            return _Expected((*experts, *shape), dtypes, optional)

        def words(count: int) -> int:
            return -(-count // per_word)

        by_input = {"groups": of(_INDICES, inputs, optional=True)} if self.pieces == 1 else {}
        if self._is_transposed:
            packed = (inputs, words(outputs)) if method == "awq" else (words(inputs), outputs)
            zeros, scales = of((torch.int32,), groups, words(outputs)), of(_REALS, groups, outputs)
            return {CODES: of((torch.int32,), *packed), "zeros": zeros, "scales": scales} | by_input
        if kind.codes == "fp8":
            return {CODES: of((_E4M3,), outputs, inputs), "scales": of(_REALS + _EXPONENTS, rows, groups)}
        if kind.codes == "fp4":
            pairs = (groups, 16) if method == "mxfp4" else (-(-inputs // 2),)
            found = {CODES: of((torch.uint8,), outputs, *pairs)}
            if not kind.narrow:
                return found | {"scales": of(_EXPONENTS, rows, groups)}
            overall = "factor" if method == "modelopt" else "divisor"
            return found | {"scales": of((_E4M3,), rows, groups), overall: of(_REALS, 1)}
        found = {"scales": of(_REALS, rows, groups), "shape": of(_INDICES, 2, optional=True)} | by_input
        if codes and codes.dtype == torch.int8:
            found[CODES] = of((torch.int8,), outputs, inputs)
        else:
            found[CODES] = of((torch.int32,), outputs, words(inputs))
        if "zeros" in self.headers and self.headers["zeros"].dtype == torch.int32:
            return found | {"zeros": of((torch.int32,), words(rows), groups)}
        return found | {"zeros": of((torch.int8,), rows, groups, optional=kind.symmetric)}

    def _problems(self) -> list[str]:
        expected, any_name = self._expected(), next(iter(self.headers.values())).name
        problems = [f"{each.name} has no use" for role, each in self.headers.items() if role not in expected]
        for role, (shape, dtypes, optional, _) in expected.items():
            if not (header := self.headers.get(role)):
                problems += [f"{any_name} comes without its {role}"] * (not optional)
                continue
            if header.dtype not in dtypes:
                problems.append(f"{header.name} is {header.dtype}; expected {dtypes[0]}")
            if _essential(header.shape) != _essential(shape):
                problems.append(f"{header.name} has shape {list(header.shape)}; expected {list(shape)}")
        return problems

    def _codes(self, stored: Tensor) -> Tensor:
        """As bytes, with a row for each output."""
        if self.scheme.method == "awq":
            return torch.cat([paired(_from_awq(each)) for each in stored.split(_AWQ_WORDS, dim=1)])[: self.shape[-2]]
        if stored.dtype == torch.int8:
            codes = self._unsigned(CODES, stored)
            return paired(torch.nn.functional.pad(codes, (0, codes.shape[1] % 2))) if self.format.bits == 4 else codes
        codes = _bytes(stored.T if self._is_transposed else stored).flatten(1)
        if self.kind.codes == "fp8" and (codes.max() == 0xFF or codes.view(torch.int8).max() == 0x7F):
            self._refuse(CODES, "has values that are not finite")
        return codes

    def _zeros(self, stored: Tensor) -> Tensor:
        if stored.dtype == torch.int8:
            return self._unsigned("zeros", stored)
        if self.scheme.method == "awq":
            return _from_awq(stored)[: self.shape[-2]]
        if self.scheme.zeros_lack_one:  # they were taken from whole words, so a zero point of 0 has borrowed
            stored = stored + (0x11111111 if self.format.bits == 4 else 0x01010101)
        packed = _bytes(stored if self._is_transposed else stored.T)
        return (nibbles(packed) if self.format.bits == 4 else packed).T[: self.shape[-2]]

    def _unsigned(self, role: str, signed: Tensor) -> Tensor:
        codes = signed.view(torch.uint8) + self.format.middle
        if self.format.bits == 4 and codes.max() > 15:
            self._refuse(role, "has values that need more than 4 bits")
        return codes

    def _scales(self, stored: Tensor) -> Tensor:
        if self.format.narrow:
            if stored.view(torch.uint8).max() >= 0x7F:
                self._refuse("scales", "has values that are negative or not finite")
            return stored
        stored = stored.view(torch.float8_e8m0fnu) if stored.dtype == torch.uint8 else stored
        scales = (stored.T if self._is_transposed else stored).float()
        if not torch.stack(scales.aminmax()).isfinite().all():
            self._refuse("scales", "has values that are not finite")
        return scales.to(SCALE_DTYPES[self.format.scale_bytes])

    def _factor(self, tensors: Mapping[str, Tensor]) -> Tensor:
        for role in tensors.keys() & {"factor", "divisor"}:
            factor = tensors[role].float() if role == "factor" else torch.ones(()) / tensors[role].float()
            if not 0 < factor < torch.inf:
                self._refuse(role, f"is {float(tensors[role])}")
            return factor
        return torch.ones(())

    def _order(self, groups: Tensor | None) -> Tensor | None:
        """Sorting the inputs by their groups makes each group a run."""
        if groups is None:
            return None
        runs = torch.arange(self.shape[-1]) // (self.kind.inputs or self.shape[-1])
        groups = runs if (groups == -1).all() else groups  # compressed-tensors' mark for an order never set
        groups, order = groups.sort(stable=True) if self.format.ordered else (groups, None)
        if not torch.equal(groups.long(), runs):
            self._refuse("groups", "does not put the inputs in the groups that the config declares")
        return None if order is None else order.int()

    def _refuse(self, role: str, problem: str) -> NoReturn:
        raise LaunchError(f"{self.headers[role].name} in {self.where} {problem}")


def _essential(shape: Shape) -> Shape:
    """Without the ones that tools add. A leading one stays: a row of blocks' scales is not a column of channels'."""
    shape = shape[::2] if len(shape) == 4 and shape[1::2] == (1, 1) else shape  # ModelOpt's blocks
    return _essential(shape[:-1]) if shape[-1:] == (1,) else shape


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8).view(*tensor.shape[:-1], -1)


def _even(order: Tensor) -> Tensor:
    return torch.nn.functional.pad(order, (0, len(order) % 2))


def _from_awq(words: Tensor) -> Tensor:
    """From 8 outputs in each word of a row, to a row of bytes for each output."""
    turned = words.T.contiguous()
    codes = torch.empty((len(turned), 8, len(words)), dtype=torch.uint8)
    for place, output in enumerate(_AWQ_OUTPUTS):
        codes[:, output] = turned >> 4 * place & 15
    return codes.flatten(0, 1)
