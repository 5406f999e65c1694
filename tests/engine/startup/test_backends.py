"""A setting that a back end cannot serve is refused by name."""

import pytest

from splitserve.config import WorkerConfig
from splitserve.engine.startup.loading import load_model
from splitserve.errors import StartupError
from tests.support.checkpoints import save_tiny


def test_8_bit_activations_are_refused_on_a_cpu(tmp_path, monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    folder = save_tiny("llama", tmp_path, hidden_size=96, intermediate_size=128)
    config = WorkerConfig(str(folder), quantization="fp8", activation_dtype="fp8")
    with pytest.raises(StartupError, match="--activation-dtype fp8 needs --device cuda"):
        load_model(config)
