"""Measure the GPU back end against this GPU's own ceilings, and beside transformers.

    python -m benchmarks.gpu [--rehearse]

The model has the shape of Llama-3-8B, and random weights. The checks cover decode and prefill
speed, the GPU's idle time between steps, and the time that a KV transfer adds to the first token.

Every check runs and reports, even after another has failed. The exit status is 1 if any failed
or missed its target. `--rehearse` runs a toy shape on the CPU, to test this script: its figures
mean nothing.
"""

import argparse
import asyncio
import gc
import math
import random
import statistics
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import torch
import transformers

from splitserve.config import GPU_DEFAULTS, WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.scheduling.policy import arrival_order
from splitserve.engine.scheduling.sequence import Event
from splitserve.engine.startup.loading import LoadedModel, load_model
from splitserve.request import Request, SamplingParams, Token

LLAMA_3_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
}
TOY = {
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "vocab_size": 256,
}
SHORT_PROMPT = 128
LONG_PROMPT = 4096
DECODE_STEPS = 64
POOL_TOKENS = 32768
BYTES_PER_WEIGHT = 2
MIN_IDLE_GAP_MICROSECONDS = 20  # The gaps between the kernels of one graph are far shorter.


class Figure(NamedTuple):
    """A measured value, and the bounds of its target if it has one."""

    name: str
    value: float
    unit: str
    at_least: float = 0
    below: float = math.inf

    @property
    def meets_target(self) -> bool:
        return self.at_least <= self.value < self.below

    def __str__(self) -> str:
        target = ""
        if self.at_least:
            target += f" (target: {self.at_least} or more)"
        if self.below < math.inf:
            target += f" (target: under {self.below})"
        verdict = ""
        if target:
            verdict = "met" if self.meets_target else "MISSED"
        return f"{verdict:7} {self.name}: {self.value:.1f} {self.unit}{target}"


def random_prompt(length: int) -> list[int]:
    """Return token ids that are within even the toy's vocabulary."""
    return random.choices(range(TOY["vocab_size"]), k=length)


def greedy_request(prompt_length: int, max_tokens: int) -> Request:
    """Return a request with a random prompt, which runs until `max_tokens`."""
    params = SamplingParams(
        max_tokens=max_tokens, temperature=0.0, top_p=1.0, top_k=0, seed=0, end_tokens=frozenset()
    )
    return Request(prompt=tuple(random_prompt(prompt_length)), namespace=b"", params=params)


@dataclass
class Bench:
    """The checks, each of which yields its figures, and the measurements that they share."""

    folder: str
    device: str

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
        config = WorkerConfig(
            self.folder,
            load_format="dummy",
            device=self.device,
            max_total_tokens=POOL_TOKENS,
            **GPU_DEFAULTS,
        )
        return load_model(config)

    def free_memory(self) -> None:
        """Drop the cached model, so that another one fits on the device."""
        vars(self).pop("model", None)
        gc.collect()
        torch.cuda.empty_cache()

    def token_times(self, batch_size: int, prompt_length: int, num_tokens: int) -> list[float]:
        """Run a batch in the real engine. Return its start, and its last request's token times."""

        async def run() -> list[float]:
            engine = self.model.create_engine(decode_policy(self.model.config, arrival_order))
            times = [time.perf_counter()]
            done = asyncio.get_running_loop().create_future()

            def listen(event: Event) -> None:
                times.append(time.perf_counter())
                if not isinstance(event, Token):
                    done.set_exception(RuntimeError(event))
                elif event.finish:
                    done.set_result(None)

            # The others outlast the timed request, so that the batch is full at each of its steps.
            for _ in range(batch_size - 1):
                engine.submit(greedy_request(prompt_length, 4 * num_tokens), lambda event: None)
            engine.submit(greedy_request(prompt_length, num_tokens), listen)
            task = asyncio.create_task(engine.run())
            await asyncio.wait([task, done], return_when=asyncio.FIRST_COMPLETED)
            task.cancel()
            done.result()
            return times

        return asyncio.run(run())

    def step_seconds(self, batch_size: int) -> float:
        """Return the mean time of a decode step, from the second token on."""
        times = self.token_times(batch_size, SHORT_PROMPT, DECODE_STEPS)[2:]
        return (times[-1] - times[0]) / (len(times) - 1)

    def ceilings(self) -> Iterator[Figure]:
        yield Figure("memory read", self.bandwidth / 1e9, "GB/s")
        yield Figure("bf16 matmul", self.matmul_rate / 1e12, "TFLOP/s")

    def decode(self) -> Iterator[Figure]:
        """Compare the bytes that a decode step must read with the memory's bandwidth."""
        spec = self.model.spec
        embedding_parameters = (
            spec.vocab_size * spec.hidden_size
        )  # A step reads only a few of these.
        weight_bytes = BYTES_PER_WEIGHT * (spec.num_parameters - embedding_parameters)
        mean_context = SHORT_PROMPT + DECODE_STEPS / 2
        context_bytes = mean_context * self.model.pool[0].nbytes / self.model.config.page_size
        for batch_size, target in ((1, 80), (64, 70)):
            seconds = self.step_seconds(batch_size)
            percent = 100 * (weight_bytes + batch_size * context_bytes) / seconds / self.bandwidth
            name = f"decode, batch {batch_size}"
            yield Figure(name, batch_size / seconds, "tokens/s")
            yield Figure(name, percent, "% of memory read", at_least=target)

    def prefill(self) -> Iterator[Figure]:
        """Compare the arithmetic of a long prompt with the rate of a plain product."""
        spec = self.model.spec
        runs = [self.token_times(1, LONG_PROMPT, num_tokens=1) for _ in range(4)]
        seconds = statistics.median(end - start for start, end in runs[1:])
        # Multiply-adds for each token. The embedding and the output head take almost none.
        in_layers = spec.num_parameters - 2 * spec.vocab_size * spec.hidden_size
        in_attention = spec.num_layers * spec.num_heads * spec.head_dim * LONG_PROMPT
        flops = 2 * LONG_PROMPT * (in_layers + in_attention)
        percent = 100 * flops / seconds / self.matmul_rate
        yield Figure("prefill", LONG_PROMPT / seconds, "tokens/s")
        yield Figure("prefill", percent, "% of matmul", at_least=65)

    def idle(self) -> Iterator[Figure]:
        """Measure the share of decoding time in which the GPU waits for the host."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.token_times(batch_size=16, prompt_length=1, num_tokens=DECODE_STEPS)
        spans = sorted(
            (event.time_range.start, event.time_range.end)
            for event in profile.events()
            if event.device_type == torch.autograd.DeviceType.CUDA
        )
        spans = spans[len(spans) // 4 :]  # The first quarter is a warm-up.
        gaps = (next_start - end for (_, end), (next_start, _) in pairwise(spans))
        idle_time = sum(gap for gap in gaps if gap > MIN_IDLE_GAP_MICROSECONDS)
        first_start, _ = spans[0]
        _, last_end = spans[-1]
        percent = 100 * idle_time / (last_end - first_start)
        yield Figure("idle between steps, batch 16", percent, "%", below=5)

    def beside_transformers(self) -> Iterator[Figure]:
        """Measure decode and prefill in transformers, with the same shape of model."""
        self.free_memory()
        with torch.device(self.device):
            config = transformers.AutoConfig.from_pretrained(self.folder)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

        def generate_seconds(batch_size: int, prompt_length: int, num_tokens: int) -> float:
            ids = torch.tensor([random_prompt(prompt_length)] * batch_size, device=self.device)

            def generate() -> None:
                model.generate(
                    ids,
                    attention_mask=torch.ones_like(ids),
                    pad_token_id=0,
                    min_new_tokens=num_tokens,
                    max_new_tokens=num_tokens,
                    do_sample=False,
                )

            return self.median_seconds(generate, num_rounds=2)

        for batch_size in (1, 64):
            with_decode = generate_seconds(batch_size, SHORT_PROMPT, num_tokens=DECODE_STEPS + 1)
            prefill_only = generate_seconds(batch_size, SHORT_PROMPT, num_tokens=1)
            step = (with_decode - prefill_only) / DECODE_STEPS
            yield Figure(f"transformers decode, batch {batch_size}", batch_size / step, "tokens/s")
        seconds = generate_seconds(1, LONG_PROMPT, num_tokens=1)
        yield Figure("transformers prefill", LONG_PROMPT / seconds, "tokens/s")

    def transfer(self) -> Iterator[Figure]:
        """Measure what moving a long prompt's pages adds to its first token, in a split server."""
        from tests.support.servers import Server  # Only this check needs the gateway's packages.

        self.free_memory()
        flags = "--load-format", "dummy", "--device", self.device, "--max-total-tokens", POOL_TOKENS
        with Server(self.folder, *flags, "--max-running-requests", 8) as server:
            client = server.client
            results = [client.generate(random_prompt(LONG_PROMPT), max_tokens=1) for _ in range(6)]
        traces = [result.finish.trace for result in results[1:]]
        if any(trace.transferred != LONG_PROMPT - 1 for trace in traces):
            raise RuntimeError("the prompt was not transferred")
        percent = statistics.median(
            100 * trace.transfer_ms / (trace.queue_ms + trace.prefill_ms) for trace in traces
        )
        yield Figure("transfer, 4k prompt", percent, "% added to the first token", below=5)


def run_check(check: Callable[[], Iterator[Figure]]) -> bool:
    """Print a check's figures or its error, and return whether it met all its targets."""
    try:
        figures = list(check())
    except Exception:
        print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
        return False
    for figure in figures:
        print(figure, flush=True)
    return all(figure.meets_target for figure in figures)


def main() -> None:
    """Run every check."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="run a toy shape on the CPU")
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    print("a rehearsal on the CPU" if rehearse else torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as folder:
        shape = TOY if rehearse else LLAMA_3_8B
        transformers.LlamaConfig(max_position_embeddings=8192, **shape).save_pretrained(folder)
        bench = Bench(folder, device="cpu" if rehearse else "cuda")
        checks = [bench.ceilings, bench.decode, bench.prefill]
        if not rehearse:
            checks.append(bench.idle)
        checks += [bench.beside_transformers, bench.transfer]
        results = [run_check(check) for check in checks]
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
