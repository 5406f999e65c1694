"""The models and flags whose pages are pinned."""

from dataclasses import dataclass

from tests.release.pins.checkpoints import write_adapter, write_draft_head, write_model

PROMPT = [(11 * position + 5) % 64 for position in range(49)]  # It fills three pages.
ADAPTER_NAME = "tuned"

# Configs spell out all that matters, so that no default of transformers decides a pin.
_SHAPE = {
    "vocab_size": 64,
    "hidden_size": 192,
    "intermediate_size": 320,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "hidden_act": "silu",
    "max_position_embeddings": 128,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA = _SHAPE | {"model_type": "llama", "attention_bias": False, "mlp_bias": False}
_BIASED_AND_TIED = {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}
_MISTRAL = _SHAPE | {"model_type": "mistral", "sliding_window": None}
_MIXTRAL = _MISTRAL | {"model_type": "mixtral", "num_local_experts": 4, "num_experts_per_tok": 2}
_QWEN2 = _SHAPE | {"model_type": "qwen2", "use_sliding_window": False, "rope_theta": 1000000.0}
_LATER_LAYERS_SLIDE = {"use_sliding_window": True, "sliding_window": 19, "max_window_layers": 1}
_QWEN3 = _QWEN2 | {"model_type": "qwen3", "head_dim": 128, "attention_bias": False}
_QWEN3_MOE = _QWEN3 | {
    "model_type": "qwen3_moe",
    "num_experts": 5,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 96,
    "norm_topk_prob": False,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [1],
}
_LLAMA3_ROPE = {
    "rope_theta": 500000.0,
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 64,
    },
}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True}
_GPTQ_V2 = _GPTQ | {"bits": 8, "desc_act": False, "checkpoint_format": "gptq_v2"}
_FP8 = {"quant_method": "fp8", "weight_block_size": [128, 128]}


@dataclass(frozen=True)
class Case:
    config: dict
    flags: tuple = ()
    adapter: bool = False
    draft_head: str | None = None  # a value of --speculative-algorithm
    tp_size: int = 1

    def prepare(self, folder):
        """Write the case's files into `folder`, and return the model's path and the flags.

        With those flags a worker stores its pages in `folder / "pages"`.
        """
        write_model(folder / "model", self.config)
        flags = [*self.flags, "--max-total-tokens", 128, "--threads", 1]
        flags += ["--enable-hierarchical-cache", "--hicache-storage", folder / "pages"]
        flags += ["--tp-size", self.tp_size]
        if self.adapter:
            write_adapter(folder / "adapter", self.config)
            flags += ["--lora-paths", f"{ADAPTER_NAME}={folder / 'adapter'}"]
        if self.draft_head:
            write_draft_head(folder / "head", self.config, self.draft_head)
            flags += ["--speculative-algorithm", self.draft_head]
            flags += ["--speculative-draft-model-path", folder / "head"]
        return folder / "model", list(map(str, flags))


CASES = {
    "llama": Case(_LLAMA),
    "llama-biased-and-tied": Case(_LLAMA | _BIASED_AND_TIED),
    "mistral": Case(_MISTRAL),
    "mixtral": Case(_MIXTRAL),
    "qwen2": Case(_QWEN2),
    "qwen3": Case(_QWEN3),
    "qwen3-moe": Case(_QWEN3_MOE),
    # Keys in float32 show a change in the last bit of an angle.
    "llama3-rope": Case(_LLAMA | _LLAMA3_ROPE, ("--kv-cache-dtype", "float32")),
    "window": Case(_MISTRAL | {"sliding_window": 21}),
    "window-in-some-layers": Case(_QWEN2 | _LATER_LAYERS_SLIDE),
    "int8-at-load": Case(_LLAMA, ("--quantization", "int8")),
    "int4-at-load": Case(_LLAMA, ("--quantization", "int4")),
    "fp8-at-load": Case(_LLAMA, ("--quantization", "fp8")),
    "awq-checkpoint": Case(_LLAMA | {"quantization_config": _AWQ}),
    "gptq-checkpoint": Case(_LLAMA | {"quantization_config": _GPTQ}),
    "gptq-v2-checkpoint": Case(_LLAMA | {"quantization_config": _GPTQ_V2}),
    "fp8-checkpoint": Case(_LLAMA | {"quantization_config": _FP8}),
    "kv-float16": Case(_LLAMA, ("--kv-cache-dtype", "float16")),
    "kv-bfloat16": Case(_LLAMA, ("--kv-cache-dtype", "bfloat16")),
    "kv-float32": Case(_LLAMA, ("--kv-cache-dtype", "float32")),
    "kv-fp8": Case(_LLAMA, ("--kv-cache-dtype", "fp8_e4m3")),
    "adapter": Case(_LLAMA, adapter=True),
    "eagle": Case(_LLAMA, draft_head="EAGLE"),
    # By default EAGLE-3 reads three layers, which are distinct only in a model this deep.
    "eagle3": Case(_LLAMA | {"num_hidden_layers": 7}, draft_head="EAGLE3"),
    "medusa": Case(_LLAMA, draft_head="MEDUSA"),
    "tp2": Case(_LLAMA, tp_size=2),
}
