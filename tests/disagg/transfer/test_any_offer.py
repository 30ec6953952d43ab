"""Whatever a peer offers, the real NIXL reads the pages that were meant or none, and writes nowhere else.

UCX's own address and keys are never changed. They name a process and its shared memory, and a changed one could name
a stranger's.
"""

from collections import Counter

import pytest
import torch
from msgspec import inspect
from msgspec.structs import replace

from disagg import wire
from disagg.transfer import messages
from disagg.transfer.fabric import PoolPages, Unreadable
from tests.disagg.transfer.test_nixl import fabric_of, pools
from tests.garbage import absurd, damaged, mutated
from tests.mutations import rounds

WANTED, PLACES = PoolPages([4, 1], [2]), PoolPages([0, 5], [1])
DESCRIPTOR_BYTES = 24  # an address, a length and a device, which UCX's key follows


def frame_of(offer):
    return wire.encode(messages.Pages(1, 0, 2, offer=offer))


def absurd_field(offer, rng):
    return frame_of(mutated(offer, inspect.type_info(messages.Offer), rng, spared=("agent",)))


def stray_address(offer, rng):
    """In a pool, at its edges, outside it, or so high that its end wraps round."""
    addresses, near = list(offer.addresses), rng.choice([*offer.addresses, 1 << 63, 1 << 64])
    address = near + rng.choice(offer.page_bytes) * rng.randint(-6, 6) + rng.choice((-1, 0, 0, 1))
    addresses[rng.randrange(len(addresses))] = address % (1 << 64)
    return frame_of(replace(offer, addresses=addresses))


def damaged_frame(offer, rng):
    start, end = frame_of(offer).split(offer.agent)
    return start + offer.agent + damaged(end, rng)


def nixls_own_places(agent):
    """Each field is a tag, a length, the bytes and a bar."""

    def field(at):
        end = at + 8 + int.from_bytes(agent[at : at + 8], "little")
        assert agent[end : end + 1] == b"|", "NIXL's format has changed"
        return range(at, end)

    ucx, at = set(field(agent.index(b"UCX|c") + 5)), agent.index(b"nixlSDList|") + 11
    for _ in "tn":  # the kind of memory, and the count of descriptors
        at = field(at + 1).stop + 1
    while at < len(agent):
        ucx |= set(field(at)) - set(range(at + 8, at + 8 + DESCRIPTOR_BYTES))
        at = field(at).stop + 1
    return [at for at in range(len(agent)) if at not in ucx]


def damaged_metadata(offer, rng):
    agent, places = bytearray(offer.agent), nixls_own_places(offer.agent)
    at, number = rng.choice(places), absurd(inspect.IntType(), rng) % (1 << 64)
    new = rng.choice([bytes([agent[at] ^ 1 << rng.randrange(8)]), rng.randbytes(1), number.to_bytes(8, "little")])
    for place, byte in enumerate(new, at):
        if place in places:
            agent[place] = byte
    return frame_of(replace(offer, agent=bytes(agent[:at] if rng.random() < 0.1 else agent)))


@pytest.mark.slow
@pytest.mark.parametrize("spoil", [absurd_field, stray_address, damaged_frame, damaged_metadata])
def test_a_wrong_offer_is_refused_and_harms_no_other_page_and_no_later_read(spoil):
    theirs, ours, expected, seen = pools(0), pools(1), pools(1), Counter()
    for mine, source, places, wanted in zip(expected, theirs, PLACES, WANTED, strict=True):
        mine[places] = source[wanted]

    def read(offer):
        for pool, places in zip(ours, PLACES, strict=True):
            pool[places] = 0
        receiver.read("p", offer, PLACES)
        assert all(map(torch.equal, ours, expected))

    with fabric_of(theirs) as sender, fabric_of(ours) as receiver:
        for rng in rounds(150, spoil.__name__):
            try:
                if wrong := wire.decode(spoil(offer := sender.offer(WANTED), rng), messages.to_decode).offer:
                    read(wrong)
                    seen["read"] += 1
            except (wire.Garbage, Unreadable) as error:
                seen[type(error).__name__] += 1
            read(offer)
    print(seen)
    assert seen["Unreadable"] > 30 and all(map(torch.equal, theirs, pools(0)))
