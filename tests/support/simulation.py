"""The real scheduler and cache, over a pool whose slots hold the prefix that they stand for."""

import random

from splitserve.common import page_hash
from splitserve.engine.scheduling.fill import Delivery
from splitserve.engine.scheduling.policy import Policy, arrival_order
from splitserve.engine.scheduling.radix_cache import RadixCache
from splitserve.engine.scheduling.scheduler import Scheduler
from splitserve.engine.scheduling.sequence import Sequence
from splitserve.request import Request, SamplingParams, Score, Scoring, Source, Token

PAGE = 4


def next_token(context):
    return random.Random(repr(tuple(context))).randrange(3)


def score(context, token):
    return Score(token, -random.Random(repr(tuple(context))).random())


def expected_scores(tokens, scoring):
    return tuple(
        score(tokens[: at + 1], token) for at, token in enumerate(scoring.targets, scoring.start)
    )


def expected_output(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class Simulation:
    def __init__(self, pages, reuse=True, drafting=None, **policy):
        self.now = 0.0
        self.pool = [[None] * PAGE for _ in range(pages)]
        self.cache = RadixCache(pages, PAGE, reuse=reuse, on_discard=self._poison)
        settings = {
            "order": arrival_order,
            "max_running": 8,
            "prompt_budget": 6,
            "prompt_budget_beside_streams": 3,
            "score_budget": 2,
            "headroom_tokens": 0,
            "min_fill_tokens": 2,
        }
        self.scheduler = Scheduler(
            self.cache, Policy(**settings | policy), self, lambda: self.now, drafting
        )
        self.table = self.scheduler.table
        self.events, self.scorings = {}, {}
        self.fills = {}  # to the pages that each may still write, once reserved
        self.cancelled_fills = set()
        self.failed = set()  # sequences of a step that wrote nothing
        self.computed = self.source_cached = 0

    def submit(self, prompt, max_tokens=None, sources=(), salt=None, scored_from=None, lend=False):
        params = max_tokens and SamplingParams(max_tokens, 0.0, 1.0, 0, 0, frozenset())
        whole, events = Scoring(0, tuple(prompt[1:]), 0), []
        scoring = None if scored_from is None else whole.between(scored_from, len(prompt))
        request = Request(tuple(prompt), page_hash.namespace(salt), params, scoring=scoring)
        self.now += 0.001
        sources = [each if isinstance(each, Source) else Source(each) for each in sources]
        sequence = Sequence(request, events.append, sources, [], PAGE, self.now)
        self.events[sequence], self.scorings[sequence] = events, scoring
        (self.scheduler.lend if lend else self.scheduler.add)(sequence)
        return sequence

    def output(self, sequence):
        return [event.id for event in self.events[sequence] if isinstance(event, Token)]

    def commit(self):
        """Run the oldest step now, as late as a device could, checking every slot it reads."""
        samples = []
        for sequence, part in self.table.in_flight[0].slices.items():
            if sequence in self.failed:
                samples += [Score(0, -1.0)] * len(part.output_positions)
                continue
            tokens = part.tokens if part.carry is None else [self._samples[part.carry].token]
            if sequence.abandoned:  # It is not told its token, but the device still runs it.
                sequence.tokens[part.start : part.end] = tokens
            own = part.end - part.drafted
            assert tokens[: own - part.start] == sequence.tokens[part.start : own]
            text = sequence.tokens[: part.start] + tokens
            self._write(sequence, part.pages, part.start, part.end, text)
            self.check(sequence, part.pages, part.end, text)
            self.computed += len(part.tokens)
            if part.scoring:
                samples += expected_scores(sequence.tokens, part.scoring)
            samples += [Score(next_token(text[:end]), -1.0) for end in part.lengths_at_samples]
        self._samples = samples
        self.scheduler.commit(samples)
        self.deliver_events()

    def step(self):
        if step := self.scheduler.schedule():
            self.commit()
        self.deliver_events()
        return step

    def run(self):
        """Until nothing moves any more, with every fill succeeding."""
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

    def check(self, sequence, pages, end, text=None):
        for position in range(end):
            slot = self.pool[pages[position // PAGE]][position % PAGE]
            assert slot == (sequence.namespace, (text or sequence.tokens)[: position + 1])

    # The filler.

    def start(self, fill):
        self.fills[fill] = None

    def cancel(self, fill):
        self.cancelled_fills.add(fill)

    def advance_fill(self, fill):
        """Reserve, or else write and deliver one page. A cancelled fill still writes."""
        pages = self.fills[fill]
        if pages is None:
            pages = self.fills[fill] = self.scheduler.fills.reserve(fill, self.source_cached)
        else:
            index = self.cache.pages_for(len(fill.tokens)) - len(pages)
            end = min(len(fill.tokens), (index + 1) * PAGE)
            self._poison(pages[0])
            self._write(fill.sequence, {index: pages.pop(0)}, index * PAGE, end)
            scoring = fill.scoring and fill.scoring.between(index * PAGE, end)
            scores = expected_scores(fill.tokens, scoring) if scoring else ()
            self.scheduler.fills.deliver(fill, Delivery(end, 0.0, 0.0, scores))
        if not pages or fill in self.cancelled_fills:
            self.end_fill(fill)

    def end_fill(self, fill):
        del self.fills[fill]
        self.scheduler.fills.end(fill)

    def _write(self, sequence, pages, start, end, text=None):
        for position in range(start, end):
            content = sequence.namespace, (text or sequence.tokens)[: position + 1]
            self.pool[pages[position // PAGE]][position % PAGE] = content

    def _poison(self, page):
        self.pool[page] = [None] * PAGE
