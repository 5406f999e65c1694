"""Any interleaving of arrivals, steps, cancellations and faults keeps answers and pages right.

It also starts work whenever it can.
"""

from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from splitserve.decode.speculative.lookups import NgramLookup
from splitserve.decode.speculative.speculator import Speculator
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.scheduling.sequence import Progress, SequenceStatus
from splitserve.engine.scheduling.state_tracker import UNPROMISED_SHARE
from splitserve.errors import SplitserveError, UnavailableError
from splitserve.prefill.policy import longest_prefix_first
from splitserve.request import Retention, Source, Token
from tests.support.simulated_states import RECURRENT, WINDOW, SimulatedStates
from tests.support.simulation import PAGE_SIZE, Simulation, expected_output, expected_scores

STEMS = [[], [0] * 4, [0] * 9, [1, 2] * 4]
prompts = st.builds(
    list.__add__, st.sampled_from(STEMS), st.lists(st.integers(0, 2), min_size=1, max_size=5)
)


class Machine(RuleBasedStateMachine):
    """Each rule is something that can happen to a scheduler, and each invariant must survive it."""

    state_rule = None

    @initialize(
        num_pages=st.integers(6, 12) | st.just(40),
        reuse=st.sampled_from([True, True, False]),
        order=st.sampled_from([arrival_order, longest_prefix_first]),
        headroom=st.sampled_from([0, 3]),
        drafts=st.booleans(),
        num_stages=st.sampled_from([1, 1, 3]),
        max_running=st.sampled_from([1, 2, 4]),
        num_state_pages=st.sampled_from([5, 7, 12, 60]),
        has_tenants=st.booleans(),
    )
    def start(
        self,
        num_pages,
        reuse,
        order,
        headroom,
        drafts,
        num_stages,
        max_running,
        num_state_pages,
        has_tenants,
    ):
        self.tenant_of_job = {None: "light", "x": "heavy", "y": "heavy"} if has_tenants else {}
        self.max_running = max_running
        proposer = None
        if drafts and num_stages == 1:
            proposer = Speculator(
                [NgramLookup(5)], model_drafter=None, max_rows=8, target_cost=None
            )
        self.sim = Simulation(
            num_pages,
            reuse=reuse,
            proposer=proposer,
            states=self.state_rule and SimulatedStates(self.state_rule, num_state_pages, reuse),
            order=order,
            headroom_tokens=headroom,
            max_running=max_running,
            num_stages=num_stages,
            max_adapters=1,
            lends_cores=True,
        )
        self.stalled = []  # the quarantined pages of each read that has timed out
        self.reported_hashes = set()
        self.max_steps_in_flight = max(2, num_stages)

    @rule(
        prompt=prompts,
        max_tokens=st.sampled_from([None, 1, 4, 10, 10]),
        sources=st.sampled_from([(), ("a",), ("a", "b"), (Source("c", 8),), (Source("c", 4), "a")]),
        salt=st.sampled_from([None, None, "other"]),
        scored_from=st.sampled_from([None, None, 0, 5]),
        program=st.sampled_from([None, None, "a", "b"]),
        job=st.sampled_from([None, "x", "x", "y"]),
    )
    def submit(self, prompt, max_tokens, sources, salt, scored_from, program, job):
        if not max_tokens:  # A prefill worker fetches only what other workers have cached.
            sources = [source for source in sources if isinstance(source, Source)]
        sequence = self.sim.submit(
            prompt,
            max_tokens,
            sources=sources,
            salt=salt,
            scored_from=scored_from,
            job=job,
            tenant=self.tenant_of_job.get(job, ""),
        )
        sequence.adapter = program or ""
        sequence.retention = Retention(program, 0.005) if program else None

    @rule(prompt=prompts, max_tokens=st.sampled_from([None, 10]), job=st.sampled_from("xy"))
    def submit_large_job(self, prompt, max_tokens, job):
        for first_token in range(4):
            self.sim.submit(
                [first_token, *prompt], max_tokens, job=job, tenant=self.tenant_of_job.get(job, "")
            )

    @rule(action=st.sampled_from(["a", "b", "flush"]))
    def release_or_flush(self, action):
        if action == "flush":
            self.sim.scheduler.flush()
        else:
            self.sim.table.retention.release(action)

    @rule(prompt=prompts)
    def lease_cached(self, prompt):
        self.sim.submit(prompt, cached_only=True)

    @precondition(lambda self: len(self.sim.table.in_flight) < self.max_steps_in_flight)
    @rule()
    def schedule(self):
        self.sim.scheduler.schedule()

    @precondition(lambda self: self.sim.table.in_flight)
    @rule()
    def commit(self):
        self.sim.commit()

    @precondition(lambda self: len(self.sim.table.in_flight) < self.max_steps_in_flight)
    @rule(count=st.integers(1, 8))
    def overlapped_steps(self, count):
        for _ in range(count):
            step = self.sim.scheduler.schedule()
            in_flight = self.sim.table.in_flight
            while in_flight and (not step or len(in_flight) == self.max_steps_in_flight):
                self.sim.commit()

    @precondition(lambda self: not self.sim.table.in_flight)
    @rule(count=st.integers(1, 8))
    def whole_steps(self, count):
        for _ in range(count):
            self.sim.step()

    @precondition(lambda self: not self.sim.table.in_flight)
    @rule()
    def work_starts_when_it_can(self):
        """A tiny request needs only a page and a place. Fills and larger jobs must yield places."""
        sim = self.sim
        sim.step()
        live = [*sim.table.waiting, *sim.table.admitted]
        tiny = sim.submit([0], 1, tenant=f"new at {sim.now}" if self.tenant_of_job else "")
        step = sim.scheduler.schedule()
        # Whoever is ahead may want the same pages, or an adapter slot, and is then waited for.
        blockers = [
            other for other in sim.table.waiting if other.adapter or not self.surely_fits(other)
        ]
        jobs = {other.tenant or other.job for other in live if self.is_computing(other)}
        if not blockers and len(jobs) < self.max_running and self.has_spare_state_pages():
            assert tiny.status is SequenceStatus.RUNNING
            assert step
        if step:
            sim.commit()

    def has_spare_state_pages(self):
        if not self.state_rule:
            return True
        pool = self.sim.table.states.pool
        num_wanted = len(self.sim.table.waiting) * self.state_rule.max_quota
        return pool.num_unclaimed >= num_wanted + UNPROMISED_SHARE * pool.capacity

    def is_computing(self, sequence):
        is_ready_lease = not sequence.params and sequence.num_computed_tokens == len(
            sequence.tokens
        )
        return sequence.status is SequenceStatus.RUNNING and not is_ready_lease

    def surely_fits(self, sequence):
        """Return whether the pool has a sequence's pages, besides all that others may take."""
        cache = self.sim.cache
        num_pages = sum(
            cache.num_pages_for(len(other.tokens) + 3) - len(other.page_table)
            for other in (sequence, *self.sim.table.admitted)
        )
        return num_pages <= cache.num_available_pages()

    @precondition(lambda self: self.sim.table.in_flight)
    @rule()
    def fail_step(self):
        self.sim.failed_sequences |= set(self.sim.table.in_flight[0].slices)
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
        pages = self.sim.fills[fill]
        if outcome == "stall" and pages:
            self.sim.cache.quarantine(pages[:2])
            self.stalled.append(pages[:2])
        self.sim.end_fill(fill)

    @precondition(lambda self: self.stalled)
    @rule()
    def stalled_read_lands(self):
        pages = self.stalled.pop(0)
        for page in pages:
            self.sim.pool[page] = ["late"] * PAGE_SIZE
        self.sim.cache.end_quarantine(pages)

    @invariant()
    def pages_add_up(self):
        counts = self.sim.cache.counts()
        assert counts.free + counts.cached + counts.held + counts.quarantined == counts.total
        assert self.sim.cache.num_retained_pages <= counts.total // 2
        assert counts.quarantined == sum(map(len, self.stalled))
        assert self.sim.table.may_hold_pages or not counts.held

    @invariant()
    def state_pages_add_up(self):
        pool = self.sim.table.states.pool
        counts = pool.counts()
        assert counts.free + counts.cached + counts.held == counts.total
        assert self.sim.table.may_hold_pages or pool.num_unclaimed == counts.total
        assert pool.num_unclaimed >= 0

    @invariant()
    def snapshots_are_what_their_hashes_say(self):
        if self.sim.states:
            for sequence in self.sim.events:
                self.sim.states.check_snapshots(sequence)

    @invariant()
    def sequences_hold_their_own_context(self):
        admitted = self.sim.table.admitted
        assert len({sequence.adapter for sequence in admitted} - {""}) <= 1
        for step in self.sim.table.in_flight:
            assert len(step.slices) <= self.max_running
            scorings = [slice_.scoring for slice_ in step.slices.values() if slice_.scoring]
            assert sum(len(scoring.targets) for scoring in scorings) <= 2
        for sequence in admitted:
            assert sequence.num_computed_tokens <= sequence.num_scheduled_tokens
            assert sequence.num_scheduled_tokens <= sequence.expected_length
            self.sim.check(sequence, sequence.page_table, sequence.num_computed_tokens)

    @invariant()
    def announced_pages_stay_valid(self):
        self.sim.deliver_events()
        for sequence in self.sim.table.running:
            for event in self.sim.events[sequence]:
                if isinstance(event, Progress):
                    self.sim.check(sequence, event.pages, event.end)
                    if self.sim.states and event.end == len(sequence.tokens) > 0:
                        self.sim.states.check_lease(sequence, event)
                    scoring = self.sim.scorings[sequence]
                    announced = scoring.between(0, event.end) if scoring else None
                    if announced:
                        assert event.scores == expected_scores(sequence.tokens, announced)

    @invariant()
    def the_changes_add_up_to_the_cache(self):
        for page_hash, present in self.sim.cache.take_changes().items():
            if present:
                self.reported_hashes.add(page_hash)
            else:
                self.reported_hashes.discard(page_hash)
        assert self.reported_hashes == set(self.sim.cache.page_hashes())

    @invariant()
    def only_leaves_are_evicted(self):
        for sequence in self.sim.events:
            present = [
                bool(self.sim.cache.num_matched_pages([page_hash]))
                for page_hash in sequence.page_hashes
            ]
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
            assert not any(map(self.sim.table.states.producer, sequence.page_hashes))
            if sequence.params:
                self.check_answer(sequence, events)
        assert self.sim.cache.num_available_pages() == self.sim.cache.num_pages

    def check_answer(self, sequence, events):
        prompt = sequence.tokens[: sequence.prompt_length]
        output = self.sim.output(sequence)
        assert output == expected_output(prompt, len(output))
        refused = events and isinstance(events[-1], UnavailableError)
        if not (sequence.is_cancelled or refused or sequence in self.sim.failed_sequences):
            assert len(output) == sequence.params.max_tokens
        scoring = self.sim.scorings[sequence]
        if output and scoring:
            assert events[0].prompt_scores == expected_scores(prompt, scoring)
        for token in (event for event in events if isinstance(event, Token)):
            assert token.trace.cached + token.trace.computed == len(prompt)
            assert token.trace.computed >= 1


class RecurrentMachine(Machine):
    state_rule = RECURRENT


class WindowMachine(Machine):
    state_rule = WINDOW


TestMachine = Machine.TestCase
TestRecurrentMachine = RecurrentMachine.TestCase
TestWindowMachine = WindowMachine.TestCase
for case in (TestMachine, TestRecurrentMachine, TestWindowMachine):
    # Shrinking a failure takes minutes: drop `phases` to get it.
    case.settings = settings(max_examples=200, stateful_step_count=60, phases=[Phase.generate])
del case  # pytest would collect it once more.
