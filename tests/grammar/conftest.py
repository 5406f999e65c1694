import pytest

from benchmarks.schemas import Masks
from splitserve.grammar.compiler import backends, compile_with_first_able
from splitserve.pretrained.tokenizer import Tokenizer


@pytest.fixture(scope="package")
def tokenizer(smol):
    return Tokenizer(smol)


@pytest.fixture(scope="package")
def able(tokenizer):
    return backends(tokenizer, tokenizer.size)


@pytest.fixture(scope="package")
def masks(tokenizer):
    return Masks(tokenizer)


@pytest.fixture
def build(able):
    def build(grammar):
        name, compiled = compile_with_first_able(able, grammar)
        return name, able[name].load(compiled)

    return build
