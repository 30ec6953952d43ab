"""The desired state as JSON, in a file or in etcd."""

from typing import Any, TypeVar

import msgspec
from msgspec import Struct

from disagg.routing.desired import Desired
from engine.identity import digest_of

FORMAT_VERSION = 2  #: Saved state (`version` in `state.json` and in etcd), which stays 1 while that can hold it


class Saved(Struct, frozen=True):
    version: int
    desired: Desired
    checksum: str = ""  # of `desired`. Earlier releases wrote none, and ignore it.


S = TypeVar("S", bound=Saved)


def encode(desired: Desired, **notes: str) -> bytes:
    header = {"version": desired.format_version, "checksum": _checksum(msgspec.to_builtins(desired))}
    return msgspec.json.encode(header | notes | {"desired": desired})


def decode(text: bytes, kind: type[S]) -> S:
    """Raises ValueError. Damage often leaves valid JSON, and a field whose name it has struck would just be ignored."""
    try:
        fields = msgspec.json.decode(text, type=dict[str, Any])
        if (version := fields.get("version")) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(f"it has version {version!s:.40}, and this release reads up to {FORMAT_VERSION}")
        saved = msgspec.convert(fields, kind)
        if saved.checksum and saved.checksum != _checksum(fields["desired"]):
            raise ValueError("it is damaged, or was edited and still has its checksum")
    except (msgspec.MsgspecError, RecursionError) as error:
        raise ValueError(str(error)) from None
    if not saved.checksum and (unknown := fields["desired"].keys() - Desired.__struct_encode_fields__):
        raise ValueError(f"it has the unknown field {min(unknown)!r:.40}")
    return saved


def _checksum(desired: object) -> str:
    return digest_of(msgspec.json.encode(desired, order="sorted").decode())
