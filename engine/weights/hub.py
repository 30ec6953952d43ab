"""Files from the Hugging Face hub, through the cache that its client shares with other programs."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from engine.errors import LaunchError
from engine.families.config import read_json

log = logging.getLogger(__name__)


def with_small_files(name: str, files: list[str], looks_whole: Callable[[Path], bool]) -> Path:
    """Another program, or another container, may have filled the cache in part. It is completed at the same commit."""
    folder = _snapshot(name)
    if not folder or not (folder / "config.json").is_file():
        folder = fetch(name, files)
        if not (folder / "config.json").is_file():
            raise LaunchError(f"model {name} has no config.json")
    try:
        if not_cached(folder, files):
            fetch(name, files, folder.name)
        for file in not_cached(folder, files):
            _fetch_one(name, file, folder.name)
    except LaunchError as error:
        # A cache that an earlier client filled has no listing, and must go on working where there is no network.
        if _listing(folder).exists() or not looks_whole(folder):
            lacking = ", ".join(not_cached(folder, files))
            advice = f"if the model has no such files, give the folder {folder} in place of its name"
            raise LaunchError(f"{error}. The cache lacks {lacking}; {advice}") from None
    return folder


def with_weights(name: str, snapshot: Path, files: list[str]) -> list[str]:
    """Gives those that the model does not have."""
    if not all((snapshot / file).is_file() for file in files):
        log.info("fetching the weights of %s from the Hugging Face hub", name)  # its bars show only on a terminal
        fetch(name, files, snapshot.name)
    return [file for file in files if not (snapshot / file).is_file()]


def fetch(name: str, files: list[str], commit: str | None = None, kind: str = "model") -> Path:
    from huggingface_hub import snapshot_download

    with _explained(name, kind):
        return Path(str(snapshot_download(name, revision=commit, allow_patterns=files)))


def not_cached(snapshot: Path, files: list[str]) -> list[str]:
    """Those that are not in the cache, unless it knows that the model has no such file."""
    lacking = [file for file in files if not (snapshot / file).is_file()]
    with suppress(LaunchError, KeyError):
        published = read_json(_listing(snapshot))["files"]
        return [file for file in lacking if file in published]
    return [file for file in lacking if not (snapshot.parents[1] / ".no_exist" / snapshot.name / file).exists()]


def _fetch_one(name: str, file: str, commit: str) -> None:
    """Unlike `fetch`, it fails if the hub is out of reach, and has the cache note that there is no such file."""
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
