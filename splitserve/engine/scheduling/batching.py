"""Chooses the sequences of a step, and shares the step's budgets among their prompts."""

import math
from collections import defaultdict
from typing import NamedTuple

from splitserve.common.arithmetic import ceil_div
from splitserve.common.rates import Rates
from splitserve.config import STREAMING_CHUNK_DIVISOR
from splitserve.engine.scheduling import pacing
from splitserve.engine.scheduling.fairness import Turn, arrival_time, count_by_job, in_turns
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.engine.scheduling.sequence_table import SequenceTable
from splitserve.engine.scheduling.slice import Slice

# In a step that other jobs wait for, one job's grammar masks may take about this long.
_MAX_MASK_SECONDS = 0.02


class _Budget(NamedTuple):
    """What a step has left for prompts."""

    num_tokens: int
    num_scores: int
    seconds: float = math.inf

    def halved(self) -> "_Budget":
        return _Budget(self.num_tokens // 2, self.num_scores // 2, self.seconds / 2)


def placed(table: SequenceTable, policy: Policy) -> list[Sequence]:
    """Return the sequences that have a place in the next step. The others keep their pages."""
    runnable = table.runnable
    if _dominant_tenant_gives_way(table, policy):
        runnable = [sequence for sequence in runnable if not table.usage.is_dominant(sequence)]
    if len(runnable) > policy.max_running:
        runnable = list(in_turns(sorted(runnable, key=arrival_time), table.usage))
        del runnable[policy.max_running :]
    has_masks = any(sequence.logits_processor for sequence in runnable)
    if has_masks and len({sequence.job for sequence in table.admitted}) > 1:
        return _within_mask_time(runnable)
    return runnable


def take_slices(table: SequenceTable, policy: Policy, rates: Rates) -> dict[Sequence, Slice]:
    """Schedule one token of each decoding sequence, then prompts as far as the budgets go."""
    decoding = []
    prefilling = []
    for sequence in placed(table, policy):
        if sequence.is_decoding:
            decoding.append(sequence)
        elif sequence.num_unscheduled_tokens:
            prefilling.append(sequence)
    now = table.clock()
    slices = _take_decode_slices(table, policy, decoding, now)
    if policy.lends_cores and any(map(_ends_its_fill, slices)):
        # That first token waits for no further prompt. Fills that share the worker's cores are
        # too few for this to starve its own prompts.
        return slices
    # A prompt that waits for an image must not count as the one at the front.
    prefilling = [prompt for prompt in prefilling if table.images.fit(prompt, 1, may_grow=True)]
    if prefilling:
        turn_of = in_turns(policy.in_order(prefilling, now), table.usage)
        # A turn among tenants is one sequence, but prompts differ in length, so usage comes first.
        prompts = {prompt: turn_of[prompt] for prompt in sorted(turn_of, key=table.usage.of)}
        budget = _prompt_budget(policy, rates, decoding, prefilling, table.images.is_awaited)
        # A dominant tenant's prompts lengthen no other's step, and leave short steps to wait for.
        if others := [prompt for prompt in prompts if not table.usage.is_dominant(prompt)]:
            prompts = {prompt: prompts[prompt] for prompt in others}
        else:
            budget = budget._replace(
                num_tokens=max(1, policy.prompt_budget // STREAMING_CHUNK_DIVISOR)
            )
        slices |= _take_prompt_slices(table, prompts, budget, rates, now)
    return slices


def _dominant_tenant_gives_way(table: SequenceTable, policy: Policy) -> bool:
    """Return whether an overloaded worker should leave its cores to another tenant's prompt.

    Nobody starves by it: that prompt counts as its tenant's usage, which ends the dominance.
    """
    if not policy.lends_cores or len(table.waiting) + len(table.admitted) <= policy.max_running:
        return False
    return any(
        _awaits_first_token(table, sequence) and not table.usage.is_dominant(sequence)
        for sequence in table.admitted
        if sequence.tenant and not sequence.images  # Usage leaves out a peer's time in its tower.
    )


def _awaits_first_token(table: SequenceTable, sequence: Sequence) -> bool:
    """Return whether a peer is computing a sequence's prompt, or only its last token is left."""
    if fill := table.fill_of.get(sequence):
        return fill.source.computes
    return sequence.is_decoding and len(sequence.tokens) == sequence.prompt_length


def _ends_its_fill(sequence: Sequence) -> bool:
    """Return whether a sequence has just been given the last token of a prompt that it fetched."""
    is_last = sequence.num_scheduled_tokens == sequence.prompt_length
    return is_last and bool(sequence.stats.num_transferred_tokens)


def _prompt_budget(
    policy: Policy,
    rates: Rates,
    decoding: list[Sequence],
    prompts: list[Sequence],
    is_encoding: bool,
) -> _Budget:
    """Return what a step may spend on prompts, beside these decoding sequences."""
    if not decoding:
        return _Budget(policy.prompt_budget, policy.score_budget)
    budget = _Budget(policy.prompt_budget_while_decoding, policy.score_budget)
    if not is_encoding and not pacing.is_paced(policy, prompts):
        return budget
    seconds = pacing.slack_seconds(policy, rates, pacing.stream_seconds(rates, decoding))
    return budget._replace(seconds=seconds / 2 if is_encoding else seconds)


def _within_mask_time(sequences: list[Sequence]) -> list[Sequence]:
    """Leave out a job's later sequences if its masks would hold up the other jobs for too long."""
    seconds_by_job: defaultdict[object, float] = defaultdict(float)
    kept = []
    for sequence in sequences:
        if processor := sequence.logits_processor:
            if seconds_by_job[sequence.job] > _MAX_MASK_SECONDS:
                continue
            seconds_by_job[sequence.job] += processor.mask_time_budget.mean_seconds
        kept.append(sequence)
    return kept


def _take_decode_slices(
    table: SequenceTable, policy: Policy, decoding: list[Sequence], now: float
) -> dict[Sequence, Slice]:
    """Return a slice of one token for each decoding sequence that can go on in this step."""
    carries = table.in_flight[-1].sample_indices() if table.in_flight else {}
    ready = table.states.ready_to_decode([sequence for sequence in decoding if sequence.can_decode])
    if policy.num_stages > 1:
        # The first stage cannot take a token that the last stage has yet to sample. So each
        # step takes only a share of the sequences, which leaves work for the other stages.
        share = ceil_div(len(decoding), policy.num_stages)
        ready = [sequence for sequence in ready if sequence.num_unscheduled_tokens > 0][:share]
    return {sequence: sequence.take_decode_slice(now, carries.get(sequence)) for sequence in ready}


def _take_prompt_slices(
    table: SequenceTable, prompts: dict[Sequence, Turn], budget: _Budget, rates: Rates, now: float
) -> dict[Sequence, Slice]:
    """Give the budgets to prompts in the order given.

    If a prompt of the same turn is under half as long as the one at the front, it gets up to half
    of each budget first. So a short prompt does not wait for a long one, which still advances.
    """
    front = next(iter(prompts))
    first_prompts = [sequence for sequence in prompts if prompts[sequence] == prompts[front]]
    shortest = min(first_prompts, key=lambda sequence: sequence.num_unscheduled_tokens)
    is_last_of_job = count_by_job(prompts)[front.job] == 1
    if is_last_of_job and 2 * shortest.num_unscheduled_tokens >= front.num_unscheduled_tokens:
        shortest = front  # Sharing would only make both of them late.
    slices: dict[Sequence, Slice] = {}
    for sequence in dict.fromkeys([shortest, *prompts]):
        own = budget.halved() if sequence is shortest and sequence is not front else budget
        position = sequence.num_scheduled_tokens
        in_time = own.seconds / rates.prompt_seconds(position, position + 1)
        max_tokens = int(min(own.num_tokens, max(in_time, 0 if slices else 1)))
        num_tokens = sequence.tokens_within_budget(max(0, max_tokens), own.num_scores)
        num_tokens = table.images.fit(sequence, num_tokens, may_grow=True)
        num_tokens = table.states.prepare(sequence, num_tokens)
        num_tokens = table.images.fit(sequence, num_tokens, may_grow=False)
        if not num_tokens:
            continue
        slice_ = sequence.take_prompt_slice(num_tokens, now)
        slices[sequence] = slice_
        budget = _Budget(
            num_tokens=budget.num_tokens - num_tokens,
            num_scores=budget.num_scores - slice_.num_scored_rows,
            seconds=budget.seconds - rates.prompt_seconds(slice_.start, slice_.end),
        )
    return slices
