import pytest

from engine.grammar.compiler import GrammarCompiler
from tests.checkpoints import VOCAB


@pytest.fixture(scope="session")
def compiler(tiny):
    compiler = GrammarCompiler(tiny, VOCAB)
    yield compiler
    compiler.close()
