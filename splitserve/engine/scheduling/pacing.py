"""Times a worker's steps, and sizes chunks of prompts so that its streams keep their target gap."""

from collections.abc import Collection, Iterable

from splitserve.common.arithmetic import ceil_div
from splitserve.common.rates import Rates, Work
from splitserve.engine.scheduling.policy import Policy
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.engine.scheduling.slice import Slice

# The default target is a few steps of a moderate batch: a quarter of the places, at this context.
_DEFAULT_GAP_STEPS = 3
_MODERATE_PLACES_DIVISOR = 4
_MODERATE_CONTEXT = 1024
_MIN_SLACK_SHARE = 0.1  # of a step. Prompts get this much even if that misses the target.


class StepTimer:
    """Fits `rates` to the steps that end, and adds up where their time went."""

    def __init__(self, rates: Rates) -> None:
        self.rates = rates
        self.busy_seconds = 0.0
        # These leave out each step's fixed time.
        self.prompt_seconds = 0.0
        self.decode_seconds = 0.0
        self._last_end = 0.0

    def record(self, work: Work, start_time: float, end_time: float) -> None:
        """Count a step. One that overlapped the step before counts from that one's end."""
        seconds = end_time - max(start_time, self._last_end)
        self._last_end = end_time
        if seconds <= 0:
            return
        rates = self.rates
        scale = seconds / rates.seconds(work)
        prompts = rates.prompt_token * work.prompt_tokens + rates.prompt_key * work.prompt_keys
        streams = rates.decode_token * work.decode_tokens + rates.decode_key * work.decode_keys
        self.busy_seconds += seconds
        self.prompt_seconds += scale * prompts
        self.decode_seconds += scale * streams
        self.rates = rates.fitted(work, seconds)

    def record_encoding(self, seconds: float) -> None:
        """Count some time in the vision tower, which is work on a prompt."""
        self.busy_seconds += seconds
        self.prompt_seconds += seconds


def work_of_step(slices: Iterable[Slice]) -> Work:
    """Return what a step with these slices computes. A draft's tokens count as decoded."""
    decode_tokens = 0
    decode_keys = 0
    prompt_tokens = 0
    prompt_keys = 0
    for slice_ in slices:
        if slice_.is_plain_decode or slice_.num_draft_tokens:
            decode_tokens += 1 + slice_.num_draft_tokens
            decode_keys += slice_.end
        else:
            prompt = Work.of_prompt(slice_.start, slice_.end)
            prompt_tokens += prompt.prompt_tokens
            prompt_keys += prompt.prompt_keys
    return Work(
        steps=1,
        decode_tokens=decode_tokens,
        decode_keys=decode_keys,
        prompt_tokens=prompt_tokens,
        prompt_keys=prompt_keys,
    )


def stream_seconds(rates: Rates, decoding: Collection[Sequence]) -> float:
    """Return the time of a step that has one token of each of these sequences, and no prompt."""
    num_keys = sum([sequence.num_scheduled_tokens for sequence in decoding])
    return rates.seconds(Work(steps=1, decode_tokens=len(decoding), decode_keys=num_keys))


def target_gap(policy: Policy, rates: Rates) -> float:
    """Return the longest that a step with streams should take."""
    if policy.target_gap_seconds:
        return policy.target_gap_seconds
    num_streams = ceil_div(policy.max_running, _MODERATE_PLACES_DIVISOR)
    work = Work(steps=1, decode_tokens=num_streams, decode_keys=num_streams * _MODERATE_CONTEXT)
    return _DEFAULT_GAP_STEPS * rates.seconds(work)


def slack_seconds(policy: Policy, rates: Rates, step_seconds: float) -> float:
    """Return how long prompts may take in a step whose streams alone take `step_seconds`."""
    return max(target_gap(policy, rates) - step_seconds, _MIN_SLACK_SHARE * step_seconds)


def is_paced(policy: Policy, prompts: Iterable[Sequence]) -> bool:
    """Return whether these prompts must leave the streams their target gap.

    A colocated worker has nowhere else to send a prompt, so for text it keeps only a given target.
    """
    return bool(policy.target_gap_seconds) or any(
        prompt.kind == "prefill"
        or prompt.images
        or (prompt.is_split and prompt.num_unscheduled_tokens > 1)
        for prompt in prompts
    )
