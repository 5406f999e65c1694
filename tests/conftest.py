import gc
import os
import signal
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import settings

from splitserve.pretrained import checkpoint
from tests.support.checkpoints import SMOL, real_ids, save_tiny
from tests.support.programs import report_missing
from tests.support.servers import Server

if not torch.cuda.is_available():
    # Triton reads this when it is imported, which transformers may do before the GPU tests do.
    os.environ["TRITON_INTERPRET"] = "1"

# The cores are always busy, so a second thread would only spin while it waits for the first.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"

# A shell starts a background job with SIGINT ignored. Every process that a test starts would
# inherit that, and then not react to the test's Ctrl-C. A handler is not inherited.
if signal.getsignal(signal.SIGINT) == signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

SLOW_FOLDERS = "e2e", "helm", "gpu", "cpu"

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    config.option.loadscopereorder = False  # xdist would leave the files of one long test for last.
    gc.set_threshold(20_000)  # Imports and compilers make many objects and little garbage.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """One process has the servers that are shared. Otherwise a file stays together, in order.

    Quick files come last, so that both processes end together.
    """
    sharing = {item.path for item in items if {"split", "plain"} & {*item.fixturenames}}
    items.sort(key=lambda it: (it.path not in sharing, it.path.parent.name not in SLOW_FOLDERS))
    for item in items:
        item.add_marker(
            pytest.mark.xdist_group("servers" if item.path in sharing else item.path.name)
        )


def pytest_collection_finish():
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    report_missing(terminalreporter)


@pytest.fixture(scope="session")
def smol():
    return checkpoint.fetch(SMOL, weights=True)


@pytest.fixture(scope="session")
def split(smol):
    """Every flag at its default."""
    with Server(SMOL) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    return save_tiny("llama", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """With enough layers for EAGLE-3 to tap three."""
    return save_tiny("llama3", tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="session")
def heads(deep, tmp_path_factory):
    """A head of each kind that half knows these texts, and its acceptance on them offline."""
    from benchmarks import heads as training  # It imports Triton, which must find its variable.

    target = transformers.AutoModelForCausalLM.from_pretrained(deep, dtype=torch.float32)
    target.generation_config.suppress_tokens = list(range(real_ids(deep), target.config.vocab_size))
    texts = training.continued(target, [list(range(n, n + 21)) for n in (5, 100, 260)], 40)
    made = SimpleNamespace(
        folder=tmp_path_factory.mktemp("heads"), texts=texts, offline={}, modules={}
    )
    for algorithm, kind in training.HEADS.items():
        head = made.modules[algorithm] = training.train(
            kind, target, texts, epochs={"EAGLE": 60}.get(algorithm, 25)
        )
        (made.folder / algorithm).mkdir()
        head.save(made.folder / algorithm)
        made.offline[algorithm] = training.offline(head, texts)
    return made
