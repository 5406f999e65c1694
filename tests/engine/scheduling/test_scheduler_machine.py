"""Any interleaving of arrivals, steps, cancellations and faults keeps answers and pages right."""

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from splitserve.decode.speculative.lookups import Ngram
from splitserve.decode.speculative.speculator import Speculator
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.scheduling.sequence import Progress, SequenceStatus
from splitserve.errors import SplitserveError, UnavailableError
from splitserve.prefill.policy import longest_prefix_first
from splitserve.request import Retention, Source, Token
from tests.support.simulation import PAGE, Simulation, expected_output, expected_scores

STEMS = [[], [0] * 4, [0] * 9, [1, 2] * 4]
prompts = st.builds(
    list.__add__, st.sampled_from(STEMS), st.lists(st.integers(0, 2), min_size=1, max_size=5)
)


class Machine(RuleBasedStateMachine):
    @initialize(
        pages=st.integers(6, 12),
        reuse=st.sampled_from([True, True, False]),
        order=st.sampled_from([arrival_order, longest_prefix_first]),
        headroom=st.sampled_from([0, 3]),
        drafts=st.booleans(),
        stages=st.sampled_from([1, 1, 3]),
    )
    def start(self, pages, reuse, order, headroom, drafts, stages):
        drafting = Speculator([Ngram(5)], None, 8, None) if drafts and stages == 1 else None
        self.sim = Simulation(
            pages,
            reuse,
            drafting,
            order=order,
            headroom_tokens=headroom,
            max_running=4,
            stages=stages,
            max_adapters=1,
        )
        self.stalled, self.reported, self.depth = [], set(), max(2, stages)

    @rule(
        prompt=prompts,
        max_tokens=st.sampled_from([None, 1, 4, 10, 10]),
        sources=st.sampled_from([(), ("a",), ("a", "b"), (Source("c", 8),), (Source("c", 4), "a")]),
        salt=st.sampled_from([None, None, "other"]),
        scored_from=st.sampled_from([None, None, 0, 5]),
        program=st.sampled_from([None, None, "a", "b"]),
    )
    def submit(self, prompt, max_tokens, sources, salt, scored_from, program):
        lenders = [each for each in sources if isinstance(each, Source)]
        sources = sources if max_tokens else lenders
        sequence = self.sim.submit(prompt, max_tokens, sources, salt, scored_from)
        sequence.adapter = program or ""
        sequence.retention = program and Retention(program, 0.005)

    @rule(action=st.sampled_from(["a", "b", "flush"]))
    def release_or_flush(self, action):
        self.sim.cache.flush() if action == "flush" else self.sim.table.retainer.release(action)

    @rule(prompt=prompts)
    def lend(self, prompt):
        self.sim.submit(prompt, lend=True)

    @precondition(lambda self: len(self.sim.table.in_flight) < self.depth)
    @rule()
    def schedule(self):
        self.sim.scheduler.schedule()

    @precondition(lambda self: self.sim.table.in_flight)
    @rule()
    def commit(self):
        self.sim.commit()

    @precondition(lambda self: len(self.sim.table.in_flight) < self.depth)
    @rule(count=st.integers(1, 8))
    def overlapped_steps(self, count):
        for _ in range(count):
            step, in_flight = self.sim.scheduler.schedule(), self.sim.table.in_flight
            while in_flight and (not step or len(in_flight) == self.depth):
                self.sim.commit()

    @precondition(lambda self: not self.sim.table.in_flight)
    @rule(count=st.integers(1, 8))
    def whole_steps(self, count):
        for _ in range(count):
            self.sim.step()

    @precondition(lambda self: self.sim.table.in_flight)
    @rule()
    def fail_step(self):
        self.sim.failed |= set(self.sim.table.in_flight[0].slices)
        self.sim.scheduler.fail_step(SplitserveError("injected"))

    @precondition(lambda self: self.sim.events)
    @rule(data=st.data())
    def cancel(self, data):
        self.sim.scheduler.cancel(data.draw(st.sampled_from(list(self.sim.events))))

    @precondition(lambda self: self.sim.fills)
    @rule(data=st.data(), outcome=st.sampled_from(["go", "go", "go", "fail", "stall"]))
    def move_fill(self, data, outcome):
        fill = data.draw(st.sampled_from(list(self.sim.fills)))
        if outcome == "go":
            self.sim.advance_fill(fill)
            return
        if outcome == "stall" and (pages := self.sim.fills[fill]):
            self.sim.cache.quarantine(pages[:2])
            self.stalled.append(pages[:2])
        self.sim.end_fill(fill)

    @precondition(lambda self: self.stalled)
    @rule()
    def stalled_read_lands(self):
        pages = self.stalled.pop(0)
        for page in pages:
            self.sim.pool[page] = ["late"] * PAGE
        self.sim.cache.end_quarantine(pages)

    @invariant()
    def pages_add_up(self):
        counts = self.sim.cache.counts()
        assert counts.free + counts.cached + counts.held + counts.quarantined == counts.total
        assert self.sim.cache.retained <= counts.total // 2
        assert counts.quarantined == sum(map(len, self.stalled))
        assert self.sim.table.pages_in_use or not counts.held

    @invariant()
    def sequences_hold_their_own_context(self):
        assert sum(bool(each.prompt_length) for each in self.sim.table.admitted) <= 4
        assert len({each.adapter for each in self.sim.table.admitted} - {""}) <= 1
        for step in self.sim.table.in_flight:
            assert sum(len(p.scoring.targets) for p in step.slices.values() if p.scoring) <= 2
        for sequence in self.sim.table.admitted:
            assert sequence.computed <= sequence.scheduled <= sequence.length
            self.sim.check(sequence, sequence.pages, sequence.computed)

    @invariant()
    def announced_pages_stay_valid(self):
        self.sim.deliver_events()
        for sequence in self.sim.table.running:
            for event in self.sim.events[sequence]:
                if isinstance(event, Progress):
                    self.sim.check(sequence, event.pages, event.end)
                    scoring = self.sim.scorings[sequence]
                    if scoring := scoring and scoring.between(0, event.end):
                        assert event.scores == expected_scores(sequence.tokens, scoring)

    @invariant()
    def the_changes_add_up_to_the_cache(self):
        for name, present in self.sim.cache.take_changes().items():
            (self.reported.add if present else self.reported.discard)(name)
        assert self.reported == set(self.sim.cache.page_hashes())

    @invariant()
    def only_leaves_are_evicted(self):
        for sequence in self.sim.events:
            present = [bool(self.sim.cache.depth([name])) for name in sequence.page_hashes]
            assert present == sorted(present, reverse=True)

    def teardown(self):
        if not hasattr(self, "sim"):
            return
        while self.stalled:
            self.stalled_read_lands()
        for sequence in self.sim.events:
            if sequence.params is None:
                self.sim.scheduler.cancel(sequence)
        self.sim.run()
        for sequence, events in self.sim.events.items():
            assert sequence.status is SequenceStatus.DONE
            assert not any(map(self.sim.cache.producer, sequence.page_hashes))
            if sequence.params:
                self.check_answer(sequence, events)
        assert self.sim.cache.available() == self.sim.cache.total

    def check_answer(self, sequence, events):
        prompt, output = sequence.tokens[: sequence.prompt_length], self.sim.output(sequence)
        assert output == expected_output(prompt, len(output))
        refused = events and isinstance(events[-1], UnavailableError)
        if not (sequence.abandoned or refused or sequence in self.sim.failed):
            assert len(output) == sequence.params.max_tokens
        if output and (scoring := self.sim.scorings[sequence]):
            assert events[0].prompt_scores == expected_scores(prompt, scoring)
        for token in (event for event in events if isinstance(event, Token)):
            assert token.trace.cached + token.trace.computed == len(prompt)
            assert token.trace.computed >= 1


TestMachine = Machine.TestCase
# Shrinking a failure takes minutes: drop `phases` to get it.
TestMachine.settings = settings(max_examples=300, stateful_step_count=60, phases=[Phase.generate])
