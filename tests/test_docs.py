"""What the docs name is there: pages, headings, files, commands and flags. What the code offers is in the docs."""

import re
import subprocess
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

import pytest

from baton.options import foreign
from docs import generate
from engine import request
from engine.settings import flag_of
from server import limits
from server.app import ROUTES, description
from server.routes import weights

ROOT = Path(__file__).parents[1]
PAGES = [
    *(ROOT / f"{name}.md" for name in ("README", "CONTRIBUTING", "CHANGELOG")),
    *sorted((ROOT / "docs").glob("*.md")),
]
TOP = "baton|engine|disagg|server|tests|benchmarks|configs|docker|docs"
NOT_IN_THE_REPOSITORY = {"docker/.env", "docker/baton.env", "docker/more.yaml"}  # the user writes them
OTHER_PROGRAMS_FLAGS = {
    *("--autocast", "--master-weights"),
    *("--backend", "--network", "--no-recreate", "--shm-size", "--short", "--shorten", "--loads"),
    *("--rollout-external-engine-addrs", "--sglang-router-ip", "--rollout-external", "--colocate", "--fp16"),
    *("--update-weight-transport", "--update-weight-local-checkpoint-dir"),
}

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for target in re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page)):
        path, _, anchor = target.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@cache
def flags_of(command):
    done = subprocess.run([sys.executable, "-m", "baton", command, "--help"], capture_output=True, timeout=60)
    assert done.returncode == 0, f"there is no command {command}"
    unlisted = {flag_of(option.name) for option in foreign.OPTIONS if command in foreign.SERVING_COMMANDS}
    return set(re.findall(r"--[\w-]+", done.stdout.decode())) | unlisted


@each_page
def test_links_lead_to_a_file_and_a_heading(page):
    assert [link for link in links(page) if not link[0].exists() or (link[1] and link[1] not in anchors(link[0]))] == []


def test_the_readme_lists_every_page():
    assert set(PAGES[1:]) <= {path for path, _ in links(PAGES[0])}


@each_page
def test_files_exist_and_modules_can_be_imported(page):
    paths = {path.rstrip(".") for path in re.findall(rf"(?<![\w/.-])(?:{TOP})/[\w./-]*", page.read_text())}
    assert [path for path in paths - NOT_IN_THE_REPOSITORY if not (ROOT / path).exists()] == []
    modules = re.findall(rf"python -m ((?:{TOP})\.[\w.]+)", page.read_text())
    for module in modules:
        is_package = hasattr(import_module(module), "__path__")
        assert not is_package or find_spec(f"{module}.__main__"), module


@pytest.mark.parametrize("name", ["architecture", "extending"])
def test_the_code_has_the_names_that_its_guides_use(name):
    sources = [path for top in ("baton", "server", "disagg", "engine", "tests") for path in (ROOT / top).rglob("*.py")]
    sources += (ROOT / "engine").rglob("*.h")
    words = set(re.findall(r"\w+", " ".join(path.read_text() for path in sources)))
    files = {path.name for path in (ROOT / "engine/device/cpu/native").rglob("*")}
    named = set(re.findall(r"`([\w.]+)`", prose(ROOT / f"docs/{name}.md"))) - files
    assert named and {word for each in named for word in each.split(".")} - words == set()


@each_page
def test_commands_have_their_flags(page):
    text = page.read_text().replace("\\\n", "")
    for command, rest in re.findall(r"(?:^|[`/ ])baton (?!import )([a-z][\w-]*)([^`\n#]*)", text, re.MULTILINE):
        assert set(re.findall(r"--[\w-]+", rest)) <= flags_of(command), f"baton {command}{rest}"


@pytest.mark.parametrize(
    "page", [page for page in PAGES if page.stem not in ("CHANGELOG", "cuda")], ids=lambda page: page.name
)
def test_flags_and_metrics_exist(page):
    """The changelog also names those that are gone, and the cuda page those of the GPU run."""
    ours = set().union(*map(flags_of, ("serve", "bench", "profile", "predict", "recommend", "train-draft")))
    assert set(re.findall(r"`(--[\w-]+)", prose(page))) - ours - OTHER_PROGRAMS_FLAGS == set()
    assert [name for name in re.findall(r"`baton_\w+`", prose(page)) if name not in generate.PAGE.read_text()] == []


def test_the_reference_is_current():
    assert generate.PAGE.read_text() == generate.page(), "run: python -m docs.generate"


def test_the_reference_has_every_limit_on_a_request():
    listed = {name: value for name, value, _ in generate.constants()}
    for module in (limits, request):
        for name, value in vars(module).items():
            assert not name.startswith("MAX_") or listed.get(name) == value, f"give {name} a comment that begins #:"


def test_the_reference_has_every_route_that_baton_implements():
    undescribed = {route.path for route in ROUTES if not route.description}
    assert undescribed == set(weights._LACKING), "give the handler a docstring"


def test_the_manual_names_every_field_of_a_request():
    manual = " ".join(page.read_text() for page in PAGES if page.parent.name == "docs")
    words = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`]+`", manual.replace("```", "`")))))
    schemas = description()["components"]["schemas"]
    bodies = [schema for name, schema in schemas.items() if name.endswith(("Request", "Sampling"))]
    fields = {field for body in bodies for field in body["properties"]}
    assert "temperature" in fields and fields - words == set()
