"""A model's tokenizer, as transformers puts it together. Trainers and clients use that one, so ours must give its ids.

tokenizer.json is only a part of it. Other files declare more tokens, and its class may have rules of its own.
"""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from tokenizers import AddedToken, Tokenizer

from engine.errors import LaunchError
from engine.families.config import read_optional_json
from engine.families.tiktoken_file import TIKTOKEN_CLASS, TIKTOKEN_FILE, read_tiktoken
from engine.families.tokenizer_classes import CLASSES, Config, class_name, finish

_NAMES = tuple(f"{name}_token" for name in ("bos", "eos", "unk", "sep", "pad", "cls", "mask"))  # in the order of ids
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


@dataclass(frozen=True)
class LoadedTokenizer:
    backend: Tokenizer
    named_tokens: dict[str, str]  # "eos_token", say, and its spelling


def load_tokenizer(folder: Path) -> LoadedTokenizer:
    if not (path := vocabulary_file(folder)):
        raise LaunchError(f"the model in {folder} has no tokenizer.json")
    try:
        return _assembled(_from_tiktoken(path) if path.name == TIKTOKEN_FILE else _from_json(path), folder)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise LaunchError(f"the tokenizer's config in {folder} declares a malformed token: {error!r}") from None


def vocabulary_file(folder: Path) -> Path | None:
    return next((path for name in ("tokenizer.json", TIKTOKEN_FILE) if (path := folder / name).is_file()), None)


def declared_digest(folder: Path) -> bytes:
    """Of the tokens that the files beside tokenizer.json declare."""
    config = _config(folder)
    declared = {key: value for key, value in config.items() if key.endswith(("_token", "_tokens", "_tokens_decoder"))}
    return hashlib.blake2b(
        repr((sorted(declared.items()), read_optional_json(folder / "added_tokens.json"))).encode()
    ).digest()


def _from_json(path: Path) -> Tokenizer:
    try:
        saved = Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise LaunchError(f"cannot load {path}: {error}") from None
    saved.no_truncation()
    saved.no_padding()
    return saved


def _from_tiktoken(path: Path) -> Tokenizer:
    if (config := _config(path.parent)).get("tokenizer_class") != TIKTOKEN_CLASS:
        raise LaunchError(
            f"{path} does not say how text is split, and Baton knows that only for the tokenizer_class"
            f" {TIKTOKEN_CLASS}: convert it to a tokenizer.json, and put that beside it"
        )
    return read_tiktoken(path, {int(id): _token(each) for id, each in config["added_tokens_decoder"].items()})


def _assembled(saved: Tokenizer, folder: Path) -> LoadedTokenizer:
    config, model = _config(folder), read_optional_json(folder / "config.json")
    kind = class_name(saved, config, model)
    backend = saved
    if kind in CLASSES:
        configure, defaults = CLASSES[kind]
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
    finish(backend, kind, [token.content for token in special], spellings.get("bos_token"), config, model)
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
