"""How many pages a worker's pool gets."""

from splitserve.config import WorkerConfig
from splitserve.errors import StartupError
from splitserve.host import memory_bytes

_RUNTIME_BYTES = 1 << 30  # Python, libraries and activations
_DEFAULT_FRACTION = 0.85
# Host memory is not ours alone, so unless asked the pool does not take all that it could.
_DEFAULT_TOKENS = 65536


def pool_pages(config: WorkerConfig, weight_bytes: int, page_bytes: int, context: int) -> int:
    share = memory_bytes() * config.memory_share
    fraction = config.mem_fraction_static
    budget = (
        share * fraction if fraction else min(share * _DEFAULT_FRACTION, share - _RUNTIME_BYTES)
    )
    affordable = int(budget - weight_bytes) // page_bytes
    if config.max_total_tokens:
        pages = config.max_total_tokens // config.page_size
    elif fraction:
        pages = max(1, affordable)
    else:
        pages = max(1, min(affordable, -(-max(_DEFAULT_TOKENS, context) // config.page_size)))
    if pages < 1:
        raise StartupError(f"--max-total-tokens must be at least one page of {config.page_size}")
    if pages > affordable:
        raise StartupError(
            f"too little memory: the weights take {_gib(weight_bytes)} and a pool of"
            f" {pages * config.page_size} tokens {_gib(pages * page_bytes)}, but this worker may"
            f" use {_gib(max(0, budget))}; see --max-total-tokens and --mem-fraction-static"
        )
    return pages


def _gib(size: float) -> str:
    return f"{size / 2**30:.2f} GiB"
