"""Each role's settings. A field is the command-line flag of the same name."""

from dataclasses import dataclass, field
from typing import Any

from splitserve.request import GrammarBackend


@dataclass(frozen=True)
class RoleConfig:
    model: str
    host: str = "127.0.0.1"
    port: int = 0
    load_format: str = "auto"
    probe_port: int | None = None
    drain_timeout: float = 30.0
    cluster_token: str | None = field(default=None, repr=False)
    cluster_tls: str | None = None
    log_format: str = "text"
    log_level: str = "info"
    otlp_traces_endpoint: str | None = None


@dataclass(frozen=True)
class WorkerConfig(RoleConfig):
    device: str = "cpu"
    base_gpu_id: int = 0
    attention_backend: str | None = None
    deterministic: bool = False
    disable_cuda_graph: bool = False
    threads: int | None = None
    shared_cores: str | None = None  # from `serve`: the first core that it owns, and the table
    memory_share: float = 1.0
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    context_length: int | None = None
    max_running_requests: int = 64
    chunked_prefill_size: int = 256
    page_size: int = 16
    schedule_policy: str | None = None
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_num_steps: int | None = None
    disable_adaptive_speculation: bool = False
    disable_jump_forward: bool = False
    radix_cache: bool = True
    transfer_timeout: float = 10.0
    transfer_interface: str | None = None
    watchdog_timeout: float = 60.0
    allow_unauthenticated: bool = False
    poison_freed_pages: bool = False
    tp_size: int = 1
    pp_size: int = 1
    ep_size: int = 1
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    rank: int = 0  # from the machine's first rank, which starts the others
    enable_lora: bool = False
    lora_paths: tuple[str, ...] = ()  # each as NAME=PATH
    max_lora_rank: int = 64
    max_loras_per_batch: int = 4
    max_loaded_loras: int = 64
    enable_hierarchical_cache: bool = False
    hicache_ratio: float = 2.0
    hicache_size: float | None = None
    hicache_storage: str | None = field(default=None, repr=False)
    hicache_storage_size: float = 10.0

    @property
    def ranks(self) -> int:
        return self.tp_size * self.pp_size

    @property
    def serves_adapters(self) -> bool:
        return self.enable_lora or bool(self.lora_paths)

    @property
    def score_budget(self) -> int:
        """Tokens scored or drafted in one step. Each takes a row of logits, which are large."""
        return min(512, max(1, self.chunked_prefill_size // 4))


GPU_DEFAULTS: dict[str, Any] = {"max_running_requests": 256, "chunked_prefill_size": 4096}


@dataclass(frozen=True)
class GatewayConfig(RoleConfig):
    grpc_port: int = 0
    decode_workers: tuple[str, ...] = ()
    prefill_workers: tuple[str, ...] = ()
    served_model_name: str | None = None
    chat_template: str | None = None
    grammar_backend: GrammarBackend = "auto"
    wait_for_workers: bool = False
    worker_timeout: float = 5.0
    request_timeout: float | None = None
    max_queued_requests: int | None = None
    max_queued_tokens: int | None = None
    api_key: str | None = field(default=None, repr=False)
    admin_api_key: str | None = field(default=None, repr=False)
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
