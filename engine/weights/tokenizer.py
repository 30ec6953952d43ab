"""A model's tokenizer, as transformers puts it together. Trainers and clients use that one, so ours must give its ids.

tokenizer.json is only a part of it. Other files declare more tokens, and for some values of `tokenizer_class`
transformers keeps the file's vocabulary and merges, and splits the text by the rules of the class.
"""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

from engine.errors import LaunchError
from engine.families.config import read_optional_json

Config = dict[str, Any]

_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))  # in the order of ids
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")
_AS_SAVED = (  # for these model types, transformers takes tokenizer.json as it is
    *("mistral", "mixtral", "gpt_bigcode", "glm4_moe", "minimax_m2", "olmo2", "olmo3", "phi3"),
    *("granite", "granitemoe", "granitemoehybrid", "granitemoeshared"),
)
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_LEAD, _UPPER, _LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES
)


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: Tokenizer
    named_tokens: dict[str, str]  # "eos_token", say, and its spelling


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    path = folder / "tokenizer.json"
    if not path.is_file():
        raise LaunchError(f"the model in {folder} has no tokenizer.json")
    try:
        saved = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise LaunchError(f"cannot load {path}: {error}") from None
    saved.no_truncation()
    saved.no_padding()
    try:
        return _assembled(saved, folder)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise LaunchError(f"the tokenizer's config in {folder} declares a malformed token: {error!r}") from None


def declared_digest(folder: Path) -> bytes:
    """Of the tokens that the files beside tokenizer.json declare."""
    config = _config(folder)
    declared = {key: value for key, value in config.items() if key.endswith(("_token", "_tokens", "_tokens_decoder"))}
    return hashlib.blake2b(
        repr((sorted(declared.items()), read_optional_json(folder / "added_tokens.json"))).encode()
    ).digest()


def _assembled(saved: Tokenizer, folder: Path) -> LoadedTokenizer:
    config, model = _config(folder), read_optional_json(folder / "config.json")
    kind = _class_name(saved, config, model)
    backend = saved
    if kind in _CLASSES:
        configure, defaults = _CLASSES[kind]
        backend, config = Tokenizer(saved.model), defaults | config
        backend.post_processor = saved.post_processor
        configure(backend, saved, config)
    named, extra = _special_tokens(config)
    special = [*named.values(), *extra]
    declared = _declared(saved, config, folder, {token.content for token in special})
    present = set(map(repr, backend.get_added_tokens_decoder().values()))
    adding = [token for token in declared if repr(token) not in present]
    known = {token.content for token in (*backend.get_added_tokens_decoder().values(), *adding)}
    adding += [token for token in special if token.content not in known]
    spellings = {name: token.content for name, token in named.items()}
    for token in adding:
        if token.content in spellings.values():
            token.special = True
    backend.add_tokens(adding)
    if kind == "Qwen2":
        backend.add_tokens([AddedToken(token.content, special=True) for token in special])
    if kind == "CodeLlama" and (bos := spellings.get("bos_token")):
        backend.post_processor = processors.TemplateProcessing(
            single=[bos, "$A"], special_tokens=[(bos, backend.token_to_id(bos))]
        )
    if kind == "GPTNeoX":
        backend.post_processor = processors.Sequence([])
    if _asks_for_tekken_words(backend, config, model):
        backend.pre_tokenizer[0] = pre_tokenizers.Split(Regex(_TEKKEN_WORDS), "isolated")
    backend.encode_special_tokens = bool(config.get("split_special_tokens"))
    return LoadedTokenizer(backend, spellings)


def _config(folder: Path) -> Config:
    """`added_tokens_decoder` replaced the two older files, which count only without it."""
    config = read_optional_json(folder / "tokenizer_config.json")
    if "additional_special_tokens" in config and not config.get("extra_special_tokens"):
        config["extra_special_tokens"] = config.pop("additional_special_tokens")
    if "added_tokens_decoder" in config:
        return config
    for key, value in read_optional_json(folder / "special_tokens_map.json").items():
        if key == "extra_special_tokens" and isinstance(value, list):
            value = [*(config.get(key) or ()), *value]
        config[key] = value | {"special": True} if key.endswith("_token") and isinstance(value, dict) else value
    return config


def _special_tokens(config: Config) -> tuple[dict[str, AddedToken], list[AddedToken]]:
    """Those with a name, and the rest."""
    extra = config.get("extra_special_tokens", config.get("additional_special_tokens")) or []
    named = dict.fromkeys(_NAMES) | {key: value for key, value in config.items() if key.endswith("_token")}
    if isinstance(extra, dict):
        named, extra = named | extra, []
    tokens = {name: _token(value) for name, value in named.items() if value and isinstance(value, str | dict)}
    return tokens, list(map(_token, extra))


def _declared(saved: Tokenizer, config: Config, folder: Path, special: set[str]) -> list[AddedToken]:
    if "added_tokens_decoder" in config:
        tokens = {int(id): _token(token) for id, token in config["added_tokens_decoder"].items()}
    else:
        older = read_optional_json(folder / "added_tokens.json")
        tokens = {id: AddedToken(text, special=text in special) for text, id in older.items()}
        tokens |= saved.get_added_tokens_decoder()
    return [tokens[id] for id in sorted(tokens)]


def _token(value: str | Config) -> AddedToken:
    if isinstance(value, str):
        return AddedToken(value, special=True)
    return AddedToken(value["content"], **{flag: value[flag] for flag in _FLAGS if flag in value})


def _class_name(saved: Tokenizer, config: Config, model: Config) -> str:
    """Many checkpoints name the wrong class, so the model's type and the file itself can overrule it."""
    name = config.get("tokenizer_class") or model.get("tokenizer_class") or ""
    name, family = name.removesuffix("Fast").removesuffix("Tokenizer"), model.get("model_type")
    if not isinstance(saved.model, models.Unigram if name == "T5" else models.BPE):
        return ""
    if not name:
        return {"qwen2": "Qwen2", "qwen3": "Qwen2", "qwen3_moe": "Qwen2", "gpt2": "GPT2"}.get(str(family), "")
    if config.get("auto_map"):
        return name
    if family == "qwen2" or family in _AS_SAVED:
        return "Qwen2" if family == "qwen2" else ""
    return "" if name == "Llama" and "ByteLevel" in f"{saved.pre_tokenizer}{saved.decoder}" else name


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


def _qwen2(backend: Tokenizer, saved: Tokenizer, config: Config) -> None:
    _gpt2(backend, saved, config, use_regex=False)
    backend.normalizer = normalizers.NFC()
    words = pre_tokenizers.Split(Regex(_QWEN_WORDS), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([words, backend.pre_tokenizer])


def _t5(backend: Tokenizer, saved: Tokenizer, config: Config) -> None:
    steps: Any = saved.normalizer if isinstance(saved.normalizer, normalizers.Sequence) else [saved.normalizer]
    backend.normalizer = next((step for step in steps if isinstance(step, normalizers.Precompiled)), None)
    backend.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()])
    backend.decoder = decoders.Metaspace()


_PIECES = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
_INFILL = {"prefix_token": "▁<PRE>", "middle_token": "▁<MID>", "suffix_token": "▁<SUF>", "eot_token": "▁<EOT>"}
_END_OF_TEXT = dict.fromkeys(_PIECES, "<|endoftext|>")
_CLASSES: dict[str, tuple[Callable[[Tokenizer, Tokenizer, Config], None], Config]] = {  # rules, and default tokens
    "Llama": (_llama, _PIECES),
    "CodeLlama": (_code_llama, _PIECES | _INFILL | {"fill_token": "<FILL_ME>"}),
    "T5": (_t5, _PIECES | {"bos_token": None, "pad_token": "<pad>"}),
    "GPT2": (_gpt2, _END_OF_TEXT),
    "GPTNeoX": (_gpt_neox, _END_OF_TEXT | {"pad_token": "<|padding|>"}),
    "Qwen2": (_qwen2, _END_OF_TEXT | {"bos_token": None, "pad_token": "<|endoftext|>"}),
}
