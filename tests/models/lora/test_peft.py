"""Whatever is at an adapter's path, reading it works or gives an error that names the cause."""

import json
import os
import struct

import pytest
import safetensors.torch
import torch

from splitserve.errors import StartupError
from splitserve.models.lora.peft import read_adapter
from splitserve.pretrained.checkpoint import fetch_adapter

CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
MODULE = "model.layers.0.self_attn.q_proj"


def save(folder, dtype=torch.float32, **options):
    (folder / CONFIG).write_text(json.dumps({"peft_type": "LORA", "r": 2, **options}))
    tensors = {
        f"base_model.model.{MODULE}.lora_A.weight": torch.ones(2, 4).to(dtype),
        f"base_model.model.{MODULE}.lora_B.weight": torch.ones(4, 2).to(dtype),
    }
    safetensors.torch.save_file(tensors, folder / WEIGHTS)
    return folder


def weights_of_type(dtype):
    header = json.dumps({"a": {"dtype": dtype, "shape": [4], "data_offsets": [0, 3]}}).encode()
    return struct.pack("<Q", len(header)) + header + bytes(3)


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("a" * 300, "File name too long"),
        ("/" + "é" * 4000, "File name too long"),
        ("~" + "a" * 300, "File name too long"),
        ("~\0", "null byte"),
        ("/dev/null", "not a folder"),
        ("a/b/c d", "neither a folder nor a repository"),
    ],
    ids=range(6),
)
def test_a_bad_path(path, cause):
    with pytest.raises(StartupError, match=cause):
        fetch_adapter(path)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_alpha": 10**400}, "not a finite number"),
        ({"lora_alpha": float("nan")}, "not a finite number"),
        ({"lora_alpha": "8"}, "not a finite number"),
        ({"rank_pattern": [1]}, "rank_pattern"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern"),
        ({"rank_pattern": {"a{99999999999}": 2}}, "rank_pattern"),
        ({"alpha_pattern": {"((.*)*)*x": 2}}, "alpha_pattern takes too long"),
    ],
)
def test_a_bad_option(tmp_path, options, cause, monkeypatch):
    monkeypatch.setattr("splitserve.models.lora.module_patterns._CPU_SECONDS", 0.3)
    with pytest.raises(StartupError, match=cause):
        read_adapter(save(tmp_path, **options))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        (CONFIG, b"[" * 100_000, "recursion"),
        (CONFIG, b"\xff", "decode"),
        (WEIGHTS, b"", "header"),
        (WEIGHTS, struct.pack("<Q", 50 << 20), "header is larger"),
        (WEIGHTS, weights_of_type("F6_E2M3"), "F6_E2M3"),
    ],
    ids=range(5),
)
def test_a_damaged_file(tmp_path, name, content, cause):
    (save(tmp_path) / name).write_bytes(content)
    with pytest.raises(StartupError, match=f"{name}: .*{cause}"):
        read_adapter(tmp_path)


@pytest.mark.parametrize("name", [CONFIG, WEIGHTS])
def test_a_file_that_would_never_end_is_not_read(tmp_path, name):
    path = save(tmp_path) / name
    os.truncate(path, 1 << 42)
    with pytest.raises(StartupError, match=f"{name}: it is larger"):
        read_adapter(tmp_path)
    path.unlink()
    os.mkfifo(path)
    with pytest.raises(StartupError, match=f"{name}: it is not a regular file"):
        read_adapter(tmp_path)


def test_a_type_that_torch_cannot_compute_with(tmp_path):
    with pytest.raises(StartupError, match="float8_e4m3fn"):
        read_adapter(save(tmp_path, dtype=torch.float8_e4m3fn))


def test_the_digest_is_that_of_the_release(tmp_path):
    adapter = read_adapter(save(tmp_path, alpha_pattern={"k_proj": 1, "[qv]_proj": 6}))
    assert adapter.modules[MODULE].scale == 3
    assert adapter.digest == "4fa2ccc8fef43807223b5283436e090b"
