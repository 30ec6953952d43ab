"""A folder with tiktoken's ranks and no tokenizer.json, as Kimi is published."""

import json
from base64 import b64encode

import pytest

from engine.errors import LaunchError
from engine.weights.files import tokenizer_digest
from engine.weights.tokenizer import load_tokenizer

JOINED = ["bc", "ab", "abc", "xyz", "12", "123", "1234", "'s", "b's", " a", "aB", "你", "好", "你好", "好a", "\n\n"]
PIECES = [bytes([byte]) for byte in range(256)] + [each.encode() for each in JOINED]
PIECES += ["你".encode()[:2], "好".encode()[:2]]
DECLARED = {len(PIECES): ("[BOS]", True), len(PIECES) + 2: ("<|im_end|>", True), len(PIECES) + 9: ("<think>", False)}


@pytest.fixture
def folder(tmp_path):
    lines = (f"{b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(PIECES))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    added = {id: {"content": text, "special": special} for id, (text, special) in DECLARED.items()}
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": added, "bos_token": "[BOS]"}
    config["auto_map"] = {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit")
    return tmp_path


@pytest.mark.parametrize(
    "pieces",
    [
        ["abc", "d"],  # by way of "bc", which ranks before "ab"
        ["xyz"],  # a whole word needs no way to be joined
        ["x", "y", "z", "w"],
        ["123", "4"],
        ["b's", " a"],
        ["a", "B"],
        ["你好", "a", "\n\n"],
    ],
    ids="".join,
)
def test_text_is_split_and_joined_by_kimis_rules(folder, pieces):
    backend, ids = load_tokenizer(folder).backend, [PIECES.index(each.encode()) for each in pieces]
    assert (backend.encode("".join(pieces)).ids, backend.decode(ids)) == (ids, "".join(pieces))


def test_declared_tokens_keep_their_ids_among_the_reserved_ones(folder):
    backend = load_tokenizer(folder).backend
    assert backend.encode("[BOS]<|im_end|><think>").ids == list(DECLARED)
    assert backend.decode([*DECLARED, len(PIECES) + 1]) == "<think>"
    assert backend.get_vocab_size() == len(PIECES) + 256


def test_the_digest_covers_it_and_windows_may_have_saved_it(folder):
    path, digest, before = folder / "tiktoken.model", tokenizer_digest(folder), load_tokenizer(folder).backend.to_str()
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert load_tokenizer(folder).backend.to_str() == before
    assert len({digest, tokenizer_digest(folder), "missing"}) == 3


@pytest.mark.parametrize(
    ("file", "change", "named"),
    [
        ("tiktoken.model", lambda text: "version https://git-lfs.github.com/spec/v1\n", "base64"),
        ("tiktoken.model", lambda text: text.partition("\n")[2], "incomplete"),
        ("tiktoken.model", lambda text: text + f"QUJDRA== {len(PIECES)}\n", "added token"),
        ("tokenizer_config.json", lambda text: text.replace("TikToken", "Other"), "convert"),
    ],
)
def test_what_cannot_be_read_is_named(folder, file, change, named):
    (folder / file).write_text(change((folder / file).read_text()))
    with pytest.raises(LaunchError, match=named):
        load_tokenizer(folder)
