"""Loading, capture, prompts, decode, drafts, adapters, tiers and ranks, with `--device cuda`.

A new model family is run here by being in `FAMILIES`. A new kernel must be launched by a scenario.
"""

import pytest

from splitserve.rpc import network
from tests.kernels.gpu.meta.client import all_kernels, run_scenarios
from tests.support import packing
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_tiny
from tests.support.servers import at_once
from tests.support.tiny_configs import FAMILIES, LATENT
from tests.support.vision import save_seeing

SIZES = {"max_running_requests": 20, "chunked_prefill_size": 272, "max_total_tokens": 2048}
# Wide enough to be quantized, split among ranks, and split along the depth.
WIDE = {"hidden_size": 96, "intermediate_size": 1024, "head_dim": 64, "num_hidden_layers": 2}
QUICK_FAMILIES = "qwen2", "mixtral", "gemma4", "gpt_oss", "minimax_m2"
QUICK_FAMILIES += "nemotron_3", "deepseek_v3", "deepseek_v32"
SPARSE = "deepseek_v32", "glm_moe_dsa"  # Only Triton serves these.
HEADS_FOR_FLASHINFER = {
    "gemma4": {"global_head_dim": 512},
    "gemma4_text": {"global_head_dim": 128},
    "gemma4_unified": {"global_head_dim": 512},
    "phi3": {"hidden_size": 384, "rope_parameters": None},
    **{family: {"kv_lora_rank": 512, "qk_rope_head_dim": 64} for family in LATENT},
    **{family: {"qk_rope_head_dim": 64, "index_head_dim": 64} for family in SPARSE},
}
FLASHINFER = {
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8 activations": {"quantization": "fp8", "activation_dtype": "fp8"},
    "8-bit KV": {"kv_cache_dtype": "fp8_e4m3", "dtype": "float16"},
    "no graphs": {"disable_cuda_graph": True},
    "random weights": {"load_format": "dummy"},
}
TRITON = {
    "triton": {"attention_backend": "triton"},
    "deterministic": {"deterministic": True},
    "deterministic int4": {"deterministic": True, "quantization": "int4"},
}
DRAFTERS = "NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "MEDUSA", "NEXTN"
SEEING = {
    f"{family} with images": family for family in ("qwen3_vl", "gemma3", "gemma4", "idefics3")
}
OTHERS = "adapter", "quantized experts", "nvfp4", *SEEING
FAULTS = (
    "mixed devices",
    "copy within a capture",
    "blocking copy in a step",
    "wrong GPU",
    "late compile",
)


pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    return {"model": save_tiny("llama", tmp_path_factory.mktemp("wide"), **WIDE), **SIZES}


def family_scenarios(families, tmp_path_factory):
    def tiny(family):
        heads = {"head_dim": 64, **HEADS_FOR_FLASHINFER.get(FAMILIES[family][0], {})}
        return {"model": save_tiny(family, tmp_path_factory.mktemp(family), **heads), **SIZES}

    return {family: tiny(family) for family in families}


@pytest.fixture(scope="module")
def result(wide, deep, heads, tmp_path_factory):
    scenarios = family_scenarios(QUICK_FAMILIES, tmp_path_factory)
    scenarios |= {name: wide | settings for name, settings in (FLASHINFER | TRITON).items()}
    adapter = tmp_path_factory.mktemp("adapter")
    save_adapter(wide["model"], adapter, seed=0, r=8, target_modules="all-linear")
    scenarios["adapter"] = wide | {"enable_lora": True, "adapter": adapter}
    scenarios["quantized experts"] = scenarios["mixtral"] | {"quantization": "fp8"}
    packers = {r"_proj\.weight": packing.modelopt_nvfp4}
    nvfp4 = packing.save_packed(
        save_tiny("llama", tmp_path_factory.mktemp("floats"), **WIDE),
        tmp_path_factory.mktemp("nvfp4") / "model",
        packers,
        modelopt={"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8"},
    )
    scenarios["nvfp4"] = wide | {"model": nvfp4, "kv_cache_dtype": "fp8_e4m3"}
    for name, family in SEEING.items():
        sizes = {"head_dim": 64} | HEADS_FOR_FLASHINFER.get(family, {})
        folder = save_seeing(family, tmp_path_factory.mktemp(family), **sizes)
        scenarios[name] = {"model": folder, **SIZES}
    for algorithm in DRAFTERS:
        paths = {"NGRAM": None, "STANDALONE": wide["model"]}
        scenarios[algorithm] = SIZES | {
            "model": wide["model"] if algorithm in paths else deep,
            "speculative_algorithm": algorithm,
            "speculative_draft_model_path": paths.get(algorithm, heads.folder / algorithm),
            "speculative_num_steps": 2,
            "disable_adaptive_speculation": True,
        }
    scenarios["NEXTN"] |= {
        "model": save_tiny("qwen3_next", tmp_path_factory.mktemp("mtp"), head_dim=64),
        "load_format": "dummy",
        "speculative_draft_model_path": None,
    }
    scenarios |= {fault: wide | {"plant": fault} for fault in FAULTS}
    scenarios["fallback"] = wide | {"plant": "linker error"}
    scenarios["no fallback"] = scenarios["fallback"] | {"attention_backend": "flashinfer"}
    scenarios["16-bit weights"] = wide | {"activation_dtype": "fp8"}
    return run_scenarios(scenarios)


@pytest.mark.parametrize("name", [*QUICK_FAMILIES, *FLASHINFER, *TRITON, *DRAFTERS, *OTHERS])
def test_a_worker_uses_the_gpu_without_a_fault(result, name):
    report = result["reports"][name]
    assert not report["faults"], "\n".join(report["faults"])
    assert report["encoded"] or name not in SEEING
    assert bool(report["replays"]) == (name != "no graphs")
    assert bool(report["drafted"]) == (name in DRAFTERS)
    if name not in DRAFTERS:
        assert report["attention"] == ("triton" if name in (*TRITON, *SPARSE) else "flashinfer")


def test_every_other_family_uses_the_gpu_without_a_fault(tmp_path_factory):
    others = [family for family in FAMILIES if family not in QUICK_FAMILIES]
    result = run_scenarios(family_scenarios(others, tmp_path_factory))
    for family, report in result["reports"].items():
        assert not report["faults"], "\n".join([family, *report["faults"]])
        assert report["attention"] == ("triton" if family in SPARSE else "flashinfer"), family
        assert report["replays"]
    assert result["modules_not_prebuilt"] == []


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_found(result, fault):
    faults = result["reports"][fault]["faults"]
    assert faults
    assert all(found.startswith(fault) for found in faults)


def test_triton_serves_if_flashinfer_cannot_be_built_unless_flashinfer_is_asked_for(result):
    fallback = result["reports"]["fallback"]
    assert (fallback["faults"], fallback["attention"]) == ([], "triton")
    (error,) = result["reports"]["no fallback"]["faults"]
    assert "does not work with this machine: ninja failed: /usr/bin/ld: cannot find -lcuda" in error


def test_8_bit_activations_need_8_bit_weights(result):
    (error,) = result["reports"]["16-bit weights"]["faults"]
    assert "StartupError: --activation-dtype fp8 needs an FP8 checkpoint" in error


def test_every_kernel_is_launched(result):
    assert result["kernels"] == all_kernels()


def test_an_image_builds_every_flashinfer_module_that_a_worker_loads(result):
    assert any(name.endswith("_sm90") for name in result["modules"])
    assert any("e4m3" in name for name in result["modules"])
    assert result["modules_not_prebuilt"] == []


def run_ranks(wide, **settings):
    """Return the report of each of two ranks."""
    with network.bind("127.0.0.1", 0, "") as reservation:
        address = network.address("127.0.0.1", reservation.getsockname()[1])

        def run_rank(rank):
            scenario = wide | settings | {"rank": rank, "dist_init_addr": address}
            return run_scenarios({"rank": scenario})["reports"]["rank"]

        reports = at_once(run_rank, [0, 1])
    for report in reports:
        assert not report["faults"], "\n".join(report["faults"])
        assert report["replays"]
    return reports


@pytest.mark.parametrize("deterministic", [False, True])
def test_tensor_parallel_ranks_make_the_same_calls_and_carry_tokens(wide, deterministic):
    first, second = run_ranks(wide, tp_size=2, deterministic=deterministic)
    assert first["collectives"] == second["collectives"]
    assert any(name == "broadcast" for name, _, _ in first["collectives"])


def test_a_pipeline_has_graphs_and_receives_what_is_sent(wide):
    last_stage, first_stage = run_ranks(wide, pp_size=2)
    assert first_stage["collectives"]
    assert first_stage["collectives"] == [["send", *call[1:]] for call in last_stage["collectives"]]
