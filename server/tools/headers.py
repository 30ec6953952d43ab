"""Reads the header of a message, in a reply that has channels."""

import re
from typing import NamedTuple

from server.tools.formats import NAME_CHARACTER, Channels
from server.tools.reader import SPACES, Reader, Waiting

_LONGEST = 256  # characters; with more it is text whose header the model forgot to end
_TAG_AND_WORD = rf"<\|\w+\|>\s*{NAME_CHARACTER}*|<\|?\w*\|?\Z"  # or a tag that breaks off


class Header(NamedTuple):
    channel: str = ""
    function: str = ""
    stray: str = ""  # what is no part of a header, and so is content
    is_whole: bool = True


def read_header(reader: Reader, channels: Channels) -> Waiting[Header]:
    """Take it, or stay put. The recipient may come before or after the channel."""
    start, pieces = reader.at, list[str]()
    yield from reader.run()
    if (yield from reader.sees(channels.start, channels.channel, channels.recipient + channels.namespace)):
        yield from reader.until(pieces.append, "", channels.body, channels.end)
        if len(text := "".join(pieces)) <= _LONGEST and not (yield from reader.sees(channels.end)):
            channel = re.search(re.escape(channels.channel) + r"\s*(\w+)", text)
            function = re.search(f"{channels.recipient}(?:{re.escape(channels.namespace)})?({NAME_CHARACTER}+)", text)
            rest = re.sub(f"{channels.recipient}{NAME_CHARACTER}*", "", text)  # first: it may be the word after a tag
            rest = re.sub(_TAG_AND_WORD, "", rest).strip(SPACES)
            stray = "" if re.fullmatch(f"{NAME_CHARACTER}*", rest) else rest  # one word is the type of its content
            is_whole = yield from reader.skip(channels.body)
            return Header(channel[1] if channel else "", function[1] if function else "", stray, is_whole)
    reader.at = start
    return Header()
