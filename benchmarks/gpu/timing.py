"""Loads a model with random weights, and times it in the real engine."""

import asyncio
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from splitserve.config import GPU_DEFAULTS, WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.scheduling.sequence import Event
from splitserve.engine.startup.loading import LoadedModel, load_model
from splitserve.request import Request, SamplingParams, Token

SHORT_PROMPT = 128
DECODE_STEPS = 64
POOL_TOKENS = 131072
MIN_VOCAB_SIZE = 256

GREEDY = SamplingParams(
    max_tokens=1, temperature=0.0, top_p=1.0, top_k=0, seed=0, end_tokens=frozenset()
)
TOP_P = replace(GREEDY, temperature=0.6, top_p=0.9)  # Llama 3's defaults
TOP_K = replace(GREEDY, temperature=0.6, top_p=0.95, top_k=20)  # Qwen3's


def random_prompt(length: int) -> list[int]:
    """Return token ids that are within even a toy's vocabulary."""
    return random.choices(range(MIN_VOCAB_SIZE), k=length)


@dataclass
class Bench:
    """One model on one device. `settings` are fields of its `WorkerConfig`."""

    folder: str
    device: str
    settings: dict[str, Any] = field(default_factory=dict)

    def median_seconds(self, work: Callable[[], object], num_rounds: int = 5) -> float:
        """Time `work` to its end on the device, after one run to warm up."""
        times = []
        for _ in range(num_rounds + 1):
            began = time.perf_counter()
            work()
            if self.device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    @cached_property
    def bandwidth(self) -> float:
        """The bytes per second that the device reads from its memory."""
        size = 2**30 if self.device == "cuda" else 2**20
        data = torch.ones(size, device=self.device)
        return data.nbytes / self.median_seconds(data.sum)

    @cached_property
    def matmul_rate(self) -> float:
        """The floating-point operations per second of a large bfloat16 product."""
        size = 8192 if self.device == "cuda" else 64
        num_products = 20
        matrix = torch.randn(size, size, device=self.device, dtype=torch.bfloat16)
        seconds = self.median_seconds(lambda: [matrix @ matrix.T for _ in range(num_products)])
        return num_products * 2 * size**3 / seconds

    @cached_property
    def model(self) -> LoadedModel:
        """The model. Loading it logs the attention back end that is then timed."""
        config = WorkerConfig(
            self.folder,
            load_format="dummy",
            device=self.device,
            max_total_tokens=POOL_TOKENS,
            **GPU_DEFAULTS,
            **self.settings,
        )
        return load_model(config)

    def token_times(
        self, batch_size: int, prompt_length: int, params: SamplingParams
    ) -> list[float]:
        """Run a batch in the real engine. Return its start, and its last request's token times."""

        def request(max_tokens: int) -> Request:
            own_params = replace(params, max_tokens=max_tokens, seed=random.getrandbits(64))
            return Request(tuple(random_prompt(prompt_length)), namespace=b"", params=own_params)

        async def run() -> list[float]:
            engine = self.model.create_engine(decode_policy(self.model.config, arrival_order))
            times: list[float] = []
            done = asyncio.get_running_loop().create_future()

            def listen(event: Event) -> None:
                times.append(time.perf_counter())
                if not isinstance(event, Token):
                    done.set_exception(RuntimeError(event))
                elif event.finish:
                    done.set_result(None)

            # The others outlast the timed request, so that the batch is full at each of its steps.
            for _ in range(batch_size - 1):
                engine.submit(request(4 * params.max_tokens), lambda event: None)
            engine.submit(request(params.max_tokens), listen)
            times.append(time.perf_counter())
            task = asyncio.create_task(engine.run())
            await asyncio.wait([task, done], return_when=asyncio.FIRST_COMPLETED)
            if task.done():
                task.result()
            task.cancel()
            done.result()
            return times

        times = asyncio.run(run())
        self.model.executor.drain()
        return times

    def step_seconds(self, batch_size: int, params: SamplingParams = TOP_P) -> float:
        """Return the mean time of a decode step, from the second token on."""
        params = replace(params, max_tokens=DECODE_STEPS)
        times = self.token_times(batch_size, SHORT_PROMPT, params)[2:]
        return (times[-1] - times[0]) / (len(times) - 1)

    def prefill_seconds(self, prompt_length: int) -> float:
        """Return the median time to the first token of a prompt that is alone."""
        runs = [self.token_times(1, prompt_length, GREEDY) for _ in range(4)]
        return statistics.median(end - start for start, end in runs[1:])
