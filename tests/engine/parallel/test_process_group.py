"""Telling the loss of another rank from a rank's own fault, by the error's type alone."""

import pytest
import torch
import torch.distributed as dist

from splitserve.engine.parallel.process_group import _communicating


@pytest.mark.parametrize(
    ("backend", "raised", "seen"),
    [
        ("gloo", RuntimeError, dist.DistError),
        ("gloo", torch.OutOfMemoryError, torch.OutOfMemoryError),
        ("nccl", dist.DistBackendError, dist.DistBackendError),
        ("nccl", RuntimeError, RuntimeError),
    ],
)
def test_only_gloos_plain_error_becomes_a_lost_connection(backend, raised, seen):
    with pytest.raises(RuntimeError) as caught, _communicating(backend):
        raise raised("any words")
    assert caught.type is seen
