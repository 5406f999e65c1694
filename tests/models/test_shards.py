"""Each rank holds its share of the weights, with the values that one process would have."""

from dataclasses import replace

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


class CountingKernels(ReferenceKernels):
    num_values = 0

    def matrix(self, weight):
        self.num_values += weight.numel()
        return torch.empty(0)


def num_values_loaded(folder, shard):
    weights = StoredWeights(checkpoint.weight_files(folder))
    kernels = CountingKernels()
    loader = Loader(spec=load_spec(folder), weights=weights, kernels=kernels, shard=shard)
    Decoder(loader, context=16)
    return kernels.num_values


def shares(folder, shard):
    """Return the fraction of the model that each rank loads, with this shard's parallel sizes."""
    total = num_values_loaded(folder, Shard())
    ranks = range(shard.tp_size * shard.pp_size)
    return [num_values_loaded(folder, replace(shard, rank=rank)) / total for rank in ranks]


def test_a_rank_holds_its_share_of_the_weights(smol, tmp_path):
    assert shares(smol, Shard(tp_size=3)) == pytest.approx([1 / 3] * 3)
    moe = save_tiny("mixtral", tmp_path, num_hidden_layers=4)
    for shard in (Shard(pp_size=2), Shard(tp_size=2), Shard(tp_size=2, ep_size=2)):
        assert shares(moe, shard) == pytest.approx([0.5] * 2, abs=0.01)


@pytest.mark.parametrize("quant_format", ["int8", "int4", "fp8"])
@pytest.mark.parametrize(
    "columns", [slice(0, 400), slice(128, 384), slice(136, 160), slice(200, 400)]
)
def test_a_block_of_a_quantized_matrix_has_its_values(quant_format, columns):
    whole = quantize(random(9, 400), quant_format)
    assert torch.equal(
        whole.block(slice(2, 7), columns).dequantize(), whole.dequantize()[2:7, columns]
    )


class WideningKernels(ReferenceKernels):
    def matrix(self, weight):
        return weight.dequantize()


@pytest.mark.parametrize("quant_format", ["int8", "int4", "fp8"])
def test_ranks_quantize_to_the_weights_of_one_process(quant_format, tmp_path):
    # With this size, the second rank's columns begin inside a group.
    folder = save_tiny("mistral", tmp_path, intermediate_size=400)
    loader = Loader(
        spec=load_spec(folder),
        weights=StoredWeights(checkpoint.weight_files(folder)),
        kernels=WideningKernels(),
        quant_format=quant_format,
    )
    whole = loader.layer("model.layers.0")
    first = replace(loader, shard=Shard(rank=0, tp_size=2)).layer("model.layers.0")
    second = replace(loader, shard=Shard(rank=1, tp_size=2)).layer("model.layers.0")
    output = torch.cat((first.output.weight, second.output.weight), dim=1)
    assert torch.equal(output, whole.output.weight)
    down = torch.cat((first.mlp.down.weight, second.mlp.down.weight), dim=1)
    assert torch.equal(down, whole.mlp.down.weight)


def test_what_cannot_be_split_is_refused_by_name(smol):
    spec = load_spec(smol)
    shard_by_flag = {
        "--tp-size": Shard(tp_size=2),
        "--pp-size": Shard(pp_size=31),
        "--ep-size": Shard(tp_size=3, ep_size=3),
    }
    for flag, shard in shard_by_flag.items():
        with pytest.raises(StartupError, match=flag):
            shard.check(spec)
    ordered = replace(quantize(random(4, 64), "int4"), order=torch.arange(64).flip(0))
    with pytest.raises(ValueError, match="desc_act"):
        ordered.block(slice(0, 4), slice(0, 32))
