"""`serve` splits by default, unless its workers would share a GPU that is too small."""

from types import SimpleNamespace

import pytest
import torch
import transformers

from splitserve.cli import topology
from splitserve.config import WorkerConfig

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}


@pytest.mark.parametrize(
    ("num_gpus", "gpu_gib", "settings", "has_room"),
    [
        (1, 80, {}, True),
        (1, 24, {}, False),
        (2, 24, {}, True),
        (1, 32, {}, False),
        (1, 32, {"quantization": "int4"}, True),
        (1, 80, {"max_total_tokens": 400_000}, False),
        (1, 80, {"mem_fraction_static": 0.45}, False),
        (1, 80, {"mem_fraction_static": 0.45, "memory_share": 1}, True),
        (1, 48, {}, True),
        (1, 48, {"speculative_algorithm": "STANDALONE"}, False),
    ],
)
def test_room_for_a_split(num_gpus, gpu_gib, settings, has_room, tmp_path, monkeypatch, caplog):
    transformers.LlamaConfig(**LLAMA_8B, architectures=["LlamaForCausalLM"]).save_pretrained(
        tmp_path
    )
    gpu = SimpleNamespace(total_memory=gpu_gib << 30)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: gpu)
    monkeypatch.setattr("splitserve.cli.placement.gpu_count", lambda: num_gpus)
    folder = str(tmp_path)
    worker = WorkerConfig(folder, device="cuda", speculative_draft_model_path=folder, **settings)
    assert topology.has_room([worker, worker], folder, settings.get("memory_share")) == has_room
    assert ("To split anyway, give --prefill 1" in caplog.text) == (not has_room)
