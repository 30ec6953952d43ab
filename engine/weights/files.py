"""Turns a model path, a folder or a Hugging Face name, into a local folder."""

import hashlib
import logging
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.errors import LaunchError
from engine.families.config import read_json
from engine.families.tiktoken_file import TIKTOKEN_FILE
from engine.weights.tokenizer import declared_digest, vocabulary_file

log = logging.getLogger(__name__)

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_PICKLED = "pytorch_model.bin"  # as the first EAGLE heads were published
TEMPLATE_FILES = {  # and their templates' names
    "chat_template.jinja": "default",
    "additional_chat_templates/default.jinja": "default",
    "additional_chat_templates/tool_use.jinja": "tool_use",
}
_DRAFT_FILES = ["config.json", "hf_quant_config.json", "tokenizer.json", _INDEX]
_SMALL_FILES = [
    *_DRAFT_FILES,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.json",
    TIKTOKEN_FILE,
    *TEMPLATE_FILES,
]


def model_folder(model_path: str, weights: bool = True) -> Path:
    """A folder with the model's config, its tokenizer and, if `weights`, its safetensors files."""
    if not model_path:
        raise LaunchError("no model given: pass --model-path with a folder or a Hugging Face name")
    folder = Path(os.path.expanduser(model_path))
    if os.path.exists(folder):
        if not (folder / "config.json").is_file():
            raise LaunchError(f"model {model_path} is not a folder with a config.json")
        for path in (folder / file for file in _SMALL_FILES):
            if path.is_symlink() and not path.exists():  # as in a snapshot that was copied without its blobs
                raise LaunchError(f"{path} is a link to {path.readlink()}, which is missing")
        return folder.resolve()
    if not _HUB_NAME.fullmatch(model_path):
        raise LaunchError(f"model folder {model_path} does not exist")
    folder = _with_small_files(model_path, _SMALL_FILES, _has_all_kinds)
    if weights and (missing := _with_weights(model_path, folder, _weight_names(folder))):
        raise LaunchError(f"model {model_path} has no {missing[0]}; only safetensors weights are supported")
    return folder


def draft_folder(path: str) -> Path:
    """Like `model_folder`, but a draft head has no tokenizer, and its weights may be in torch's own format."""
    if os.path.exists(os.path.expanduser(path)) or not _HUB_NAME.fullmatch(path):
        return model_folder(path)
    folder = _with_small_files(path, _DRAFT_FILES, _has_weights)
    if not _has_weights(folder) and _with_weights(path, folder, _weight_names(folder)):
        _with_weights(path, folder, [_PICKLED])
    return folder


def adapter_folder(path: str) -> Path:
    """A PEFT adapter's. Its name on the hub may have been given new content, so the hub is always asked."""
    if os.path.exists(folder := Path(os.path.expanduser(path))):
        return folder
    if not _HUB_NAME.fullmatch(path):
        raise LaunchError(f"adapter folder {path} does not exist")
    return _fetch(path, ["adapter_config.json", "adapter_model.safetensors"], kind="adapter")


def weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE).exists():
        return [folder / _SINGLE]
    if (folder / _INDEX).exists():
        return [folder / name for name in _weight_names(folder)]
    if files := sorted(folder.glob("*.safetensors")):
        return files
    if (folder / _PICKLED).exists():
        return [folder / _PICKLED]
    raise LaunchError(f"{folder} has no .safetensors weights")


def weight_map(folder: Path) -> dict[str, str]:
    """Each tensor's file, if there is an index."""
    if not (folder / _INDEX).is_file():
        return {}
    files = read_json(folder / _INDEX).get("weight_map")
    if not files or not isinstance(files, dict) or not all(isinstance(file, str) for file in files.values()):
        raise LaunchError(f"{folder / _INDEX} is not a safetensors index")
    return files


def tokenizer_digest(folder: Path) -> str:
    if not (path := vocabulary_file(folder)):
        return "missing"
    return hashlib.blake2b(path.read_bytes() + declared_digest(folder), digest_size=8).hexdigest()


def _has_weights(folder: Path) -> bool:
    return (folder / _PICKLED).is_file() or all((folder / file).is_file() for file in _weight_names(folder))


def _weight_names(folder: Path) -> list[str]:
    # Going by the index leaves out the second copy of the weights that some repositories hold.
    return sorted(set(weight_map(folder).values())) or [_SINGLE]


def _snapshot(name: str) -> Path | None:
    """The cache is read by hand because the hub client is slow to import."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    try:
        return repository / "snapshots" / (repository / "refs" / "main").read_text().strip()
    except OSError:
        return None


def _listing(snapshot: Path) -> Path:
    """Where later releases of the hub client keep the names of a commit's files."""
    return snapshot.parents[1] / "trees" / f"{snapshot.name}.json"


def _lacking(snapshot: Path, files: list[str]) -> list[str]:
    """Those that are not in the cache, unless it knows that the model has no such file."""
    lacking = [file for file in files if not (snapshot / file).is_file()]
    with suppress(LaunchError, KeyError):
        published = read_json(_listing(snapshot))["files"]
        return [file for file in lacking if file in published]
    return [file for file in lacking if not (snapshot.parents[1] / ".no_exist" / snapshot.name / file).exists()]


def _has_all_kinds(snapshot: Path) -> bool:
    """Whether it has a tokenizer, a generation config and a chat template, or knows that there is none."""
    if _lacking(snapshot, ["tokenizer.json", "tokenizer_config.json", "generation_config.json"]):
        return False
    if not vocabulary_file(snapshot) and _lacking(snapshot, [TIKTOKEN_FILE]):
        return False
    config = snapshot / "tokenizer_config.json"
    if (config.is_file() and read_json(config).get("chat_template")) or (snapshot / "chat_template.json").is_file():
        return True
    return not _lacking(snapshot, ["chat_template.jinja"])


def _with_small_files(name: str, files: list[str], looks_whole: Callable[[Path], bool]) -> Path:
    """Another program, or another container, may have filled the cache in part. It is completed at the same commit."""
    folder = _snapshot(name)
    if not folder or not (folder / "config.json").is_file():
        folder = _fetch(name, files)
        if not (folder / "config.json").is_file():
            raise LaunchError(f"model {name} has no config.json")
    try:
        if _lacking(folder, files):
            _fetch(name, files, folder.name)
        for file in _lacking(folder, files):
            _fetch_one(name, file, folder.name)
    except LaunchError as error:
        # A cache that an earlier client filled has no listing, and must go on working where there is no network.
        if _listing(folder).exists() or not looks_whole(folder):
            lacking = ", ".join(_lacking(folder, files))
            advice = f"if the model has no such files, give the folder {folder} in place of its name"
            raise LaunchError(f"{error}. The cache lacks {lacking}; {advice}") from None
    return folder


def _with_weights(name: str, snapshot: Path, files: list[str]) -> list[str]:
    """Gives those that the model does not have."""
    if not all((snapshot / file).is_file() for file in files):
        log.info("fetching the weights of %s from the Hugging Face hub", name)  # its bars show only on a terminal
        _fetch(name, files, snapshot.name)
    return [file for file in files if not (snapshot / file).is_file()]


def _fetch(name: str, files: list[str], commit: str | None = None, kind: str = "model") -> Path:
    from huggingface_hub import snapshot_download

    with _explained(name, kind):
        return Path(str(snapshot_download(name, revision=commit, allow_patterns=files)))


def _fetch_one(name: str, file: str, commit: str) -> None:
    """Unlike `_fetch`, it fails if the hub is out of reach, and has the cache note that there is no such file."""
    from huggingface_hub import errors, hf_hub_download

    with _explained(name):
        try:
            hf_hub_download(name, file, revision=commit)
        except errors.EntryNotFoundError as error:
            if isinstance(error, errors.LocalEntryNotFoundError):
                raise


@contextmanager
def _explained(name: str, kind: str = "model") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.GatedRepoError:
        raise LaunchError(f"{kind} {name} is gated: accept its terms on huggingface.co and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise LaunchError(
            f"{kind} {name} is neither a folder nor on the Hugging Face hub (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:  # the client's errors have no common base, and their types change between releases
        reason = str(error).strip().partition("\n")[0] or type(error).__name__
        raise LaunchError(f"{kind} {name} is not a folder, and downloading it failed: {reason}") from None
