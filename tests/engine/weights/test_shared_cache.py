"""The Hugging Face cache is shared: other programs fill it in part, and so does a container that is still downloading.

The real client talks to a small hub on loopback.
"""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import huggingface_hub
import pytest
from huggingface_hub import constants, hf_hub_download

from engine.errors import LaunchError
from engine.weights.files import adapter_folder, draft_folder, model_folder

NAME, COMMIT = "some/model", "a" * 40
ESSENTIAL = ["config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"]
OPTIONAL = ["generation_config.json", "chat_template.jinja", "additional_chat_templates/tool_use.jinja"]


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        hub, path = self.server, urlsplit(self.path).path
        hub.asked.append(path)
        commit = COMMIT if COMMIT in path else hub.main
        if "/tree/" in path:
            listing = [{"type": "file", "path": file, "size": 2, "oid": digest(file)} for file in hub.files]
            self.answer(200, json.dumps(listing).encode(), commit)
        elif path.startswith("/api/"):
            self.answer(200, json.dumps({"id": NAME, "sha": commit}).encode(), commit)
        elif (file := path.split("/", 5)[-1]) in hub.files:
            self.answer(200, b"{}", commit, ETag=digest(file))
        else:
            self.answer(404, b"", commit, **{"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def answer(self, status, body, commit, **headers):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), "X-Repo-Commit": commit, **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    def log_message(self, *_):
        pass


def digest(file):
    return hashlib.sha1(file.encode()).hexdigest()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.files, hub.main, hub.asked = ESSENTIAL + OPTIONAL, COMMIT, []
        url = f"http://127.0.0.1:{hub.server_port}"
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "ENDPOINT", url)
        threading.Thread(target=hub.serve_forever, args=(0.01,)).start()
        yield hub
        hub.shutdown()


def fill(files):
    """One at a time, as transformers does."""
    for file in files:
        hf_hub_download(NAME, file)


def held(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("cached", [[], ["config.json"], ESSENTIAL, ESSENTIAL + OPTIONAL[:2]], ids=len)
def test_a_half_filled_cache_is_completed_and_then_needs_no_network(hub, cached):
    fill(cached)
    folder = model_folder(NAME)
    assert held(folder) == {*ESSENTIAL, *OPTIONAL}
    hub.asked.clear()
    assert (model_folder(NAME), hub.asked) == (folder, [])


def test_it_is_completed_at_its_own_commit(hub):
    fill(ESSENTIAL[:3])
    hub.main = "b" * 40
    folder = model_folder(NAME)
    assert (folder.name, held(folder)) == (COMMIT, {*ESSENTIAL, *OPTIONAL})


@pytest.mark.parametrize("keeps_listing", [True, False], ids=["this client", "an earlier client"])
def test_a_file_that_the_model_lacks_is_asked_for_once(hub, tmp_path, monkeypatch, keeps_listing):
    def without_listing(*arguments, download=huggingface_hub.snapshot_download, **options):
        folder = download(*arguments, **options)
        shutil.rmtree(tmp_path / "models--some--model/trees", ignore_errors=True)
        return folder

    if not keeps_listing:
        monkeypatch.setattr(huggingface_hub, "snapshot_download", without_listing)
    hub.files = ESSENTIAL
    assert held(model_folder(NAME)) == set(ESSENTIAL)
    hub.asked.clear()
    assert (held(model_folder(NAME)), hub.asked) == (set(ESSENTIAL), [])


@pytest.mark.parametrize("lacking", OPTIONAL[:2])
@pytest.mark.parametrize("has_listing", [True, False])
def test_without_a_network_a_half_filled_cache_stops_the_launch(hub, monkeypatch, lacking, has_listing):
    files = [file for file in hub.files if file != lacking]
    huggingface_hub.snapshot_download(NAME, allow_patterns=files) if has_listing else fill(files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LaunchError, match=f"The cache lacks .*{lacking}.* give the folder .*{COMMIT}"):
        model_folder(NAME)


def test_without_a_network_a_full_cache_with_no_listing_is_used(hub, monkeypatch):
    fill(hub.files)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert held(model_folder(NAME)) == set(hub.files)


def test_a_draft_head_may_have_only_a_config_and_a_bin_file(hub):
    hub.files = ["config.json", "pytorch_model.bin"]
    assert held(draft_folder(NAME)) == set(hub.files)
    hub.asked.clear()
    assert (held(draft_folder(NAME)), hub.asked) == (set(hub.files), [])


def test_a_draft_models_tokenizer_is_fetched_so_that_it_is_compared_with_the_targets(hub):
    fill(["config.json", "model.safetensors"])
    assert "tokenizer.json" in held(draft_folder(NAME))


def test_a_snapshot_that_was_copied_without_a_blob_stops_the_launch(hub):
    folder = model_folder(NAME)
    (folder / "generation_config.json").resolve().unlink()
    with pytest.raises(LaunchError, match=r"generation_config\.json is a link to .* which is missing"):
        model_folder(str(folder))


def test_an_adapter_comes_from_the_hub_and_its_failure_is_not_blamed_on_a_model(hub, monkeypatch):
    wanted = ["adapter_config.json", "adapter_model.safetensors"]
    hub.files = [*wanted, "optimizer.pt"]
    assert sorted(path.name for path in adapter_folder(NAME).iterdir()) == wanted
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(LaunchError, match=r"^adapter runs/step-7 is not a folder"):
        adapter_folder("runs/step-7")
