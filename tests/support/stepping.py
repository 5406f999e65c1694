"""Runs a tiny model in steps, with drafts and beside another sequence, on any back end."""

from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from splitserve.common.arithmetic import ceil_div
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.batch import Limits
from tests.support.checkpoints import load_decoder
from tests.support.kernels import GREEDY

_PAGE_SIZE = 16


class Chunk(NamedTuple):
    """One step of a sequence: some tokens, and then a draft whose first tokens are right."""

    num_tokens: int
    num_right: int = 0
    num_wrong: int = 0


def stepped_logprobs(
    kernels, folder, tokens, chunks, *, graphs=False, between_steps=None, kv_dtype=torch.float32
):
    """Return the logprobs at each position that the chunks reach.

    `between_steps` is called with the pools after each step.
    """
    context = len(tokens) + _PAGE_SIZE
    num_pages = ceil_div(context, _PAGE_SIZE)
    decoder = load_decoder(kernels, folder, context, kv_dtype)
    pools = decoder.layout.allocate(kernels, 2 * num_pages + 1, 2 * num_pages + 1)
    limits = Limits(context, max_sequences=4, context_length=context, max_scored_rows=context)
    program = kernels.compile(partial(decoder.forward, pools), limits)
    if graphs:
        program.capture_graphs()

    def slice_of(sequence, start, new_tokens, num_drafted=0):
        all_pages = range(2 * num_pages - sequence, 0, -2)
        pages = list(all_pages[: ceil_div(start + len(new_tokens), _PAGE_SIZE)])
        return Slice(
            new_tokens, start, pages, GREEDY, num_draft_tokens=num_drafted, state_table=pages
        )

    logprobs = []
    start = 0
    for number, chunk in enumerate(chunks):
        end = start + chunk.num_tokens + chunk.num_right
        new_tokens = tokens[start:end] + [5] * chunk.num_wrong
        own = slice_of(0, start, new_tokens, chunk.num_right + chunk.num_wrong)
        batch = to_batch([slice_of(1, number, [number]), own])
        all_rows = np.arange(len(batch.tokens), dtype=np.int32)
        logits = program(batch._replace(output_rows=all_rows)).float().cpu()
        logprobs.append(logits[1 : 1 + end - start].log_softmax(dim=1))
        start = end
        if between_steps:
            between_steps(pools)
    return torch.cat(logprobs)
