"""Reads the header of a message, in a reply that has channels."""

import re
from typing import NamedTuple

from server.tools.formats import NAME_CHARACTER, Channels
from server.tools.reader import Reader, Waiting

_LONGEST = 256  # characters; with more it is text whose header the model forgot to end


class Header(NamedTuple):
    channel: str = ""
    function: str = ""


def read_header(reader: Reader, channels: Channels) -> Waiting[Header | None]:
    """Take it, or stay put. The recipient may come before or after the channel. None if it breaks off."""
    start, pieces = reader.at, list[str]()
    yield from reader.run()
    if (yield from reader.sees(channels.start, channels.channel, channels.recipient + channels.namespace)):
        yield from reader.until(pieces.append, "", channels.body, channels.end)
        if len(text := "".join(pieces)) <= _LONGEST and not (yield from reader.sees(channels.end)):
            channel = re.search(re.escape(channels.channel) + r"\s*(\w+)", text)
            function = re.search(f"{channels.recipient}(?:{re.escape(channels.namespace)})?({NAME_CHARACTER}+)", text)
            is_whole = yield from reader.skip(channels.body)
            return Header(channel[1] if channel else "", function[1] if function else "") if is_whole else None
    reader.at = start
    return Header()
