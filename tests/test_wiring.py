"""Parts get their callbacks when they are made, so a constructor shows all that an object may call."""

import ast
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
FOREIGN = {"engine/device/cuda/interpreter.py"}  # it mends Triton's objects


def late_callbacks(trees):
    """Assignments to an attribute, after its owner's constructor, of a function or to a hook with a default."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    callbacks = {
        ast.unparse(node.target).removeprefix("self.")
        for node in nodes
        if isinstance(node, ast.AnnAssign) and node.value and ast.unparse(node.annotation).startswith("Callable")
    }
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)):
        inner = {node.name for node in ast.walk(function) if isinstance(node, ast.FunctionDef) and node is not function}
        for node in (node for node in ast.walk(function) if isinstance(node, ast.Assign)):
            value = ast.unparse(node.value)
            is_function = value.startswith(("lambda", "partial(")) or value in inner
            for target in (each for part in node.targets for each in getattr(part, "elts", [part])):
                if not isinstance(target, ast.Attribute):
                    continue
                is_own = function.name in ("__init__", "__post_init__") and ast.unparse(target.value) == "self"
                if not is_own and (is_function or target.attr in callbacks or target.attr.startswith("on_")):
                    yield ast.unparse(node)


def test_no_callback_is_assigned_after_construction():
    paths = [path for package in ("engine", "disagg", "server", "baton") for path in (ROOT / package).rglob("*.py")]
    trees = [ast.parse(path.read_text()) for path in paths if str(path.relative_to(ROOT)) not in FOREIGN]
    assert len(trees) > 100 and list(late_callbacks(trees)) == []


@pytest.mark.parametrize(
    "line", ["loop.vote = group.vote", "self.on_read = read", "a.b = lambda: 0", "a.b = partial(c)", "a.b = inner"]
)
def test_the_search_finds_each_kind(line):
    source = f"vote: Callable[[], int] = alone\ndef wire():\n    def inner(): pass\n    {line}"
    assert list(late_callbacks([ast.parse(source)])) == [line]
