"""Settings, test order and fixtures that the whole suite shares."""

import gc
import os
import signal
from types import SimpleNamespace

import pytest
import torch
import transformers
from hypothesis import settings

from splitserve.models.fetch import fetch_model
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

SLOW_FOLDERS = "e2e", "dialects", "images", "helm", "gpu", "meta", "cpu"
SHARED_SERVERS = {"split", "plain"}  # the names of their fixtures

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    # xdist would sort the files by their number of tests, and leave a single long test for last.
    config.option.loadscopereorder = False
    gc.set_threshold(20_000)  # Imports and compilers make many objects and little garbage.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Order the tests, and group them for xdist's processes.

    All files that use the shared servers go to one process, so that those start only once. Any
    other file stays together, in order. Quick files come last, so that the processes end together.
    """
    server_files = {item.path for item in items if SHARED_SERVERS.intersection(item.fixturenames)}

    def order(item):
        needs_no_server = item.path not in server_files
        is_quick = item.path.parent.name not in SLOW_FOLDERS
        return needs_no_server, is_quick

    items.sort(key=order)
    for item in items:
        group = "servers" if item.path in server_files else item.path.name
        if not item.get_closest_marker("xdist_group"):
            item.add_marker(pytest.mark.xdist_group(group))


def pytest_collection_finish():
    gc.freeze()


def pytest_terminal_summary(terminalreporter):
    report_missing(terminalreporter)


@pytest.fixture(scope="session")
def smol():
    """The folder of the default model, a real SmolLM2."""
    return fetch_model(SMOL, weights=True)


@pytest.fixture(scope="session")
def split(smol):
    """A server with every flag at its default: a gateway, a prefill worker and a decode worker."""
    with Server(SMOL) as server:
        yield server


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny Llama with random weights."""
    return save_tiny("llama", tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="session")
def deep(tmp_path_factory):
    """The folder of a tiny Llama 3 with enough layers for EAGLE-3 to read the states of three."""
    return save_tiny("llama3", tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(scope="session")
def heads(deep, tmp_path_factory):
    """A draft head of each kind for `deep`, trained until it predicts part of `texts`.

    Each is saved in `folder`, under its algorithm's name. `modules` maps that name to the torch
    module, and `offline` to the tokens accepted and drafted on those texts without a server.
    """
    from benchmarks import heads as training  # It imports Triton, so TRITON_INTERPRET comes first.

    target = transformers.AutoModelForCausalLM.from_pretrained(deep, dtype=torch.float32)
    target.generation_config.suppress_tokens = list(range(real_ids(deep), target.config.vocab_size))
    prompts = [list(range(start, start + 21)) for start in (5, 100, 260)]
    texts = training.continued(target, prompts, 40)
    folder = tmp_path_factory.mktemp("heads")
    modules = {}
    offline = {}
    for algorithm, kind in training.HEADS.items():
        epochs = 60 if algorithm == "EAGLE" else 25
        head = training.train(kind, target, texts, epochs=epochs)
        modules[algorithm] = head
        (folder / algorithm).mkdir()
        head.save(folder / algorithm)
        offline[algorithm] = training.offline(head, texts)
    return SimpleNamespace(folder=folder, texts=texts, offline=offline, modules=modules)
