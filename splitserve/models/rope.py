"""The table of rotary angles."""

import math

import torch

from splitserve.models.spec import ModelSpec


def rope_table(spec: ModelSpec, positions: int) -> torch.Tensor:
    """`[position, head_dim]`: the cosines, then the sines."""
    frequencies = 1 / spec.rope_theta ** (torch.arange(0, spec.head_dim, 2) / spec.head_dim)
    if scaling := spec.rope_scaling:
        # Dimensions that turn few times in the original context slow down; fast ones stay.
        turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
        span = scaling.high_freq_factor - scaling.low_freq_factor
        kept = ((turns - scaling.low_freq_factor) / span).clamp(0, 1)
        frequencies = torch.lerp(frequencies / scaling.factor, frequencies, kept)
    # Angles are float32, as in training. Their cosines are not, so no table size changes a bit.
    angles = torch.outer(torch.arange(positions), frequencies).double()
    return torch.cat((angles.cos().float(), angles.sin().float()), dim=1)
