"""For some values of `tokenizer_class`, transformers keeps only the vocabulary and merges of tokenizer.json.

It splits the text by the rules of the class. These are those rules, and which class each type of model gets.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

Config = dict[str, Any]

# By model type: the class that overrules the one that a checkpoint names. Without one, tokenizer.json stays as it is.
_OVERRULING = {
    **dict.fromkeys(("mistral", "mixtral", "gpt_bigcode", "minimax_m2", "olmo2", "olmo3", "phi3"), ""),
    **dict.fromkeys(("granite", "granitemoe", "granitemoehybrid", "granitemoeshared", "glm4_moe", "glm4_moe_lite"), ""),
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text"), "Qwen3_5"),
    "qwen2": "Qwen2",
}
_IF_UNNAMED = {
    **dict.fromkeys(("qwen3", "qwen3_moe", "qwen3_next"), "Qwen2"),
    "qwen3_5_text": "Qwen3_5",
    "gpt2": "GPT2",
}

_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN_MARKED_WORDS = _QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)


def class_name(saved: Tokenizer, config: Config, model: Config) -> str:
    """Many checkpoints name the wrong class, so the model's type and the file itself can overrule it."""
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or ""
    name, family = name.removesuffix("Fast").removesuffix("Tokenizer"), str(model.get("model_type"))
    if not isinstance(saved.model, models.Unigram if name == "T5" else models.BPE):
        return ""
    if name and config.get("auto_map"):
        return name
    if family in _OVERRULING or not name:
        return (_IF_UNNAMED | _OVERRULING).get(family, "")
    return "" if name == "Llama" and "ByteLevel" in f"{saved.pre_tokenizer}{saved.decoder}" else name


def finish(backend: Tokenizer, kind: str, special: list[str], bos: str | None, config: Config, model: Config) -> None:
    """What a class does once the tokens are added."""
    if kind == "Qwen2":
        backend.add_tokens([AddedToken(token, special=True) for token in special])
    if kind == "CodeLlama" and bos:
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    if kind == "GPTNeoX":
        backend.post_processor = processors.Sequence([])
    if _asks_for_tekken_words(backend, config, model):
        backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_WORDS), "isolated")


def _asks_for_tekken_words(backend: Tokenizer, config: Config, model: Config) -> bool:
    """Mistral's larger vocabularies were published with the wrong pattern, and a config may ask for the right one."""
    is_affected = model.get("model_type") == "mistral" and str(model.get("transformers_version", "4")) < "5"
    is_tekken = backend.get_vocab_size() > 100_000 and isinstance(backend.pre_tokenizer, pre_tokenizers.Sequence)
    return is_affected and is_tekken and bool(config.get("fix_mistral_regex"))


def _plain_bpe(backend: Tokenizer, byte_fallback: bool) -> None:
    model = backend.model
    model.dropout, model.unk_token, model.ignore_merges = None, None, False
    model.byte_fallback = model.fuse_unk = byte_fallback


def _llama(backend: Tokenizer, saved: Tokenizer, config: Config) -> None:
    _plain_bpe(backend, byte_fallback=True)
    prefixed = config.get("add_prefix_space") is not False
    scheme = "never" if not prefixed else "always" if config.get("legacy") else "first"
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", left=1)] * prefixed)


def _code_llama(backend: Tokenizer, saved: Tokenizer, config: Config) -> None:
    _llama(backend, saved, config | {"legacy": False})


def _gpt2(backend: Tokenizer, saved: Tokenizer, config: Config, use_regex: bool = True) -> None:
    _plain_bpe(backend, byte_fallback=False)
    prefixed = bool(config.get("add_prefix_space"))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=prefixed, use_regex=use_regex)
    backend.decoder = decoders.ByteLevel()


def _gpt_neox(backend: Tokenizer, saved: Tokenizer, config: Config) -> None:
    _gpt2(backend, saved, config)
    backend.normalizer = normalizers.NFC()


def _qwen2(backend: Tokenizer, saved: Tokenizer, config: Config, pattern: str = _QWEN_WORDS) -> None:
    _gpt2(backend, saved, config, use_regex=False)
    backend.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])


def _t5(backend: Tokenizer, saved: Tokenizer, config: Config) -> None:
    steps: Any = saved.normalizer if isinstance(saved.normalizer, normalizers.Sequence) else [saved.normalizer]
    backend.normalizer = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()


_PIECES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILL = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
_END_OF_TEXT = dict.fromkeys(_PIECES, "<|endoftext|>")
_QWEN_TOKENS = _END_OF_TEXT | {"bos_token": None, "pad_token": "<|endoftext|>"}
CLASSES: dict[str, tuple[Callable[[Tokenizer, Tokenizer, Config], None], Config]] = {  # rules, and default tokens
    "Llama": (_llama, _PIECES),
    "CodeLlama": (_code_llama, _PIECES | _INFILL | {"fill_token": "<FILL_ME>"}),
    "T5": (_t5, _PIECES | {"bos_token": None, "pad_token": "<pad>"}),
    "GPT2": (_gpt2, _END_OF_TEXT),
    "GPTNeoX": (_gpt_neox, _END_OF_TEXT | {"pad_token": "<|padding|>"}),
    "Qwen2": (_qwen2, _QWEN_TOKENS),
    "Qwen3_5": (partial(_qwen2, pattern=_QWEN_MARKED_WORDS), _QWEN_TOKENS),
}
