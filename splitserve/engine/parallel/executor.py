"""Runs each step on all ranks: rank 0 sends it to the others, which run it on their shards."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NoReturn

from splitserve.engine.executor import Output, PendingStep
from splitserve.engine.parallel.process_group import ProcessGroup
from splitserve.engine.runner import LaunchedStep, ModelRunner
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import StepInputs
from splitserve.kernels.samples import NO_SAMPLES


@dataclass(frozen=True)
class _PipelinedStep:
    """A `PendingStep` that is in the earlier stages of a pipeline.

    Rank 0 is in the last stage, and runs its part only when the step is waited for.
    """

    launch_last_stage: Callable[[], LaunchedStep]

    def is_done(self) -> bool:
        return False

    def wait(self) -> list[Output]:
        return self.launch_last_stage().wait()


class DistributedExecutor:
    """The `Executor` of a worker with several ranks. Only rank 0 uses it."""

    def __init__(self, runner: ModelRunner, process_group: ProcessGroup, program: int = 0) -> None:
        """`program` is the place of `runner` in the list that each follower has."""
        self.limits = runner.limits
        self._runner = runner
        self._program = program
        self._process_group = process_group
        num_stages = process_group.shard.pp_size
        self._is_pipelined = num_stages > 1
        self.max_steps_in_flight = num_stages if self._is_pipelined else runner.max_steps_in_flight

    def launch(self, slices: Collection[Slice]) -> PendingStep:
        """Send a step to the other ranks, and start rank 0's part of it.

        In a pipeline, rank 0 is in the last stage, so its part starts only when the step is waited
        for.
        """
        inputs = self._runner.inputs_of(slices)
        self._runner.limits.check(inputs.batch)  # A fault after this point ends the worker.
        with self._process_group.fatal_on_error():
            self._process_group.send_step(self._program, inputs)
        if self._is_pipelined:
            return _PipelinedStep(partial(self._launch_here, slices, inputs))
        return self._launch_here(slices, inputs)

    def drain(self) -> None:
        """Wait for all the work that this rank has started."""
        self._runner.drain()

    def _launch_here(self, slices: Collection[Slice], inputs: StepInputs) -> LaunchedStep:
        with self._process_group.fatal_on_error():
            sampled = self._runner.last_samples.tokens
            self._process_group.share_carried_tokens(inputs.batch, sampled)
            return self._runner.launch(slices, inputs)


def follow(runners: Sequence[ModelRunner], process_group: ProcessGroup) -> NoReturn:
    """Run this rank's shard of each step that rank 0 sends, until the process ends."""
    last_fence = runners[0].kernels.fence(NO_SAMPLES)
    while True:
        with process_group.fatal_on_error():
            program, inputs = process_group.receive_step()
            runner = runners[program]
            runner.forward(inputs, process_group.share_carried_tokens(inputs.batch, None))
            fence = runner.kernels.fence(NO_SAMPLES)
            last_fence.wait()  # The next step will reuse that step's buffers on the host.
            last_fence = fence
