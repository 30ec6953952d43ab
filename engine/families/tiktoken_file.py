"""Kimi's vocabulary. It is published as tiktoken's ranks, and its other rules as Python, which Baton never runs."""

from base64 import b64decode
from collections.abc import Mapping
from pathlib import Path

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from engine.errors import LaunchError

TIKTOKEN_FILE, TIKTOKEN_CLASS = "tiktoken.model", "TikTokenTokenizer"

_RESERVED = 256  # ids after the ranks
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A byte that is a visible Latin-1 character stands for itself. The others take the characters from 256 on.
_INVISIBLE = [*range(33), *range(127, 161), 173]
_SPELLING = {byte: 256 + index for index, byte in enumerate(_INVISIBLE)}


def read_tiktoken(path: Path, declared: Mapping[int, AddedToken]) -> Tokenizer:
    try:
        rows = [line.split() for line in path.read_text(encoding="utf-8-sig").splitlines() if line.strip()]
        ranks = {b64decode(text, validate=True).decode("latin-1").translate(_SPELLING): int(id) for text, id in rows}
    except (OSError, ValueError) as error:
        raise LaunchError(f"cannot read {path} as lines of a token in base64 and its rank: {error}") from None
    tokens = sorted(ranks, key=ranks.__getitem__)
    if [*map(ranks.get, tokens)] != [*range(len(rows))] or not ranks.keys() >= {*pre_tokenizers.ByteLevel.alphabet()}:
        raise LaunchError(f"{path} is incomplete: it needs a token for each byte, and one for each rank from 0 on")
    ids = range(len(tokens), max(len(tokens) + _RESERVED, min(max(declared, default=0) + 1, 2 * len(tokens))))
    if stray := [id for id in declared if id not in ids]:
        raise LaunchError(f"{path} has {len(tokens)} tokens, which does not fit the added token with the id {stray[0]}")
    # tiktoken joins whichever neighbours spell the token of lowest rank.
    halves = ((token[:cut], token[cut:]) for token in tokens for cut in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    steps = pre_tokenizers.Split(Regex(_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(list(steps)), decoders.ByteLevel()
    tokenizer.add_tokens([declared.get(id) or AddedToken(f"<|reserved_token_{id}|>", special=True) for id in ids])
    return tokenizer
