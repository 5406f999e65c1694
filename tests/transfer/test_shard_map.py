import itertools
from types import SimpleNamespace

from splitserve.models.shard import Shard
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.transfer.shard_map import sources

SPEC = SimpleNamespace(layers=7, kv_heads=6)


def worker(tp, pp):
    shards = (Shard(rank, tp, pp) for rank in range(tp * pp))
    return [
        pb.Shard(first_head=h[0], heads=len(h), first_layer=n[0], layers=len(n))
        for h, n in ((shard.kv_heads(SPEC), shard.layers(SPEC)) for shard in shards)
    ]


def page(shard):
    heads = range(shard.first_head, shard.first_head + shard.heads)
    return [(head, shard.first_layer + layer) for head in heads for layer in range(shard.layers)]


def test_each_rank_reads_exactly_its_own_part_between_any_two_layouts():
    layouts = [worker(tp, pp) for tp in (1, 2, 3, 6, 12) for pp in (1, 2, 3)]
    for ours, theirs in itertools.product(layouts, repeat=2):
        for turn, own in enumerate(ours):
            read = [
                (run.ours + at, page(shard)[run.theirs + at])
                for shard, runs in sources(own, theirs, turn)
                for run in runs
                for at in range(run.length)
            ]
            assert sorted(read) == list(enumerate(page(own)))


def test_with_equal_stages_a_page_is_one_run_from_each_rank():
    assert [len(runs) for _, runs in sources(worker(1, 1)[0], worker(3, 1), 0)] == [1, 1, 1]
