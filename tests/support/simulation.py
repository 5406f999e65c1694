"""The real scheduler and cache, with a simulated model, pool and filler.

Each slot of the pool holds the whole prefix that it stands for. So a step that reads a stale,
freed or foreign slot fails an assertion, where a real model would only give a wrong answer.
"""

import random

from splitserve.common import page_hash
from splitserve.engine.scheduling.fill import Delivery
from splitserve.engine.scheduling.policy import Policy, arrival_order
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.request import Precedence, Request, SamplingParams, Score, Scoring, Source, Token

PAGE_SIZE = 4
DEFAULT_POLICY = {
    "order": arrival_order,
    "max_running": 8,
    "prompt_budget": 6,
    "prompt_budget_while_decoding": 3,
    "score_budget": 2,
    "headroom_tokens": 0,
    "min_fill_tokens": 2,
}


def next_token(context):
    """Return the simulated model's next token, which depends on the whole context."""
    return random.Random(repr(tuple(context))).randrange(3)


def score(context, token):
    """Return the simulated model's logprob of a token after a context."""
    return Score(token, -random.Random(repr(tuple(context))).random())


def expected_scores(tokens, scoring):
    return tuple(
        score(tokens[: position + 1], token)
        for position, token in enumerate(scoring.targets, start=scoring.start)
    )


def expected_output(prompt, num_tokens):
    tokens = list(prompt)
    for _ in range(num_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class Simulation:
    """Stands in for the engine's loop, the model runner and the `Filler`. Tests set the time."""

    def __init__(self, num_pages, *, reuse=True, proposer=None, states=None, **policy):
        """`states` is the `SimulatedStates` of a model that has a state pool."""
        self.states = states
        self.now = 0.0
        self.pool = [[None] * PAGE_SIZE for _ in range(num_pages)]
        self.cache = RadixCache(num_pages, PAGE_SIZE, reuse=reuse, on_discard=self._poison)
        self.scheduler = Scheduler(
            cache=self.cache,
            policy=Policy(**DEFAULT_POLICY | policy),
            filler=self,
            clock=lambda: self.now,
            proposer=proposer,
            states=states and states.tracker,
        )
        self.table = self.scheduler.table
        self.events = {}  # by sequence
        self.scorings = {}  # by sequence
        self.fills = {}  # the pages that each open fill may still write, or None until it reserves
        self.cancelled_fills = set()
        self.failed_sequences = set()  # those of a step that wrote nothing
        self.num_computed_tokens = 0
        self.num_source_cached_tokens = 0  # what a fill's source claims to have had in its cache

    def submit(
        self,
        prompt,
        max_tokens=None,
        *,
        sources=(),
        salt=None,
        scored_from=None,
        cached_only=False,
        job=None,
        tenant="",
        priority=0,
    ):
        """Add a request, and return its sequence. Without `max_tokens` it is a lease."""
        params = None
        if max_tokens:
            params = SamplingParams(
                max_tokens, temperature=0.0, top_p=1.0, top_k=0, seed=0, end_tokens=frozenset()
            )
        scoring = None
        if scored_from is not None:
            whole_prompt = Scoring(start=0, targets=tuple(prompt[1:]), top_logprobs=0)
            scoring = whole_prompt.between(scored_from, len(prompt))
        self.now += 0.001
        events = []
        sequence = Sequence(
            request=Request(tuple(prompt), page_hash.namespace(salt), params, scoring=scoring),
            listener=events.append,
            sources=[Source(source) if isinstance(source, str) else source for source in sources],
            page_hashes=[],
            page_size=PAGE_SIZE,
            now=self.now,
            job=job,
            precedence=Precedence(tenant=tenant, priority=priority),
        )
        self.events[sequence] = events
        self.scorings[sequence] = scoring
        if cached_only:
            self.scheduler.lease_cached(sequence)
        else:
            self.scheduler.add(sequence)
        return sequence

    def output(self, sequence):
        return [event.id for event in self.events[sequence] if isinstance(event, Token)]

    def commit(self):
        """Run the oldest step now, as late as a device could, checking every slot it reads."""
        outputs = []
        for sequence, slice_ in self.table.in_flight[0].slices.items():
            outputs += self._run_slice(sequence, slice_)
        self._last_outputs = outputs
        self.scheduler.commit(outputs)
        self.deliver_events()

    def step(self):
        """Schedule a step and commit it, and return it if there was one."""
        if step := self.scheduler.schedule():
            self.commit()
        self.deliver_events()
        return step

    def run(self):
        """Run until nothing moves any more, with every fill succeeding."""
        for _ in range(2000):
            while self.table.in_flight:
                self.commit()
            if not self.step() and not self.fills:
                return
            for fill in list(self.fills):
                self.advance_fill(fill)
        raise AssertionError("the scheduler never came to rest")

    def deliver_events(self):
        for listener, event in self.scheduler.take_events():
            listener(event)

    def check(self, sequence, pages, end, tokens=None):
        """Assert that the pages hold the sequence's tokens, or `tokens`, up to position `end`."""
        tokens = tokens or sequence.tokens
        for position in range(end):
            slot = self.pool[pages[position // PAGE_SIZE]][position % PAGE_SIZE]
            assert slot == (sequence.namespace, tokens[: position + 1])

    # The filler.

    def start(self, fill):
        self.fills[fill] = None

    def cancel(self, fill):
        self.cancelled_fills.add(fill)

    def advance_fill(self, fill):
        """Reserve a fill's pages, or else write and deliver one. A cancelled fill still writes."""
        if self.fills[fill] is None:
            self.scheduler.fills.record_hits(fill, self.num_source_cached_tokens)
            self.fills[fill] = self.scheduler.fills.reserve(fill)
        else:
            self._deliver_page(fill)
        if not self.fills[fill] or fill in self.cancelled_fills:
            self.end_fill(fill)

    def end_fill(self, fill):
        del self.fills[fill]
        self.scheduler.fills.end(fill)

    def _deliver_page(self, fill):
        pages_left = self.fills[fill]
        index = self.cache.num_pages_for(len(fill.tokens)) - len(pages_left)
        start = index * PAGE_SIZE
        end = min(len(fill.tokens), start + PAGE_SIZE)
        page = pages_left.pop(0)
        self._poison(page)
        self._write(fill.sequence, {index: page}, range(start, end), fill.sequence.tokens)
        scoring = fill.scoring.between(start, end) if fill.scoring else None
        scores = expected_scores(fill.tokens, scoring) if scoring else ()
        has_states = self.states and not pages_left and self._read_states(fill)
        delivery = Delivery(
            end=end,
            queue_seconds=0.0,
            transfer_seconds=0.0,
            scores=scores,
            state_end=end if has_states else 0,
        )
        self.scheduler.fills.deliver(fill, delivery)

    def _read_states(self, fill):
        """Write the state pages that a fill wants, from a source that has them all."""
        end = len(fill.tokens)
        offered = range(self.cache.num_pages_for(end))
        pages = self.scheduler.fills.reserve_states(fill, end, offered)
        for index, page in (pages or {}).items():
            self.states.write(page, fill.namespace, list(fill.tokens), index, settled_end=end)
        return pages is not None

    def _run_slice(self, sequence, slice_):
        """Write a slice's slots, check all that it attends to, and return its outputs."""
        if sequence in self.failed_sequences:
            return [Score(0, -1.0)] * len(slice_.output_positions)
        new_tokens = slice_.tokens
        if slice_.carried_from is not None:
            new_tokens = [self._last_outputs[slice_.carried_from].token]
        if sequence.is_cancelled:  # It is not given its token, but the device still computes it.
            sequence.tokens[slice_.start : slice_.end] = new_tokens
        draft_start = slice_.end - slice_.num_draft_tokens
        assert (
            new_tokens[: draft_start - slice_.start] == sequence.tokens[slice_.start : draft_start]
        )
        tokens = sequence.tokens[: slice_.start] + new_tokens
        self._write(sequence, slice_.page_table, range(slice_.start, slice_.end), tokens)
        self.check(sequence, slice_.page_table, slice_.end, tokens)
        if self.states:
            self.states.run(sequence.namespace, slice_, tokens)
        self.num_computed_tokens += len(slice_.tokens)

        outputs = list(expected_scores(sequence.tokens, slice_.scoring)) if slice_.scoring else []
        for position in slice_.sampled_positions:
            outputs.append(Score(next_token(tokens[:position]), -1.0))
        return outputs

    def _write(self, sequence, pages, positions, tokens):
        for position in positions:
            content = (sequence.namespace, tokens[: position + 1])
            self.pool[pages[position // PAGE_SIZE]][position % PAGE_SIZE] = content

    def _poison(self, page):
        self.pool[page] = [None] * PAGE_SIZE
