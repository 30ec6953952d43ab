"""Outside the families and the table of tool formats, no code names a family."""

import ast
import re
from pathlib import Path

from engine.families.config import ARCHITECTURES

ROOT = Path(__file__).parents[3]
TABLES = "engine/families/", "baton/plan/published.py", "server/tools/formats.py", "server/tools/prompts.py"
ALLOWED = {
    "baton/usage.py": "--model-path",  # examples of what to type
    "baton/train/prompt_file.py": "gpt",  # a role in ShareGPT's files
    "engine/layers/rope.py": "llama3",  # a kind of RoPE, as configs spell it
}
STEMS = {re.match("Gpt[A-Z][a-z]+|Mini[A-Z][a-z]+|[A-Z][a-z]+", name)[0].lower() for name in ARCHITECTURES}
STEMS |= {"gpt", "kimi", "smollm", "deepseek", "nemotron"}
FAMILY = re.compile(f"(?<![a-z])(?:{'|'.join(sorted(STEMS))})(?![a-z])")


def named_in(source):
    """Its names and strings that hold a family's. A comment or a docstring may give an example."""
    nodes = list(ast.walk(ast.parse(source)))
    docstrings = {node.value for node in nodes if isinstance(node, ast.Expr)}
    texts = (text for node in nodes if node not in docstrings for _, text in ast.iter_fields(node))
    words = {text: re.sub("(?<=[a-z])(?=[A-Z])", " ", text) for text in texts if isinstance(text, str)}
    return [text for text, spaced in words.items() if FAMILY.search(f"{text} {spaced}".lower())]


def test_the_search_finds_names_and_strings():
    source = '"""Llama"""\nimport a.qwen\nclass GemmaNorm: kind = f"{1} GptOss"; is_olmo2 = graphics  # Phi'
    assert sorted(named_in(source)) == [" GptOss", "GemmaNorm", "a.qwen", "is_olmo2"]


def test_no_other_code_names_a_family():
    found = []
    for path in (
        path for package in ("baton", "disagg", "engine", "server") for path in ROOT.glob(f"{package}/**/*.py")
    ):
        name, source = path.relative_to(ROOT).as_posix(), path.read_text()
        if not name.startswith(TABLES) and any(stem in source.lower() for stem in STEMS):
            found += [(name, text) for text in named_in(source) if name not in ALLOWED or ALLOWED[name] not in text]
    assert not found
