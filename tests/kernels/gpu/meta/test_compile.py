"""Every kernel that real models launch, compiled for real GPUs, which needs none."""

import pytest
import transformers

from benchmarks.shapes import LLAMA_3_8B, QWEN3_30B_A3B
from tests.kernels.gpu.meta.client import all_kernels, run_scenarios
from tests.support import packing
from tests.support.checkpoints import save_tiny
from tests.support.speeds import by_speed

MAX_SHARED_BYTES = {80: 163 << 10, 90: 227 << 10}  # by compute capability
SIZES = {"max_running_requests": 64, "chunked_prefill_size": 4096, "max_total_tokens": 16384}
GEMMA_4_26B = {
    "model_type": "gemma4_text",
    "hidden_size": 2816,
    "intermediate_size": 2112,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "num_global_key_value_heads": 2,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 30.0,
    "enable_moe_block": True,
    "num_experts": 128,
    "top_k_experts": 8,
    "moe_intermediate_size": 704,
}
# transformers' defaults for these are the published shapes.
GPT_OSS = {"model_type": "gpt_oss"}
MINIMAX_M2 = {"model_type": "minimax_m2"}
GLM_4 = {"model_type": "glm4_moe", "head_dim": 128, "first_k_dense_replace": 0, "use_qk_norm": True}
DEEPSEEK_V32 = {"model_type": "deepseek_v32", "hidden_size": 2048}
QWEN3_5 = {
    "model_type": "qwen3_5_text",
    "linear_num_value_heads": 48,
    "layer_types": ["linear_attention", "full_attention"],
}
NEMOTRON_H = {
    "model_type": "nemotron_h",
    "layers_block_type": ["linear_attention", "full_attention"],
}
TWO_LAYERS = {"num_hidden_layers": 2}


def scenario(folder, shape, changes=None, **settings):
    """Return a worker with one layer of a published shape, in bfloat16."""
    folder /= str(len(list(folder.iterdir())))
    layers = {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    transformers.AutoConfig.for_model(**shape | layers | (changes or {})).save_pretrained(folder)
    return {"model": folder, "load_format": "dummy", **SIZES, **settings}


def tower_scenarios(folder):
    """Return workers with one layer of each published vision tower, beside a published decoder."""
    layers = {"num_hidden_layers": 1, "max_position_embeddings": 8192}
    siglip = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    gemma4 = {key: value for key, value in GEMMA_4_26B.items() if key != "model_type"}
    shapes = {
        "qwen3_vl": ({}, {"depth": 1, "deepstack_visual_indexes": [0], "out_hidden_size": 4096}),
        "gemma3": ({}, siglip | {"num_hidden_layers": 1, "image_size": 896, "patch_size": 14}),
        "gemma4": (gemma4, {"num_hidden_layers": 1}),
    }
    scenarios = {}
    for model_type, (text, tower) in shapes.items():
        config = transformers.AutoConfig.for_model(
            model_type, text_config=text | layers, vision_config=tower
        )
        config.save_pretrained(folder / f"{model_type} tower")
        scenarios[f"{model_type} tower"] = SIZES | {
            "model": folder / f"{model_type} tower",
            "load_format": "dummy",
            "attention_backend": "triton",
        }
    return scenarios


def fp4_scenarios(folder):
    """Return workers with FP4 weights, which must be read from a file, and so are small."""
    sizes = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 1, "head_dim": 64}
    sizes |= {"num_attention_heads": 16, "max_position_embeddings": 8192}
    nvfp4 = packing.save_packed(
        save_tiny("mixtral", folder / "mixtral", **sizes),
        folder / "nvfp4",
        {r"(_proj|w\d)\.weight": packing.modelopt_nvfp4},
        modelopt={"quant_algo": "NVFP4"},
    )
    mxfp4 = packing.save_packed(
        save_tiny("gpt_oss", folder / "gpt_oss", **sizes),
        folder / "mxfp4",
        {r"experts\.\w+_proj$": packing.gpt_oss_mxfp4},
        config={"quant_method": "mxfp4"},
    )
    return {
        f"{model.name} {deterministic}": {"model": model, "deterministic": deterministic, **SIZES}
        for model in (nvfp4, mxfp4)
        for deterministic in (False, True)
    }


def real_scenarios(folder, has_fp8):
    triton = {"attention_backend": "triton"}
    few_experts = {"num_experts": 8}  # Quantizing each takes time, and changes no kernel.
    scenarios = {
        "plain": scenario(folder, LLAMA_3_8B, **triton, enable_lora=True),
        "deterministic": scenario(folder, LLAMA_3_8B, deterministic=True, enable_lora=True),
        "8-bit KV": scenario(folder, LLAMA_3_8B, **triton, kv_cache_dtype="fp8_e4m3"),
        "experts": scenario(folder, QWEN3_30B_A3B, **triton),
        "deterministic experts": scenario(folder, QWEN3_30B_A3B, deterministic=True),
    }
    scenarios |= {
        "gemma 4": scenario(folder, GEMMA_4_26B, **triton),
        "gemma 4, 8-bit KV": scenario(folder, GEMMA_4_26B, **triton, kv_cache_dtype="fp8_e4m3"),
        "gpt-oss": scenario(folder, GPT_OSS, **triton),
        "minimax": scenario(folder, MINIMAX_M2, deterministic=True),
        "glm": scenario(folder, GLM_4, {"n_group": 8, "topk_group": 4}, **triton),
    }
    scenarios |= {
        "sparse": scenario(folder, DEEPSEEK_V32),
        "sparse, 8-bit KV": scenario(folder, DEEPSEEK_V32, kv_cache_dtype="fp8_e4m3"),
        "latent": scenario(folder, DEEPSEEK_V32, {"model_type": "deepseek_v3"}, **triton),
        "delta net": scenario(folder, QWEN3_5, TWO_LAYERS, **triton),
        "mamba": scenario(folder, NEMOTRON_H, TWO_LAYERS, **triton),
    }
    scenarios |= fp4_scenarios(folder) | tower_scenarios(folder)
    for head_dim in (64, 256):
        scenarios[f"head {head_dim}"] = scenario(
            folder, LLAMA_3_8B, {"head_dim": head_dim}, **triton
        )
    for name in ("int8", "int4", "fp8"):
        for deterministic in (False, True):
            scenarios[f"{name} {deterministic}"] = scenario(
                folder, QWEN3_30B_A3B, few_experts, quantization=name, deterministic=deterministic
            )
    if has_fp8:
        scenarios["fp8 activations"] = scenario(
            folder, QWEN3_30B_A3B, few_experts, quantization="fp8", activation_dtype="fp8"
        )
    return scenarios


def allowed_spill(kernel, capability):
    """Return the bytes that a kernel may spill. The deterministic tile cannot be made smaller."""
    is_deterministic_tile = "128, 'TILE_QUERIES': 128, 'BLOCK_KEYS': 64" in kernel["launch"]
    return 24 if capability == 80 and is_deterministic_tile else 0


def assert_fits_without_spills(result, capability):
    assert {
        name: report["faults"] for name, report in result["reports"].items() if report["faults"]
    } == {}
    assert len(result["compiled"]) >= len(result["kernels"]) > 5
    too_large = [
        kernel
        for kernel in result["compiled"]
        if kernel["spilled_bytes"] > allowed_spill(kernel, capability)
        or kernel["shared_bytes"] > MAX_SHARED_BYTES[capability]
    ]
    assert not too_large, "\n".join(map(str, too_large))


@pytest.mark.timeout(1500)
@pytest.mark.parametrize("capability", by_speed([80, 90], thorough=[90]))
def test_no_kernel_spills_or_overflows_shared_memory(capability, deep, heads, tmp_path):
    scenarios = real_scenarios(tmp_path, has_fp8=capability >= 89)
    scenarios["draft head"] = {  # Its own kernel only copies, so a tiny model will do.
        "model": deep,
        "dtype": "bfloat16",
        "max_running_requests": 4,
        "max_total_tokens": 8192,
        "chunked_prefill_size": 64,
        "speculative_algorithm": "EAGLE",
        "speculative_draft_model_path": heads.folder / "EAGLE",
        "disable_adaptive_speculation": True,
    }
    result = run_scenarios(scenarios, capability)
    assert_fits_without_spills(result, capability)
    if capability >= 89:
        assert result["kernels"] == all_kernels()


@pytest.mark.thorough
def test_float32_attention_does_not_spill(tmp_path):
    scenarios = {"float32": scenario(tmp_path, LLAMA_3_8B, dtype="float32")}
    assert_fits_without_spills(run_scenarios(scenarios, 90), 90)
