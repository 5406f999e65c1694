from dataclasses import replace
from operator import attrgetter

import pytest
import torch

from splitserve.errors import StartupError
from splitserve.kernels.reference import ReferenceKernels
from splitserve.models.decoder import Decoder
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.weights import StoredWeights
from splitserve.models.quantization.quantize import quantize
from splitserve.models.shard import Shard
from splitserve.models.spec import load_spec
from splitserve.pretrained import checkpoint
from tests.support.checkpoints import save_tiny
from tests.support.kernels import random


class Counting(ReferenceKernels):
    values = 0

    def matrix(self, weight):
        self.values += weight.numel()
        return torch.empty(0)


def shares(folder, **sizes):
    def values(shard):
        weights, kernels = StoredWeights(checkpoint.weight_files(folder)), Counting()
        Decoder(Loader(load_spec(folder), weights, kernels, None, shard), 16)
        return kernels.values

    whole, ranks = values(Shard()), sizes.get("tp", 1) * sizes.get("pp", 1)
    return [values(Shard(rank, **sizes)) / whole for rank in range(ranks)]


def test_a_rank_holds_its_share_of_the_weights(smol, tmp_path):
    assert shares(smol, tp=3) == pytest.approx([1 / 3] * 3)
    moe = save_tiny("mixtral", tmp_path, num_hidden_layers=4)
    for sizes in ({"pp": 2}, {"tp": 2}, {"tp": 2, "ep": 2}):
        assert shares(moe, **sizes) == pytest.approx([0.5] * 2, abs=0.01)


@pytest.mark.parametrize("code", ["int8", "int4", "fp8"])
@pytest.mark.parametrize(
    "columns", [slice(0, 400), slice(128, 384), slice(136, 160), slice(200, 400)]
)
def test_a_block_of_a_quantized_matrix_has_its_values(code, columns):
    whole = quantize(random(9, 400), code)
    assert torch.equal(whole.block(slice(2, 7), columns).widened(), whole.widened()[2:7, columns])


class Widening(ReferenceKernels):
    def matrix(self, weight):
        return weight.widened()


@pytest.mark.parametrize("code", ["int8", "int4", "fp8"])
def test_ranks_quantize_to_the_weights_of_one_process(code, tmp_path):
    """The second rank's columns begin inside a group."""
    folder = save_tiny("mistral", tmp_path, intermediate_size=400)
    spec, weights = load_spec(folder), StoredWeights(checkpoint.weight_files(folder))
    whole, *ranks = (
        Loader(spec, weights, Widening(), code, shard).layer("model.layers.0")
        for shard in (Shard(), Shard(0, tp=2), Shard(1, tp=2))
    )
    for matrix in map(attrgetter, ("output.weight", "mlp.down.weight")):
        assert torch.equal(torch.cat(list(map(matrix, ranks)), dim=1), matrix(whole))


def test_what_cannot_be_split_is_refused_by_name(smol):
    spec = load_spec(smol)
    for flag, shard in {"tp": Shard(tp=2), "pp": Shard(pp=31), "ep": Shard(tp=3, ep=3)}.items():
        with pytest.raises(StartupError, match=f"--{flag}-size"):
            shard.check(spec)
    ordered = replace(quantize(random(4, 64), "int4"), order=torch.arange(64).flip(0))
    with pytest.raises(ValueError, match="desc_act"):
        ordered.block(slice(0, 4), slice(0, 32))
