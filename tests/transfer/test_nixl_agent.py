"""UCX is set up to read a GPU's pool directly, and to let go of a dead peer's."""

import os
from unittest import mock

import pytest

from splitserve.transfer.nixl_agent import NixlAgent

READS = "UCX_CUDA_IPC_ENABLE_GET_ZCOPY"
CACHE = "UCX_CUDA_IPC_CACHE"


@pytest.mark.parametrize(
    ("on_gpu", "given", "expected"),
    [(False, {}, (None, None)), (True, {}, ("on", "n")), (True, {CACHE: "y"}, ("on", "y"))],
)
def test_a_gpu_pool_gets_defaults_that_an_operator_can_change(on_gpu, given, expected):
    with (
        mock.patch.dict(os.environ, given),
        mock.patch("splitserve.transfer.nixl_agent.torch"),
        mock.patch.object(NixlAgent, "_start"),
    ):
        NixlAgent([mock.Mock(is_cuda=on_gpu)], "lo", emulate=False)
        assert (os.environ.get(READS), os.environ.get(CACHE)) == expected
