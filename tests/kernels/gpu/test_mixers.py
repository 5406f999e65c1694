"""Recurrent layers and latent attention on the GPU kernels, in steps and with rejected drafts."""

import pytest
import torch

from splitserve.kernels.gpu import latent
from tests.support.checkpoints import reference_logprobs, reference_model, save_tiny
from tests.support.gpu import ON_GPU, gpu_kernels, needs_gpu
from tests.support.speeds import by_speed
from tests.support.stepping import Chunk, stepped_logprobs
from tests.support.tiny_configs import LATENT, RECURRENT

TOKENS = [7 * position % 301 for position in range(46)]
# A draft crosses the end of a page. The last chunks pass the indexer's top-k.
CHUNKS = [Chunk(14), Chunk(1, 1, 1), Chunk(1, 0, 1), Chunk(1), Chunk(27), Chunk(1)]
QUICK = "qwen3_next", "nemotron_h", "glm_moe_dsa"
only_emulated = pytest.mark.skipif(ON_GPU, reason="FlashInfer itself takes no heads this small")


def error(folder, logprobs):
    return (logprobs - reference_logprobs(folder, TOKENS)).abs().max()


@pytest.mark.parametrize(
    "family", by_speed(RECURRENT + LATENT, quick=QUICK, thorough=["nemotron_3", "deepseek_v3"])
)
def test_each_family_in_graphs(family, tmp_path):
    save_tiny(family, tmp_path, torch.float32)
    kernels = gpu_kernels("triton", torch.float32)
    assert error(tmp_path, stepped_logprobs(kernels, tmp_path, TOKENS, CHUNKS, graphs=True)) < 1e-3


@only_emulated
@pytest.mark.parametrize("family", ["deepseek_v3", "gemma3_text"])
def test_flashinfer_with_latents_and_with_windows_in_the_state_pool(family, tmp_path):
    save_tiny(family, tmp_path, torch.float32)
    kernels = gpu_kernels("flashinfer", torch.float32)
    assert error(tmp_path, stepped_logprobs(kernels, tmp_path, TOKENS, CHUNKS, graphs=True)) < 1e-3


@needs_gpu
@pytest.mark.parametrize("attention", ["triton", "flashinfer"])
@pytest.mark.parametrize(
    ("family", "sizes"),
    [
        *((family, {"head_dim": 128}) for family in ("llama", "gemma3_text", "gpt_oss")),
        *((family, {"head_dim": 128}) for family in ("qwen3_next", "nemotron_h")),
        ("deepseek_v3", {"kv_lora_rank": 512, "qk_rope_head_dim": 64}),
    ],
)
def test_bfloat16_is_as_accurate_as_in_transformers(family, sizes, attention, tmp_path):
    save_tiny(family, tmp_path, torch.bfloat16, **sizes)
    kernels = gpu_kernels(attention, torch.bfloat16)
    ours = stepped_logprobs(kernels, tmp_path, TOKENS, CHUNKS, graphs=True, kv_dtype=torch.bfloat16)
    with torch.no_grad():
        logits = reference_model(tmp_path, torch.bfloat16)(torch.tensor([TOKENS])).logits[0]
    theirs = logits.float().log_softmax(dim=-1)
    exact = reference_logprobs(tmp_path, TOKENS)
    # Rounding sometimes changes a row's experts, so the typical error is compared.
    assert (ours - exact).abs().median() < 1.5 * (theirs - exact).abs().median()


def test_a_long_chunk_takes_the_expanded_form(tmp_path, monkeypatch):
    save_tiny("deepseek_v3", tmp_path, torch.float32, num_hidden_layers=1, kv_lora_rank=64)
    lengths = []
    expand = latent._attend_expanded

    def counting(queries, *operands):
        lengths.append(len(queries))
        return expand(queries, *operands)

    monkeypatch.setattr(latent, "_attend_expanded", counting)
    logprobs = stepped_logprobs(gpu_kernels("triton", torch.float32), tmp_path, TOKENS, CHUNKS)
    assert error(tmp_path, logprobs) < 1e-3
    assert lengths == [27]


@pytest.mark.timeout(900)
@pytest.mark.usefixtures("ordered_products")
@pytest.mark.parametrize("family", by_speed(["qwen3_5", "deepseek_v32"], thorough=["qwen3_5"]))
def test_deterministic_steps_change_no_bit(family, tmp_path):
    save_tiny(family, tmp_path, torch.float32)
    kernels = gpu_kernels("triton", torch.float32, deterministic=True)
    whole = stepped_logprobs(kernels, tmp_path, TOKENS, [Chunk(len(TOKENS))])
    assert torch.equal(stepped_logprobs(kernels, tmp_path, TOKENS, CHUNKS), whole)
