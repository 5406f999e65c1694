"""The table of angles for rotary position embeddings (RoPE)."""

import math

import torch

from splitserve.models.spec import Llama3Scaling, ModelSpec


def rope_table(spec: ModelSpec, num_positions: int) -> torch.Tensor:
    """Return a `[position, head_dim]` table whose rows hold the cosines and then the sines."""
    exponents = torch.arange(0, spec.head_dim, 2) / spec.head_dim
    frequencies = 1 / spec.rope_theta**exponents
    if spec.rope_scaling:
        frequencies = _scale_as_llama3(frequencies, spec.rope_scaling)
    # The angles are float32, as in training. Their cosines and sines are taken in float64, so
    # that the size of the table changes no bit of an entry.
    angles = torch.outer(torch.arange(num_positions), frequencies).double()
    return torch.cat((angles.cos().float(), angles.sin().float()), dim=1)


def _scale_as_llama3(frequencies: torch.Tensor, scaling: Llama3Scaling) -> torch.Tensor:
    """Apply Llama 3.1's rope scaling, which lowers the low frequencies and keeps the high ones.

    A frequency counts as low if it makes few full turns within the original context length.
    """
    num_turns = scaling.original_max_position_embeddings * frequencies / (2 * math.pi)
    ramp_length = scaling.high_freq_factor - scaling.low_freq_factor
    unscaled_share = ((num_turns - scaling.low_freq_factor) / ramp_length).clamp(0, 1)
    return torch.lerp(frequencies / scaling.factor, frequencies, unscaled_share)
