"""Makes a worker's fingerprint, which lists the settings that must agree for pages to be shared.

Workers exchange pages only if their fingerprints are equal, and stored pages are filed under it.
So a released key or value must never change.
"""

from pathlib import Path

from splitserve.config import WorkerConfig
from splitserve.engine.parallel.process_group import ProcessGroup
from splitserve.engine.startup.backends import choose_kv_dtype
from splitserve.errors import StartupError
from splitserve.models.loading.loader import Loader
from splitserve.models.rope_spec import LongRopeScaling
from splitserve.pretrained import fingerprint

# The fields of `WorkerConfig` that are not in the fingerprint, but that a worker's ranks share.
_SETTINGS_SHARED_BY_RANKS = (
    "tp_size",
    "pp_size",
    "ep_size",
    "context_length",
    "max_running_requests",
    "deterministic",
    "chunked_prefill_size",
    "disable_cuda_graph",
    "serves_adapters",
    "max_loras_per_batch",
    "enable_hierarchical_cache",
    "language_only",
)


def base_fingerprint(
    config: WorkerConfig, tokenizer_folder: Path, loader: Loader, process_group: ProcessGroup | None
) -> dict[str, str]:
    """Return the fingerprint, less the entry for a draft head. Raise if the ranks' ones differ."""
    spec = loader.spec
    weights = loader.weights
    fields = {
        **fingerprint.of_model(tokenizer_folder, spec.digest()),
        "dtype": str(weights.dtype),
        "quantization": str(None if spec.quant_config else config.quantization),
        "kv_cache_dtype": str(choose_kv_dtype(config, weights.dtype)),
        "page_size": str(config.page_size),
        "kernels": loader.kernels.variant,
    }
    if loader.scales_kv:
        fields["kv_cache_dtype"] += ", scaled"
    rope = next((getattr(mixer, "rope", None) for mixer in spec.mixers), None)
    if rope and isinstance(rope.scaling, LongRopeScaling):
        fields["longrope_factors"] = "long" if rope.scaling.is_long(loader.context) else "short"
    # A digest has to read the weights, so only the first rank of each machine takes one.
    if config.rank % config.num_local_ranks == 0:
        fields["weights"] = weights.digest()
    if process_group:
        leader_fields = _compare_ranks(config, fields, process_group)
        fields["weights"] = leader_fields["weights"]
    return fields


def with_draft_head(fields: dict[str, str], head_name: str | None) -> dict[str, str]:
    """Return the fingerprint with an entry for the draft head, whose results pages also hold."""
    return fields | {"drafting_head": head_name or "none"}


def _compare_ranks(
    config: WorkerConfig, fields: dict[str, str], process_group: ProcessGroup
) -> dict[str, str]:
    """Return rank 0's fingerprint fields and shared settings. Raise if another rank's differ."""
    flags = {
        f"--{name.replace('_', '-')}": str(getattr(config, name))
        for name in _SETTINGS_SHARED_BY_RANKS
    }
    fields_by_rank: list[dict[str, str]] = process_group.all_gather_json(fields | flags)
    leader_fields = fields_by_rank[0]
    for rank, rank_fields in enumerate(fields_by_rank[1:], start=1):
        if mismatch := fingerprint.difference(rank_fields, leader_fields):
            raise StartupError(f"rank {rank} does not match rank 0: {mismatch}")
    return leader_fields
