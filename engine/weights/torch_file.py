"""Reads the files of `torch.save` as data, with no unpickler.

Such a file is a zip of raw storages, and of a pickle that says how they make tensors. We read that pickle's opcodes as
a description of tensors, containers and numbers. A name in it is only ever compared: nothing is imported or called.
"""

import pickletools
import struct
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_MAX_DESCRIPTION_BYTES = 64 << 20  # a tensor takes about 200
_LOCAL_HEADER = struct.Struct("<26xHH")  # of a zip's member, ending with the sizes of its name and its extra field
_DTYPES = {
    f"torch {kind}Storage": dtype
    for kind, dtype in {
        "BFloat16": torch.bfloat16,
        "Half": torch.float16,
        "Float": torch.float32,
        "Double": torch.float64,
        "Long": torch.int64,
        "Int": torch.int32,
        "Short": torch.int16,
        "Char": torch.int8,
        "Byte": torch.uint8,
        "Bool": torch.bool,
    }.items()
}
_DICT, _TENSOR = "collections OrderedDict", "torch._utils _rebuild_tensor_v2"
_PARAMETER = "torch._utils _rebuild_parameter"
_LITERALS = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TAKES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}  # their plural forms take all since a mark


class TorchFileError(Exception):
    pass


@dataclass(frozen=True)
class _Name:
    text: str

    def __post_init__(self) -> None:
        if self.text not in (_DICT, _TENSOR, _PARAMETER, *_DTYPES):
            raise TorchFileError(f"it holds a {self.text.replace(' ', '.')[:100]!r}, and only plain tensors are read")


def read_torch_file(path: Path) -> dict[Any, Any]:
    """Its tensors are mapped, so they take no memory until they are read, and those that share a storage still do."""
    try:
        with zipfile.ZipFile(path) as archive:
            value = _Reader(path, archive).read()
    except zipfile.BadZipFile:
        raise TorchFileError("it is cut short, or was not written by torch.save of torch 1.6 or later") from None
    except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, EOFError, struct.error, zlib.error):
        raise TorchFileError("it is damaged") from None
    if not isinstance(value, dict):
        raise TorchFileError("it holds no dict of tensors")
    return value


class _Reader:
    def __init__(self, path: Path, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._members = {each.filename.partition("/")[2]: each for each in archive.infolist()}  # all in one folder
        self._file = torch.UntypedStorage.from_file(str(path), False, path.stat().st_size)
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}

    def read(self) -> Any:
        if "byteorder" in self._members and self._small("byteorder") != b"little":
            raise TorchFileError("it was saved on a big-endian machine")
        for opcode, argument, _ in pickletools.genops(self._small("data.pkl")):
            self._step(opcode.name, argument)
        (value,) = self._stack
        return value

    def _small(self, name: str) -> bytes:
        if self._members[name].file_size > _MAX_DESCRIPTION_BYTES:
            raise TorchFileError(f"its {name} is larger than the limit of {_MAX_DESCRIPTION_BYTES} bytes")
        return self._archive.read(self._members[name])

    def _step(self, code: str, argument: Any) -> None:
        stack = self._stack
        match code:
            case _ if code in _LITERALS or code in _CONSTANTS:
                stack.append(_CONSTANTS.get(code, argument))
            case "EMPTY_DICT" | "EMPTY_LIST":
                stack.append({} if code == "EMPTY_DICT" else [])
            case "MARK":
                self._marks.append(len(stack))
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(self._taken(code)))
            case "APPEND" | "APPENDS":
                items = self._taken(code)
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                items = self._taken(code)
                if not all(isinstance(key, str | int) for key in items[::2]):
                    raise TorchFileError("it has a key that is neither a name nor a number")
                dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                self._memo[len(self._memo) if argument is None else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(self._memo[argument])
            case "GLOBAL" | "STACK_GLOBAL":
                stack.append(_Name(argument or " ".join((stack.pop(-2), stack.pop()))))
            case "BINPERSID":
                _, kind, key, _device, _count = stack.pop()
                stack.append(self._storage(self._members["data/" + key], _DTYPES[kind.text]))
            case "REDUCE":
                stack.append(_described(stack.pop(-2).text, stack.pop()))
            case "BUILD":  # a state dict's attributes, which give its modules' versions
                stack.pop()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                raise TorchFileError(f"it holds an object ({code}), and only plain tensors are read")

    def _taken(self, code: str) -> list[Any]:
        start = len(self._stack) - _TAKES[code] if code in _TAKES else self._marks.pop()
        items, self._stack[start:] = self._stack[start:], []
        return items

    def _storage(self, member: zipfile.ZipInfo, dtype: torch.dtype) -> Tensor:
        if member.compress_type != zipfile.ZIP_STORED:
            raise TorchFileError("it has been compressed since torch.save wrote it")
        header = self._file[member.header_offset : member.header_offset + _LOCAL_HEADER.size]
        start = member.header_offset + _LOCAL_HEADER.size + sum(_LOCAL_HEADER.unpack(bytes(header.tolist())))
        return torch.empty(0, dtype=dtype).set_(self._file[start : start + member.file_size])


def _described(name: str, arguments: tuple[Any, ...]) -> Any:
    if name == _DICT and not arguments:
        return {}
    if name == _PARAMETER and isinstance(arguments[0], Tensor):
        return arguments[0]
    if name != _TENSOR or any(arguments[6:]):  # the seventh would say that it is negated, say
        raise TorchFileError("it holds more than plain tensors")
    storage, offset, shape, strides = arguments[:4]
    tensor = torch.as_strided(storage, shape, strides, offset)  # which checks that it lies within the storage
    if tensor.numel() > len(storage):  # a few bytes could stand for terabytes
        raise TorchFileError("it holds a tensor that repeats its numbers; make each contiguous before saving it")
    return tensor
