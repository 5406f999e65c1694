"""How many pages a worker's pool gets."""

import math
from dataclasses import dataclass, replace

import torch

from splitserve.config import WorkerConfig
from splitserve.errors import StartupError
from splitserve.models import draft_heads
from splitserve.models.decoder import pool_shape
from splitserve.models.lora.slots import adaptable
from splitserve.models.spec import ModelSpec, load_spec
from splitserve.pretrained import checkpoint
from splitserve.system.host import memory_bytes

_RUNTIME_BYTES = 1 << 30  # Python, libraries and activations
_GPU_RUNTIME_BYTES = 2 << 30  # the CUDA context, loaded kernels and graphs
_DEFAULT_FRACTION, _DEFAULT_GPU_FRACTION = 0.85, 0.92
# Host memory is not ours alone, so unless asked the pool does not take all that it could.
_DEFAULT_TOKENS = 65536


@dataclass(frozen=True)
class Budget:
    allowed: float
    used: int  # by the model
    default_tokens: int | None = None  # None takes all that is left


def weight_bytes(config: WorkerConfig, spec: ModelSpec, dtype: torch.dtype) -> int:
    """Before they are loaded, so with a bit for scales."""
    tables = spec.hidden * spec.vocabulary * (1 if spec.tied_embeddings else 2)
    bits = table_bits = 8 * dtype.itemsize
    if spec.packing:
        bits = spec.packing.bits + 1
    elif config.quantization:
        bits, table_bits = 5 if config.quantization == "int4" else 9, 9
    return ((spec.parameters - tables) * bits + tables * table_bits) // 8


def adapter_bytes(config: WorkerConfig, spec: ModelSpec, dtype: torch.dtype) -> int:
    """Of the slots. Three projections that are joined take three times the rank between them."""
    if not config.serves_adapters:
        return 0
    each = sum(part.depth + 3 * part.width for part in adaptable(spec)) * config.max_lora_rank
    return each * config.max_loras_per_batch * dtype.itemsize


def drafter_bytes(
    config: WorkerConfig, dtype: torch.dtype, kv_dtype: torch.dtype
) -> tuple[int, int]:
    """What a drafter will need when the pool is sized: for its weights, and beside each page."""
    path = config.speculative_draft_model_path or ""
    if config.speculative_algorithm in draft_heads.ALGORITHMS and config.device != "cuda":
        return checkpoint.fetch_head(path).stat().st_size, 0  # A GPU's is loaded by then.
    if config.speculative_algorithm != "STANDALONE":
        return 0, 0
    spec = load_spec(checkpoint.fetch(path, weights=False))
    page = math.prod(pool_shape(spec, 1, config.page_size)) * kv_dtype.itemsize
    return weight_bytes(config, spec, dtype), page


def host_budget(config: WorkerConfig, used: int, context: int) -> Budget:
    share = memory_bytes() * config.memory_share
    if config.mem_fraction_static:
        return Budget(share * config.mem_fraction_static, used)
    allowed = min(share * _DEFAULT_FRACTION, share - _RUNTIME_BYTES)
    return Budget(allowed, used, max(_DEFAULT_TOKENS, context))


def gpu_budget(config: WorkerConfig, reserved: int = 0) -> Budget:
    """After warm-up, when torch holds the weights and the largest step's activations."""
    free, total = torch.cuda.mem_get_info(config.base_gpu_id)
    used = torch.cuda.memory_reserved(config.base_gpu_id)
    # A share of the total, so that two workers on one GPU get the same whichever starts first.
    share = total * config.memory_share * (config.mem_fraction_static or _DEFAULT_GPU_FRACTION)
    return Budget(min(share, used + free) - _GPU_RUNTIME_BYTES, used + reserved)


def pool_pages(config: WorkerConfig, budget: Budget, page_bytes: int) -> int:
    if config.enable_hierarchical_cache and config.device != "cuda":  # It is the same memory.
        host_tier = int((config.hicache_size or 0) * 1e9) // config.ranks
        budget = replace(budget, used=budget.used + host_tier)
        page_bytes = int(page_bytes * (1 if config.hicache_size else 1 + config.hicache_ratio))
    affordable = int(budget.allowed - budget.used) // page_bytes
    if config.max_total_tokens:
        pages = config.max_total_tokens // config.page_size
    elif budget.default_tokens:
        pages = max(1, min(affordable, -(-budget.default_tokens // config.page_size)))
    else:
        pages = max(1, affordable)
    if pages < 1:
        raise StartupError(f"--max-total-tokens must be at least one page of {config.page_size}")
    if pages > affordable:
        raise StartupError(
            f"too little memory: the model takes {_gib(budget.used)} and a pool of"
            f" {pages * config.page_size} tokens {_gib(pages * page_bytes)}, but this worker may"
            f" use {_gib(max(0, budget.allowed))}; see --max-total-tokens and --mem-fraction-static"
        )
    return pages


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
