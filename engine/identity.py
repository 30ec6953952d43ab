"""What computes a reply's bits and lays out its pages. Ranks with equal identities are interchangeable."""

from collections.abc import Iterable, Mapping

import xxhash
from msgspec import Struct
from msgspec.structs import astuple, replace

NUMERICS_VERSION = 2  # raise it in every release that changes a bit of any reply or page
NO_DRAFTER = "none"


class Identity(Struct, frozen=True):
    """Causes come before their effects, so that the first difference is the one to report."""

    numerics_version: int
    device: str  # its kind, and whatever else decides how it rounds
    dtype: str  # with the weights' format
    page_size: int
    model: str  # a digest of its config and shapes
    drafter: str  # digests of what it computes and of its weights, `joined`
    grammar_libraries: str  # their versions, since their masks decide constrained replies
    checkpoint: str  # a digest of the weights

    @property
    def digest(self) -> str:
        return digest_of(*astuple(self))

    def updated(self, digest: str) -> "Identity":
        """With an update's weights. Its digest is the model's, `joined` with the drafter's if it holds one."""
        checkpoint, _, drafter = digest.partition("+")
        if not drafter or self.drafter == NO_DRAFTER:
            return replace(self, checkpoint=checkpoint)
        return replace(self, checkpoint=checkpoint, drafter=joined(self.drafter.partition("+")[0], drafter))

    def has_drafter_weights(self, digest: str) -> bool:
        return self.drafter.partition("+")[2] == digest

    def difference(self, other: "Identity") -> tuple[str, object, object] | None:
        """The first part that differs, in words, with this one's value and the other's."""
        for name, mine, theirs in zip(self.__struct_fields__, astuple(self), astuple(other), strict=True):
            if mine != theirs:
                return name.replace("_", " "), mine, theirs
        return None


def joined(first: str, second: str) -> str:
    return f"{first}+{second}"


def digest_of(*parts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(list(parts)).encode())


def tensor_digest(dtype: str, chunks: Iterable[bytes | memoryview]) -> str:
    """`dtype` is as torch prints it."""
    digest = xxhash.xxh3_128()
    for chunk in chunks:
        digest.update(chunk)
    return dtype + digest.hexdigest()


def weights_digest(tensor_digests: Mapping[str, str]) -> str:
    return digest_of(*sorted(tensor_digests.items()))


def adapted(identity: str, adapter: str) -> str:
    """What computes a request's pages: an identity's digest, and the content of its adapter if it has one."""
    return joined(identity, adapter) if adapter else identity
