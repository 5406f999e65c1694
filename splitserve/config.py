"""Each role's settings, and their defaults.

A field is the command-line flag of the same name, and `splitserve serve --help` explains each.
None means that the role works the value out, or that the feature is off.
"""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from splitserve.request import GrammarBackend

# These replace the defaults of `WorkerConfig` on a GPU.
GPU_DEFAULTS: dict[str, Any] = {"max_running_requests": 256, "chunked_prefill_size": 4096}

ROLES = ("prefill", "decode")

# The values that a role starts from where a field is None.
DEFAULT_SCHEDULE_POLICIES = {"prefill": "lpm", "decode": "fcfs"}
DEFAULT_CPU_POOL_TOKENS = 65536  # max_total_tokens; bounded, since host memory is not ours alone
DEFAULT_CPU_MEMORY_FRACTION = 0.85  # mem_fraction_static
DEFAULT_GPU_MEMORY_FRACTION = 0.92
DEFAULT_NGRAM_DRAFT_TOKENS = 15  # speculative_num_steps
DEFAULT_MODEL_DRAFT_TOKENS = 5
# The max_queued_* limits default to this multiple of what the decode workers can run or hold.
DEFAULT_QUEUE_FACTOR = 4

# While any sequence is decoding, a step's prompts get at most a quarter of chunked_prefill_size.
STREAMING_CHUNK_DIVISOR = 4
_MAX_SCORED_TOKENS = 512


def cache_folder() -> Path:
    """Return the folder for all that splitserve keeps from one start to the next."""
    cache_home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(cache_home, "splitserve").expanduser()


def default_storage_folder() -> Path:
    """Return where the tiered cache stores pages if `hicache_storage` is None."""
    return cache_folder() / "pages"


@dataclass(frozen=True)
class RoleConfig:
    """The settings that a gateway and a worker both have. Secrets are left out of the repr."""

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
    revision: str | None = None
    tokenizer: str | None = None
    hf_overrides: str | None = None  # a JSON object
    language_only: bool = False

    def overrides(self, *field_names: str) -> bool:
        """Return whether any of these fields differs from its default."""
        return any(getattr(self, name) != getattr(type(self), name) for name in field_names)


@dataclass(frozen=True)
class WorkerConfig(RoleConfig):
    """The settings of a prefill or decode worker, or of one of its ranks."""

    # The device.
    device: str = "cpu"
    base_gpu_id: int = 0
    attention_backend: str | None = None
    deterministic: bool = False
    disable_cuda_graph: bool = False
    threads: int | None = None
    # FIRST_CORE:PATH, which `serve` sets. The worker owns `threads` cores from FIRST_CORE on, and
    # the file at PATH is the table of who is using each core (see `splitserve.system.cores`).
    shared_cores: str | None = None
    numa_nodes: str | None = None  # such as "0,1", which `serve` and a worker's first rank set

    # Memory and scheduling.
    memory_share: float = 1.0
    shared_weights: str | None = None
    workers_sharing_weights: int = 1  # `serve` sets this, so that the weights are counted once.
    mem_fraction_static: float | None = None
    max_total_tokens: int | None = None
    context_length: int | None = None
    max_running_requests: int = 64
    chunked_prefill_size: int = 256
    page_size: int = 16
    schedule_policy: str | None = None
    target_itl_ms: float | None = None
    elastic: bool = False
    encoder_cache_size: float = 0.25  # in GB

    # Data types.
    dtype: str = "auto"
    kv_cache_dtype: str = "auto"
    quantization: str | None = None
    activation_dtype: str = "auto"

    # Speculative decoding.
    speculative_algorithm: str | None = None
    speculative_draft_model_path: str | None = None
    speculative_num_steps: int | None = None
    disable_adaptive_speculation: bool = False
    disable_jump_forward: bool = False

    # Prefix caching, transfers and faults.
    radix_cache: bool = True  # --enable-radix-cache and --disable-radix-cache
    transfer_timeout: float = 10.0
    transfer_interface: str | None = None
    watchdog_timeout: float = 60.0
    allow_unauthenticated: bool = False
    poison_freed_pages: bool = False

    # Parallelism.
    tp_size: int = 1
    pp_size: int = 1
    ep_size: int = 1
    nnodes: int = 1
    node_rank: int = 0
    dist_init_addr: str | None = None
    rank: int = 0  # Each machine's first rank sets this for itself and the ranks that it starts.

    # LoRA adapters.
    enable_lora: bool = False
    lora_paths: tuple[str, ...] = ()  # Each is NAME=PATH.
    max_lora_rank: int = 64
    max_loras_per_batch: int = 4
    max_loaded_loras: int = 64

    # The tiered cache. Sizes are in GB.
    enable_hierarchical_cache: bool = False
    hicache_ratio: float = 2.0
    hicache_size: float | None = None
    hicache_storage: str | None = field(default=None, repr=False)  # A URL may hold a password.
    hicache_storage_size: float = 10.0

    @property
    def num_ranks(self) -> int:
        """The number of processes that make up the worker, on all machines."""
        return self.tp_size * self.pp_size

    @property
    def num_local_ranks(self) -> int:
        """The number of the worker's ranks on each machine."""
        return self.num_ranks // self.nnodes

    @property
    def serves_adapters(self) -> bool:
        """True if the worker has slots for LoRA adapters."""
        return self.enable_lora or bool(self.lora_paths)

    @property
    def core_table(self) -> str:
        """What workers that borrow each other's cores have in common, or "" if it borrows none."""
        return "" if self.device == "cuda" else (self.shared_cores or "").partition(":")[2]

    @property
    def target_gap_seconds(self) -> float | None:
        """`target_itl_ms` in seconds."""
        return self.target_itl_ms and self.target_itl_ms / 1e3

    @property
    def score_budget(self) -> int:
        """The most tokens that one step may score or draft, since each needs a row of logits."""
        return min(_MAX_SCORED_TOKENS, max(1, self.chunked_prefill_size // 4))


@dataclass(frozen=True)
class GatewayConfig(RoleConfig):
    """The settings of a gateway."""

    grpc_port: int = 0
    decode_workers: tuple[str, ...] = ()
    prefill_workers: tuple[str, ...] = ()
    workers: tuple[str, ...] = ()  # of either role
    placement: str = "load"
    elastic: bool = False
    min_prefill_workers: int = 1
    min_decode_workers: int = 1
    schedule_low_priority_values_first: bool = False
    served_model_name: str | None = None
    model_aliases: tuple[str, ...] = ()  # the names after the first in --served-model-name
    chat_template: str | None = None
    grammar_backend: GrammarBackend = "auto"
    wait_for_workers: bool = False
    worker_timeout: float = 5.0
    request_timeout: float | None = None
    max_queued_requests: int | None = None
    max_queued_tokens: int | None = None
    request_memory: float = 0.75  # in GB
    api_key: str | None = field(default=None, repr=False)
    tenants: str | None = field(default=None, repr=False)  # NAME=KEY pairs, between spaces
    isolate_tenants: bool = False
    admin_api_key: str | None = field(default=None, repr=False)
    ssl_certfile: str | None = None
    ssl_keyfile: str | None = None
    # Each is "*", or an origin as a browser sends it: in lower case, with no path or default port.
    allowed_origins: tuple[str, ...] = ()
    escape_special_tokens: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    allowed_media_domains: tuple[str, ...] = ()  # Each is HOST or HOST:PORT, in lower case.
    max_images: int = 64
    max_image_pixels: int = 40_000_000
    mm_processor_kwargs: str | None = None  # a JSON object

    @property
    def tenant_keys(self) -> dict[str, str]:
        """Each tenant's API key by its name, with `api_key` first. A lone key's name is empty."""
        named = dict(pair.split("=", 1) for pair in (self.tenants or "").split())
        if not self.api_key:
            return named
        return {"default" if named else "": self.api_key, **named}
