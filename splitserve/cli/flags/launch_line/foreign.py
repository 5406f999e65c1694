"""What becomes of vLLM's and SGLang's flags. docs/migrating.md lists the same tables."""

from typing import Literal, TypeAlias

# How many values a flag takes: none, one, or all up to the next flag.
Arity: TypeAlias = Literal[0, 1, "*"]

# Each stands for one of our flags. A name with a dot sets one key of a flag's JSON object.
RENAMED = {
    "--max-model-len": "--context-length",
    "--gpu-memory-utilization": "--mem-fraction-static",
    "--max-num-seqs": "--max-running-requests",
    "--max-num-batched-tokens": "--chunked-prefill-size",
    "--block-size": "--page-size",
    "--enforce-eager": "--disable-cuda-graph",
    "--enable-prefix-caching": "--enable-radix-cache",
    "--no-enable-prefix-caching": "--disable-radix-cache",
    "--no-enable-radix-cache": "--disable-radix-cache",
    "--enable-hicache": "--enable-hierarchical-cache",
    "--max-loras": "--max-loras-per-batch",
    "--max-device-loras": "--max-loras-per-batch",
    "--max-cpu-loras": "--max-loaded-loras",
    "--max-host-loras": "--max-loaded-loras",
    "--guided-decoding-backend": "--grammar-backend",
    "--nccl-init-addr": "--dist-init-addr",
    "--language-model-only": "--language-only",
    "--enable-ep-moe": "--enable-expert-parallel",
    "--rope-scaling": "--hf-overrides.rope_scaling",
    "--rope-theta": "--hf-overrides.rope_theta",
    "--speculative-model": "--speculative-config.model",
    "--num-speculative-tokens": "--speculative-config.num_speculative_tokens",
    "-tp": "--tp-size",
    "-pp": "--pp-size",
    "-dp": "--dp-size",
    "-q": "--quantization",
    # SGLang takes any abbreviation. These are the ones that launch lines commonly have.
    "--context-len": "--context-length",
    "--mem-fraction": "--mem-fraction-static",
    "--mem-frac": "--mem-fraction-static",
    "--disable-radix": "--disable-radix-cache",
    "--speculative-algo": "--speculative-algorithm",
    "--tensor-parallel": "--tp-size",
}

_OTHER_KERNELS = "auto", "fa3", "fa4", "flash_attn", "flashmla", "trtllm_mha", "trtllm_mla"
_OTHER_CPU_KERNELS = "torch_native", "torch_sdpa", "intel_amx"

# For some of our flags, the values that others spell differently, in lower case. None leaves the
# flag at its default.
RENAMED_VALUES: dict[str, dict[str, str | None]] = {
    "--context-length": {"-1": None, "auto": None},
    "--dtype": {"float": "float32"},
    "--load-format": dict.fromkeys(["safetensors", "fastsafetensors", "hf", "mistral"]),
    "--quantization": {
        "awq_marlin": "awq",
        "gptq_marlin": "gptq",
        "modelopt_fp4": "modelopt",
        "modelopt_fp8": "modelopt",
        "moe_wna16": None,
    },
    "--attention-backend": {
        "flashinfer": "flashinfer",
        "triton_attn": "triton",
        **dict.fromkeys([*_OTHER_KERNELS, *_OTHER_CPU_KERNELS]),
    },
    "--grammar-backend": {"guidance": "llguidance"},
    "--speculative-eagle-topk": dict.fromkeys(map(str, range(2, 17))),  # A draft is no tree here.
    "--hicache-size": {"0": None},
    "--log-level": {"warn": "warning", "critical": "error"},
}

# These switches ask for what a server does anyway.
ALWAYS_ON = (
    "--enable-metrics",
    "--enable-priority-scheduling",
    "--enable-auto-tool-choice",
    "--enable-reasoning",
    "--enable-chunked-prefill",
    "--enable-mixed-chunk",
    "--enable-cache-report",
    "--enable-prompt-tokens-details",
    "--enable-request-id-headers",
)

_IGNORED_SWITCHES = (
    # Code from the model's repository is never run.
    "--trust-remote-code",
    "--trust-remote",
    # Logs.
    "--disable-log-requests",
    "--disable-log-stats",
    "--disable-uvicorn-access-log",
    "--enable-log-requests",
    "--log-requests",
    "--show-time-cost",
    # Compilers, kernels and schedulers that we do not have.
    "-O0",
    "-O1",
    "-O2",
    "-O3",
    "--async-scheduling",
    "--disable-cascade-attn",
    "--disable-chunked-prefix-cache",
    "--disable-cuda-graph-padding",
    "--disable-custom-all-reduce",
    "--disable-frontend-multiprocessing",
    "--disable-hybrid-kv-cache-manager",
    "--disable-overlap-schedule",
    "--disable-shared-experts-fusion",
    "--enable-flashinfer-allreduce-fusion",
    "--enable-p2p-check",
    "--enable-symm-mem",
    "--enable-torch-compile",
    "--fully-sharded-loras",
    "--skip-server-warmup",
    "--sleep-on-idle",
    # Images.
    "--disable-mm-preprocessor-cache",
    "--enable-multimodal",
    "--skip-mm-profiling",
)
_IGNORED_WITH_A_VALUE = (
    "--code-revision",
    # A request with no seed of its own is random with or without these.
    "--seed",
    "--random-seed",
    # Logs.
    "--decode-log-interval",
    "--log-level-http",
    "--log-requests-level",
    "--max-log-len",
    "--uvicorn-log-level",
    # Compilers, kernels and schedulers that we do not have.
    "-O",
    "-cc",
    "--api-server-count",
    "--compilation-config",
    "--cuda-graph-max-bs",
    "--cuda-graph-max-bs-decode",
    "--decode-attention-backend",
    "--distributed-executor-backend",
    "--dist-timeout",
    "--hicache-io-backend",
    "--hicache-mem-layout",
    "--hicache-storage-prefetch-policy",
    "--hicache-write-policy",
    "--load-balance-method",
    "--lora-backend",
    "--mamba-full-memory-ratio",
    "--mamba-scheduler-strategy",
    "--max-cudagraph-capture-size",
    "--max-logprobs",
    "--max-mamba-cache-size",
    "--max-prefill-tokens",
    "--max-seq-len-to-capture",
    "--model-loader-extra-config",
    "--moe-runner-backend",
    "--ngram-prompt-lookup-max",
    "--num-continuous-decode-steps",
    "--num-scheduler-steps",
    "--prefill-attention-backend",
    "--sampling-backend",
    "--schedule-conservativeness",
    "--stream-interval",
    "--swap-space",
    "--tokenizer-worker-num",
    "--torch-compile-max-bs",
    # Images.
    "--allowed-local-media-path",
    "--media-io-kwargs",
    "--mm-attention-backend",
    "--mm-encoder-tp-mode",
    "--mm-processor-cache-gb",
    "--mm-processor-cache-type",
)
_IGNORED_WITH_VALUES = "--cuda-graph-bs", "--cudagraph-capture-sizes", "--lora-target-modules"

# These cannot change an answer. They are accepted, and the log says that they have no effect.
IGNORED: dict[str, Arity] = {
    **dict.fromkeys(_IGNORED_SWITCHES, 0),
    **dict.fromkeys(_IGNORED_WITH_A_VALUE, 1),
    **dict.fromkeys(_IGNORED_WITH_VALUES, "*"),
    "--is-embedding": 0,
}

_PER_REQUEST = "set the sampling options in each request, or in the model's generation_config.json"
_LESS_MEMORY = "to need less memory, give --quantization, --tp-size or --prefill 0"
_SPLIT = "a server is split by default. To run its roles apart, see `splitserve gateway --help`"
_NO_CODE = "a server runs no code but its own"
_PROXY = "put a reverse proxy in front of the gateway"
_MORE_MACHINES = "run `splitserve decode` on each machine, and list them in `splitserve gateway`"
_KIND_OF_MODEL = "a server only generates, embeds and reranks, as each request asks"
_HF_FILES = "a model is read from its files in Hugging Face's format"
_EXACT_DRAFTS = "a drafted token is kept only if the model would have chosen it, so leave it out"

# These are refused, each with what to do instead.
REFUSED = {
    "--generation-config": _PER_REQUEST,
    "--override-generation-config": _PER_REQUEST,
    "--preferred-sampling-params": _PER_REQUEST,
    "--sampling-defaults": _PER_REQUEST,
    "--default-chat-template-kwargs": "send chat_template_kwargs in each request, or give"
    " --chat-template",
    "--chat-template-content-format": "the template gets each message's content as text",
    "--allow-auto-truncate": "send truncate_prompt_tokens in each request",
    "--enable-force-include-usage": "send stream_options.include_usage in each request",
    "--logprobs-mode": "logprobs are the model's own, before any sampling option",
    "--skip-tokenizer-init": "leave it out, since a prompt may be token ids anyway",
    "--tokenizer-revision": "give --revision, or a folder in --tokenizer",
    "--tokenizer-mode": _HF_FILES,
    "--config-format": _HF_FILES,
    "--hf-config-path": "change the model's config with --hf-overrides",
    "--disable-sliding-window": "change the model's config with --hf-overrides",
    "--hf-token": "set the variable HF_TOKEN",
    "--task": _KIND_OF_MODEL,
    "--runner": _KIND_OF_MODEL,
    "--convert": _KIND_OF_MODEL,
    "--pooler-config": "pooling is what the checkpoint declares",
    "--override-pooler-config": "pooling is what the checkpoint declares",
    "--model-impl": "run `splitserve inspect MODEL` to see whether the model can be served",
    "--mamba-ssm-cache-dtype": "recurrent state is always float32",
    "--mamba-ssm-dtype": "recurrent state is always float32",
    "--calculate-kv-scales": "--kv-cache-dtype fp8 uses the checkpoint's scales",
    "--torchao-config": "give --quantization int8, int4 or fp8",
    "--cpu-offload-gb": _LESS_MEMORY,
    "--kv-cache-memory-bytes": "give the pool's size in tokens, with --max-total-tokens",
    "--num-gpu-blocks-override": "give the pool's size in tokens, with --max-total-tokens",
    "--speculative-accept-threshold-single": _EXACT_DRAFTS,
    "--speculative-accept-threshold-acc": _EXACT_DRAFTS,
    "--disaggregation-mode": _SPLIT,
    "--kv-transfer-config": _SPLIT,
    "--enable-lmcache": "give --enable-hierarchical-cache",
    "--hicache-storage-backend": "give a folder or a redis:// URL in --hicache-storage",
    "--enable-dp-attention": "with latent attention, each tensor-parallel rank holds the whole KV"
    " cache. --pp-size divides it, and so do more workers",
    "--data-parallel-address": _MORE_MACHINES,
    "--data-parallel-size-local": _MORE_MACHINES,
    "--headless": _MORE_MACHINES,
    "--master-addr": "give --dist-init-addr HOST:PORT",
    "--enable-sleep-mode": "stop the server to free its memory",
    "--enable-memory-saver": "stop the server to free its memory",
    "--enable-custom-logit-processor": _NO_CODE,
    "--logits-processors": _NO_CODE,
    "--middleware": _NO_CODE,
    "--reasoning-parser-plugin": f"{_NO_CODE}: see --reasoning-parser",
    "--tool-parser-plugin": f"{_NO_CODE}: see --tool-call-parser",
    "--tool-server": "the client runs the tools",
    "--allow-credentials": "give --allowed-origins alone",
    "--allowed-headers": "give --allowed-origins alone",
    "--allowed-methods": "give --allowed-origins alone",
    "--root-path": _PROXY,
    "--ssl-ca-certs": _PROXY,
    "--ssl-cert-reqs": _PROXY,
    "--uds": _PROXY,
}

# With these values, a flag in `REFUSED` asks for nothing that we lack, and is ignored.
HARMLESS_VALUES = {
    "--generation-config": ("auto",),
    "--sampling-defaults": ("model",),
    "--chat-template-content-format": ("auto", "string"),
    "--logprobs-mode": ("raw_logprobs",),
    "--tokenizer-mode": ("auto", "hf", "slow", "mistral"),
    "--config-format": ("auto", "hf", "mistral"),
    "--task": ("auto", "generate", "embed", "embedding", "score"),
    "--runner": ("auto", "generate", "pooling"),
    "--convert": ("auto", "none", "embed"),
    "--model-impl": ("auto", "vllm", "sglang"),
    "--mamba-ssm-cache-dtype": ("auto", "float32"),
    "--mamba-ssm-dtype": ("float32",),
    "--cpu-offload-gb": ("0",),
    "--speculative-accept-threshold-single": ("1", "1.0"),
    "--speculative-accept-threshold-acc": ("1", "1.0"),
    "--disaggregation-mode": ("null",),
    "--hicache-storage-backend": ("file",),
    "--allowed-headers": ('["*"]',),
    "--allowed-methods": ('["*"]',),
}
