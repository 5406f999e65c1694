"""Which runs of a page each rank reads, between workers of any parallel sizes."""

import itertools
from types import SimpleNamespace

from splitserve.models.shard import Shard
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.shard_map import shard_reads

SPEC = SimpleNamespace(num_layers=7, num_kv_heads=6)


def worker_shards(tp, pp):
    shards = []
    for rank in range(tp * pp):
        shard = Shard(rank, tp, pp)
        heads = shard.kv_heads(SPEC)
        layers = shard.layers(SPEC)
        shards.append(
            pb.Shard(
                first_head=heads[0], heads=len(heads), first_layer=layers[0], layers=len(layers)
            )
        )
    return shards


def units(shard):
    """Return the (head, layer) of each unit of a shard's page, in the order of memory."""
    heads = range(shard.first_head, shard.first_head + shard.heads)
    return [(head, shard.first_layer + layer) for head in heads for layer in range(shard.layers)]


def test_each_rank_reads_exactly_its_shard_between_any_two_layouts():
    layouts = [worker_shards(tp, pp) for tp in (1, 2, 3, 6, 12) for pp in (1, 2, 3)]
    for local_shards, peer_shards in itertools.product(layouts, repeat=2):
        for rank, local in enumerate(local_shards):
            written = [
                (run.local_start + offset, units(remote)[run.remote_start + offset])
                for remote, runs in shard_reads(local, peer_shards, rank)
                for run in runs
                for offset in range(run.length)
            ]
            assert sorted(written) == list(enumerate(units(local)))


def test_with_equal_stages_a_page_is_one_run_from_each_rank():
    (local,) = worker_shards(tp=1, pp=1)
    reads = shard_reads(local, worker_shards(tp=3, pp=1), rank=0)
    assert [len(read.runs) for read in reads] == [1, 1, 1]
