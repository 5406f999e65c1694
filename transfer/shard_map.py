"""Maps one rank's shard of a page onto the shards of a peer, whose parallel sizes may differ.

A shard of a page is laid out as [kv_head, layer]. A unit is one KV head at one layer.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from splitserve.proto.worker.v1 import worker_pb2 as pb


class Run(NamedTuple):
    """A stretch of a page that is contiguous both in this rank's shard and in a peer's.

    Its starts are offsets within the page. All three fields are in units of one KV head at one
    layer.
    """

    local_start: int
    remote_start: int
    length: int


class ShardRead(NamedTuple):
    """What to read of each page from one rank of a peer."""

    remote: pb.Shard
    runs: list[Run]


class Spans(NamedTuple):
    """The runs of several pages, in bytes. The starts are offsets within the two pools."""

    local_starts: np.ndarray
    remote_starts: np.ndarray
    lengths: np.ndarray


def shard_reads(local: pb.Shard, peer_shards: Sequence[pb.Shard], rank: int) -> list[ShardRead]:
    """Return the reads that fill this rank's part of a page, reading each head of each layer once.

    Several of the peer's ranks may hold the same heads. The reader's `rank` then picks one of them,
    so that readers are spread over the replicas.
    """
    replicas_by_start: dict[tuple[int, int], list[pb.Shard]] = {}
    for shard in peer_shards:
        replicas_by_start.setdefault((shard.first_head, shard.first_layer), []).append(shard)
    reads = []
    for replicas in replicas_by_start.values():
        remote = replicas[rank % len(replicas)]
        if runs := _shared_runs(local, remote):
            reads.append(ShardRead(remote, runs))
    return reads


def byte_spans(
    local: pb.Shard,
    shard_read: ShardRead,
    *,
    remote_pages: Sequence[int],
    local_pages: Sequence[int],
    unit_bytes: int,
) -> Spans:
    """Return a span for each run of each page."""

    def starts_in(shard: pb.Shard, pages: Sequence[int], run_starts: np.ndarray) -> np.ndarray:
        page_starts = np.array(pages, np.int64) * shard.heads * shard.layers
        return np.ravel(page_starts[:, None] + run_starts) * unit_bytes

    local_starts, remote_starts, lengths = np.array(shard_read.runs).T
    return Spans(
        local_starts=starts_in(local, local_pages, local_starts),
        remote_starts=starts_in(shard_read.remote, remote_pages, remote_starts),
        lengths=np.tile(lengths, len(local_pages)) * unit_bytes,
    )


def _shared_runs(local: pb.Shard, remote: pb.Shard) -> list[Run]:
    """Return the runs that cover the heads and layers that both shards hold."""
    heads = range(
        max(local.first_head, remote.first_head),
        min(local.first_head + local.heads, remote.first_head + remote.heads),
    )
    layers = range(
        max(local.first_layer, remote.first_layer),
        min(local.first_layer + local.layers, remote.first_layer + remote.layers),
    )
    if not heads or not layers:
        return []

    def run_from(head: int, length: int) -> Run:
        return Run(
            local_start=_offset(local, head, layers.start),
            remote_start=_offset(remote, head, layers.start),
            length=length,
        )

    if local.layers == remote.layers == len(layers):  # Then the heads follow one another in both.
        return [run_from(heads.start, len(heads) * len(layers))]
    return [run_from(head, len(layers)) for head in heads]


def _offset(shard: pb.Shard, head: int, layer: int) -> int:
    return (head - shard.first_head) * shard.layers + layer - shard.first_layer
