"""Which bytes of a page one rank reads from another, when their workers are cut differently."""

from collections.abc import Sequence
from typing import NamedTuple

from splitserve.proto.worker.v1 import worker_pb2 as pb


class Run(NamedTuple):
    """In units of one head at one layer, from the start of a page."""

    ours: int
    theirs: int
    length: int


def sources(own: pb.Shard, peer: Sequence[pb.Shard], turn: int) -> list[tuple[pb.Shard, list[Run]]]:
    """Where several of the peer's ranks have the same heads, `turn` spreads readers over them."""
    copies: dict[tuple[int, int], list[pb.Shard]] = {}
    for shard in peer:
        copies.setdefault((shard.first_head, shard.first_layer), []).append(shard)
    chosen = (alike[turn % len(alike)] for alike in copies.values())
    return [(shard, runs) for shard in chosen if (runs := _runs(own, shard))]


def _runs(ours: pb.Shard, theirs: pb.Shard) -> list[Run]:
    both = ours, theirs
    heads = range(max(s.first_head for s in both), min(s.first_head + s.heads for s in both))
    layers = range(max(s.first_layer for s in both), min(s.first_layer + s.layers for s in both))

    def run(head: int, length: int) -> Run:
        at = [(head - s.first_head) * s.layers + layers.start - s.first_layer for s in both]
        return Run(at[0], at[1], length)

    if not heads or not layers:
        return []
    if ours.layers == theirs.layers == len(layers):  # Then the heads follow one another in both.
        return [run(heads.start, len(heads) * len(layers))]
    return [run(head, len(layers)) for head in heads]
