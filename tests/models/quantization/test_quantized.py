"""Quantized checkpoints as they are published, and quantizing at load."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitserve.config import WorkerConfig
from splitserve.engine.startup.loading import load_model
from splitserve.errors import StartupError
from splitserve.kernels.reference import ReferenceKernels
from splitserve.models.loading.projections import whole
from splitserve.models.loading.weights import StoredWeights
from splitserve.models.quantization.config import read_quant_config
from splitserve.models.quantization.quantize import quantize
from splitserve.pretrained import checkpoint
from tests.support.checkpoints import edit_json, logprobs_with, reference_logprobs, save_tiny
from tests.support.kernels import random

# Random layers, packed and widened again by AutoAWQ 0.2.7 and AutoGPTQ 0.7.1 themselves.
PACKED = Path(__file__).with_name("packed.safetensors")


@pytest.mark.parametrize(
    ("module", "method", "bits"),
    [("awq", "awq", 4), ("gptq4", "gptq", 4), ("gptq8", "gptq", 8), ("gptq4_act_order", "gptq", 4)],
)
def test_a_layer_is_read_as_the_library_that_packed_it_reads_it(module, method, bits):
    packing = read_quant_config({"quant_method": method, "bits": bits})
    weights = StoredWeights([PACKED], torch.float16, packing)
    assert torch.equal(
        weights.matrix(whole(module, 32, 64)).widened().half(), weights.stored(f"{module}.widened")
    )
    with pytest.raises(StartupError, match=module):
        weights.matrix(whole(module, 32, 128))


def fp8(scale_name, rows, columns):
    def pack(weight):
        scales = torch.rand(-(-len(weight) // rows), -(-weight.shape[1] // columns)) / 500 + 0.002
        every = scales.repeat_interleave(rows, 0).repeat_interleave(columns, 1)
        every = every[: len(weight), : weight.shape[1]]
        codes = (weight / every).clamp(-448, 448).to(torch.float8_e4m3fn)
        stored = scales.reshape(()) if scales.numel() == 1 else scales
        return {"weight": codes, scale_name: stored}, codes.float() * every

    return pack


def gptq_act_order(weight):
    """Projections of one input have one order."""
    depth = weight.shape[1]
    groups = torch.randperm(depth, generator=torch.Generator().manual_seed(depth)) // 16
    codes, zeros = torch.randint(16, weight.shape), torch.randint(7, 9, (len(weight), 5))
    scales = (torch.rand(zeros.shape) / 50 + 0.02).half()

    def words(fields):
        return (fields.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(2).int()

    parts = {"qweight": words(codes).T, "qzeros": words(zeros.T), "scales": scales.T}
    return parts | {"g_idx": groups.int()}, (codes - zeros[:, groups]) * scales.float()[:, groups]


FLOAT_GROUPS = {"group_0": {"weights": {"type": "float", "num_bits": 8, "strategy": "channel"}}}
SCHEMES = [
    ({"quant_method": "fp8", "activation_scheme": "static"}, fp8("weight_scale", 999, 999)),
    ({"quant_method": "fp8", "weight_block_size": [16, 32]}, fp8("weight_scale_inv", 16, 32)),
    (
        {"quant_method": "compressed-tensors", "format": "float-quantized"}
        | {"config_groups": FLOAT_GROUPS},
        fp8("weight_scale", 1, 999),
    ),
    ({"quant_method": "gptq", "bits": 4, "checkpoint_format": "gptq_v2"}, gptq_act_order),
]


@pytest.mark.parametrize(("config", "pack"), SCHEMES)
def test_a_checkpoint_gives_transformers_logits_for_its_widened_weights(tmp_path, config, pack):
    wide = save_tiny("llama", tmp_path / "wide", torch.float32, intermediate_size=80)
    packed = shutil.copytree(wide, tmp_path / "packed")
    edit_json(packed / "config.json", quantization_config=config)
    for path in checkpoint.weight_files(wide):
        plain, stored = load_file(path), load_file(path)
        for name in (name for name in plain if name.endswith("_proj.weight")):
            parts, plain[name] = pack(stored.pop(name))
            stored |= {name.replace("weight", part): own for part, own in parts.items()}
        for tensors, folder in ((plain, wide), (stored, packed)):
            save_file({n: t.contiguous().clone() for n, t in tensors.items()}, folder / path.name)
    tokens = list(range(40))
    ours = logprobs_with(ReferenceKernels(), packed, tokens)
    assert (ours - reference_logprobs(wide, tokens)).abs().max() < 1e-3
    with pytest.raises(StartupError, match="already quantized"):
        load_model(WorkerConfig(str(packed), quantization="int8"))
    with pytest.raises(StartupError, match="dummy cannot make"):
        load_model(WorkerConfig(str(packed), load_format="dummy"))


@pytest.mark.parametrize(
    "setting",
    [
        {"quant_method": "bitsandbytes"},
        {"quant_method": "awq", "version": "gemv"},
        {"quant_method": "gptq", "bits": 3},
        {"quant_method": "gptq", "bits": 4, "checkpoint_format": "marlin"},
        {"quant_method": "compressed-tensors", "format": "pack-quantized"},
        {"quant_method": "fp8", "weight_block_size": 128},
    ],
)
def test_other_formats_are_refused_by_name(setting):
    name, value = setting.copy().popitem()
    with pytest.raises(StartupError, match=f"{name}={value!r}"):
        read_quant_config(setting)


@pytest.mark.parametrize(("code", "bound"), [("int8", 0.007), ("fp8", 0.03), ("int4", 0.085)])
def test_quantizing_loses_no_more_than_its_bits_imply(code, bound):
    weight = random(70, 200) * torch.logspace(-4, 3, 70)[:, None]
    weight[3] = 0
    widened = quantize(weight, code).widened()
    errors = (widened - weight).norm(dim=1) / weight.norm(dim=1).clamp(min=1e-20)
    assert errors.mean() < bound
    assert not widened[3].any()
