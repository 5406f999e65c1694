"""Logit edits and grammar masks on the device. `LogitEdits` defines them.

The mask kernel's grid is [mask, token block]. A mask has one bit for each token, in 32-bit words.
"""

from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from splitserve.common.arithmetic import ceil_div

_BLOCK_SIZE = 4096


def apply_logit_edits(logits: Tensor, edits: Mapping[str, Tensor]) -> Tensor:
    """Return an edited float32 copy of the logits. `edits` is a `LogitEdits` on the device."""
    edited = logits.to(torch.float32, copy=True)
    scales = edits["edit_scales"]
    if len(scales):
        indices = (edits["edit_rows"], edits["edit_tokens"])
        old = edited[indices]
        edited[indices] = torch.where(old > 0, old / scales, old * scales) + edits["edit_offsets"]
    masks = edits["masks"]
    if len(masks):
        vocab_size = logits.shape[1]
        _apply_mask[len(masks), ceil_div(vocab_size, _BLOCK_SIZE)](
            logits_ptr=edited,
            mask_rows_ptr=edits["mask_rows"],
            masks_ptr=masks,
            logits_stride=edited.stride(0),
            mask_stride=masks.stride(0),
            vocab_size=vocab_size,
            BLOCK_SIZE=_BLOCK_SIZE,
        )
    return edited


@triton.jit
def _apply_mask(
    logits_ptr,
    mask_rows_ptr,
    masks_ptr,
    logits_stride,
    mask_stride,
    vocab_size,
    BLOCK_SIZE: tl.constexpr,
):
    """Set a logit to minus infinity wherever its bit is clear, in one block of one mask."""
    mask_index = tl.program_id(0).to(tl.int64)
    tokens = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    word_ptrs = masks_ptr + mask_index * mask_stride + tokens // 32
    # Tokens past the end read as allowed, so nothing is stored for them.
    words = tl.load(word_ptrs, tokens < vocab_size, other=-1)
    row = tl.load(mask_rows_ptr + mask_index).to(tl.int64)
    logit_ptrs = logits_ptr + row * logits_stride + tokens
    forbidden = ((words >> (tokens % 32)) & 1) == 0
    tl.store(logit_ptrs, -float("inf"), forbidden)
