"""Token ids equal transformers', for each way in which a folder can describe its tokenizer."""

import json
import random
import shutil

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from transformers import AutoTokenizer

from engine.errors import LaunchError
from engine.weights.files import model_folder, tokenizer_digest
from server.text.tokenizer import Tokenizer
from tests.fleet import SMALL_MODEL
from tests.server.text.test_text import write_sentencepiece

WORDS = ["the", " the", "a", " ", "  ", "\n", "12", " 1", "é", "e\N{COMBINING ACUTE ACCENT}", "'S", "thE", "/", "🦜"]
WORDS += ["<s>", "</s>", "<new>", "<other>", "<|endoftext|>", "<|im_end|>"]


def write_bytes_level(folder):
    alphabet, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), [("t", "h"), ("1", "2"), ("Ġ", "Ġ"), ("th", "E")]
    backend = tokenizers.Tokenizer(models.BPE(numbered([*alphabet, *map("".join, merges)]), merges))
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), pre_tokenizers.ByteLevel(False)])
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 260)])
    backend.save(str(folder / "tokenizer.json"))


def write_unigram(folder):
    pieces = ["<pad>", "</s>", "<unk>", "▁the", *"▁thea12"]
    backend = tokenizers.Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], 2))
    backend.normalizer, backend.pre_tokenizer = normalizers.Lowercase(), pre_tokenizers.Metaspace()
    backend.add_special_tokens(pieces[:3])
    backend.post_processor = processors.TemplateProcessing(single="$A </s>", special_tokens=[("</s>", 1)])
    backend.save(str(folder / "tokenizer.json"))


def write_large(folder):
    write_bytes_level(folder)
    saved = json.loads((folder / "tokenizer.json").read_text())
    saved["model"]["vocab"] = numbered([*saved["model"]["vocab"], "<s>", "</s>", *map("w{}".format, range(100_000))])
    (folder / "tokenizer.json").write_text(json.dumps(saved))


def write_pieces(folder):
    write_sentencepiece(folder, decoders.Metaspace())


def numbered(pieces):
    return {piece: id for id, piece in enumerate(pieces)}


def declared(*tokens, **flags):
    return {"added_tokens_decoder": {str(900 + at): {"content": each, **flags} for at, each in enumerate(tokens)}}


LLAMA = {"tokenizer_class": "LlamaTokenizer"}
CASES = {  # the tokenizer.json, the model's type, its tokenizer_config.json, and other files
    "only in the decoder": (write_bytes_level, "llama", declared("<new>", "<other>", special=True), {}),
    "flags in the decoder": (write_bytes_level, "llama", declared("</s>", "<new>", lstrip=True, rstrip=True), {}),
    "only named": (write_bytes_level, "llama", {"pad_token": "<new>", "image_token": "<other>"}, {}),
    "only listed": (write_bytes_level, "llama", {"additional_special_tokens": ["<other>", "<new>"]}, {}),
    "named as extra": (write_bytes_level, "llama", {"extra_special_tokens": {"tool_token": "<new>"}}, {}),
    "older files": (
        write_pieces,
        "llama",
        LLAMA | {"eos_token": "</s>"},
        {"added_tokens.json": {"<new>": 900}, "special_tokens_map.json": {"eos_token": {"content": "<other>"}}},
    ),
    "outdated older files": (
        write_pieces,
        "llama",
        declared("<new>"),
        {"added_tokens.json": {"<other>": 900}, "special_tokens_map.json": {"bos_token": "<s>"}},
    ),
    "specials are split": (write_bytes_level, "llama", {"split_special_tokens": True}, {}),
    "llama": (write_pieces, "llama", LLAMA | {"add_bos_token": False, "add_eos_token": True}, {}),
    "llama, not legacy": (write_pieces, "llama", LLAMA | {"legacy": False}, {}),
    "llama, legacy": (write_pieces, "llama", LLAMA | {"legacy": True}, {}),
    "llama, no prefix": (write_pieces, "llama", LLAMA | {"add_prefix_space": False}, {}),
    "llama, normalized": (write_pieces, "llama", LLAMA | declared("<s>", "</s>", special=True, normalized=True), {}),
    "llama, byte-level": (write_bytes_level, "llama", {"tokenizer_class": "LlamaTokenizerFast"}, {}),
    "code llama": (write_pieces, "llama", {"tokenizer_class": "CodeLlamaTokenizer"}, {}),
    "mistral": (write_pieces, "mistral", LLAMA | {"legacy": False}, {}),
    "mistral, corrected": (write_large, "mistral", {"fix_mistral_regex": True}, {}),
    "qwen2": (write_bytes_level, "qwen2", {"tokenizer_class": "LlamaTokenizerFast"}, {}),
    "qwen3": (write_bytes_level, "qwen3", {"eos_token": "<new>"} | declared("<s>", "</s>", "<new>", rstrip=True), {}),
    "qwen3, as saved": (write_bytes_level, "qwen3", {"tokenizer_class": "PreTrainedTokenizerFast"}, {}),
    "gpt2": (write_bytes_level, "llama", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}, {}),
    "neox": (write_bytes_level, "llama", {"tokenizer_class": "GPTNeoXTokenizerFast"}, {}),
    "t5": (write_unigram, "llama", {"tokenizer_class": "T5Tokenizer", "extra_ids": 0}, {}),
}
CASES |= {
    f"{family} with the wrong class": (write_bytes_level, family, {"tokenizer_class": "GPT2Tokenizer"}, {})
    for family in (
        *("granite", "granitemoe", "granitemoehybrid", "granitemoeshared", "olmo2", "olmo3", "phi3"),
        "glm4_moe",
        "minimax_m2",
        *("mixtral", "glm4_moe_lite", "qwen3_5", "qwen3_5_moe", "qwen3_next", "nemotron_h", "deepseek_v3"),
    )
}
CASES |= {
    f"{family} without a class": (write_bytes_level, family, {}, {})
    for family in ("qwen3_5", "qwen3_5_text", "qwen3_next", "nemotron_h", "deepseek_v3", "glm_moe_dsa")
}
CASES["deepseek"] = write_bytes_level, "deepseek_v3", {"tokenizer_class": "LlamaTokenizerFast"}, {}


def write_case(folder, name):
    write, family, config, others = CASES[name]
    write(folder)
    for file, content in {"config.json": {"model_type": family}, "tokenizer_config.json": config, **others}.items():
        (folder / file).write_text(json.dumps(content))
    return folder


@pytest.mark.parametrize("name", [*CASES, SMALL_MODEL])
def test_ids_equal_transformers(tmp_path, name):
    folder = write_case(tmp_path, name) if name in CASES else model_folder(name, weights=False)
    ours, theirs, rng = Tokenizer(folder), AutoTokenizer.from_pretrained(folder), random.Random(0)
    for _ in range(300):
        text, with_special = "".join(rng.choices(WORDS, k=rng.randint(1, 6))), rng.random() < 0.5
        assert ours.encode(text, with_special) == theirs.encode(text, add_special_tokens=with_special), text
    assert ours.named_tokens == theirs.special_tokens_map
    assert ours.special_ids == {id for id, token in theirs.added_tokens_decoder.items() if token.special}


@pytest.mark.parametrize(("kind", "ids"), [("GPT2Tokenizer", [198, 198, 33]), ("PreTrainedTokenizerFast", [1116, 33])])
def test_smollm2_has_the_rules_of_its_tokenizer_json_only_under_the_plain_class(tmp_path, kind, ids):
    folder = model_folder(SMALL_MODEL, weights=False)
    for file in ("config.json", "tokenizer.json"):
        shutil.copy(folder / file, tmp_path)
    config = json.loads((folder / "tokenizer_config.json").read_text())
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config | {"tokenizer_class": kind}))
    assert Tokenizer(tmp_path).encode("\n\n1") == AutoTokenizer.from_pretrained(tmp_path).encode("\n\n1") == ids


def test_a_worker_whose_config_declares_other_tokens_has_another_digest(tmp_path):
    (tmp_path / "one").mkdir()
    one = write_case(tmp_path / "one", "only in the decoder")
    other = shutil.copytree(one, tmp_path / "other")
    config = json.loads((one / "tokenizer_config.json").read_text())
    (other / "tokenizer_config.json").write_text(json.dumps(config | {"chat_template": "{{ messages }}"}))
    assert tokenizer_digest(one) == tokenizer_digest(other)
    (other / "tokenizer_config.json").write_text(json.dumps(declared("<new>")))
    assert tokenizer_digest(one) != tokenizer_digest(other)


@pytest.mark.parametrize("tokens", [{"x": {"content": "<new>"}}, {"1": {}}, {"1": 2}, ["<new>"]])
def test_a_malformed_token_stops_the_launch(tmp_path, tokens):
    write_bytes_level(tmp_path)
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": tokens}))
    with pytest.raises(LaunchError, match="malformed token"):
        Tokenizer(tmp_path)
