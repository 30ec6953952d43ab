"""A bucket that comes as the bytes of a safetensors file, which go to the staged update as they arrive."""

import asyncio
from collections.abc import AsyncIterator

from disagg.weights.errors import UpdateFailed
from disagg.weights.orders import Incoming, Receive
from engine.machine.files import start_writeback
from engine.weights.header import LENGTH, TORCH_NAMES, parse_header

MOST_HEADER_BYTES = 16 << 20  #: The header of a bucket of tensors in a request's body
PEEK_BYTES = LENGTH.size + 1
WHAT_TO_SEND = "send the bytes of safetensors.torch.save({name: tensor}), as the request's body or in base64"
_WRITE_BYTES = 4 << 20


def is_safetensors(start: bytes) -> bool:
    """By its first PEEK_BYTES: a length, whose high bytes no text has, and a JSON object."""
    return start[4:PEEK_BYTES] == b"\0\0\0\0{"


def is_pickle(start: bytes) -> bool:
    """Plain, or in the archive of torch.save."""
    return start.startswith((b"\x80", b"PK\x03\x04")) and not is_safetensors(start)


class Upload:
    """Its methods raise UpdateFailed, and so may `chunks`."""

    def __init__(self, chunks: AsyncIterator[bytes]) -> None:
        self.tensors: list[Incoming] = []  # in the order of their bytes
        self._sizes: list[int] = []
        self._chunks, self._unread = chunks, bytearray()

    async def peek(self, size: int) -> bytes:
        """Fewer bytes only at its end."""
        while len(self._unread) < size and (chunk := await anext(self._chunks, None)) is not None:
            self._unread += chunk
        return bytes(memoryview(self._unread)[:size])

    async def read_header(self) -> None:
        if not is_safetensors(start := await self.peek(PEEK_BYTES)):
            what = "are a pickle, which could run code and is never opened" if is_pickle(start) else "cannot be read"
            raise UpdateFailed(f"the tensors {what}; {WHAT_TO_SEND}")
        (length,) = LENGTH.unpack(await self._read(LENGTH.size))
        if length > MOST_HEADER_BYTES:
            raise UpdateFailed(f"the safetensors header is larger than the limit of {MOST_HEADER_BYTES} bytes")
        try:
            header = await asyncio.to_thread(parse_header, await self._read(length))
        except ValueError as error:
            raise UpdateFailed(f"the safetensors header is invalid: {str(error)[:200]}") from None
        for name, entry in header.entries.items():
            self.tensors.append(Incoming(name, TORCH_NAMES.get(entry.dtype, entry.dtype), entry.shape))
            self._sizes.append(entry.size)

    async def receive(self, order: Receive) -> None:
        """As a group does. Nobody waits for a refused one to be read."""
        if not order.path:
            return
        try:
            with open(order.path, "r+b") as file:
                for tensor, size in zip(order.tensors, self._sizes, strict=True):
                    file.seek(order.offsets.get(tensor.name, 0))
                    for left in range(size, 0, -_WRITE_BYTES):
                        data = await self._read(min(left, _WRITE_BYTES))
                        if tensor.name in order.offsets:
                            await asyncio.to_thread(file.write, data)
                await asyncio.to_thread(start_writeback, file.fileno())
        except OSError as error:
            raise UpdateFailed(f"cannot stage the tensors: {error}") from None
        if await self.peek(1):
            raise UpdateFailed("there are more bytes than the safetensors header lists")

    async def _read(self, size: int) -> bytes:
        if len(data := await self.peek(size)) < size:
            raise UpdateFailed("the tensors end before their safetensors header says")
        del self._unread[:size]
        return data
