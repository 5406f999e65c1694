"""An activation function as a value, which a model's spec names and the kernels compute."""

import math
from dataclasses import dataclass
from typing import Literal

# GELU's tanh form is `x * sigmoid(GELU_LINEAR * x + GELU_CUBIC * x**3)`.
GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715 * GELU_LINEAR


@dataclass(frozen=True)
class Activation:
    """A function that is applied to each value of a row.

    - `silu` is `x * sigmoid(x)`. `gelu` is the exact GELU, and `gelu_tanh` its tanh form.
    - `clamped_silu` is gpt-oss's. With `x` at most `limit`, it is `x * sigmoid(alpha * x)`. The
      value that it gates is clamped to within `limit` of zero, and then raised by 1.
    - `soft_cap` is `limit * tanh(x / limit)`.
    - `sigmoid` is that function, and `relu2` is `max(x, 0) ** 2`.
    - `clamp` keeps `x` from `alpha` to `limit`.
    """

    kind: Literal[
        "silu", "gelu", "gelu_tanh", "clamped_silu", "soft_cap", "sigmoid", "relu2", "clamp"
    ] = "silu"
    gated: bool = True  # Whether it applies to a row's first half, times the second half.
    alpha: float = 0.0
    limit: float = 0.0
