"""The likeliest tokens of a row, in plain torch on any device."""

from torch import Tensor

from splitserve.kernels.interface import Samples
from splitserve.request import MAX_TOP_LOGPROBS


def with_top_logprobs(samples: Samples, logits: Tensor, rows: Tensor) -> Samples:
    """Every row gets the same number, so that ties fall alike whatever else is in the batch."""
    own = logits.index_select(0, rows)
    top = own.topk(min(MAX_TOP_LOGPROBS, own.shape[1]))
    drawn = own.gather(1, samples.tokens[rows, None].long())
    # Measured from the drawn token, whose entry thus equals its logprob to the bit.
    logprobs = samples.logprobs[rows, None] + (top.values.float() - drawn.float())
    return samples._replace(top_tokens=top.indices.int(), top_logprobs=logprobs.clamp(max=0))
