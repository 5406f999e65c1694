"""The GPU path against this GPU's own ceilings and beside transformers, on random weights.

Every check runs and reports, even after another has failed. The exit status is 1 if any failed
or missed its target. `--rehearse` runs a toy shape on the CPU, to test this script: its figures
mean nothing.
"""

import argparse
import asyncio
import gc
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
SHORT_PROMPT, LONG_PROMPT, STEPS = 128, 4096, 64


class Figure(NamedTuple):
    name: str
    value: float
    unit: str
    at_least: float = 0
    below: float = float("inf")


@dataclass
class Bench:
    folder: str
    device: str

    def seconds(self, work: Callable[[], object], rounds: int = 5) -> float:
        """The median, after one run to warm up."""
        times = []
        for _ in range(rounds + 1):
            began = time.perf_counter()
            work()
            if self.device == "cuda":
                torch.cuda.synchronize()
            times.append(time.perf_counter() - began)
        return statistics.median(times[1:])

    @cached_property
    def bandwidth(self) -> float:
        data = torch.ones(1 << (30 if self.device == "cuda" else 20), device=self.device)
        return data.nbytes / self.seconds(data.sum)

    @cached_property
    def matmul_rate(self) -> float:
        size = 8192 if self.device == "cuda" else 64
        a = torch.randn(size, size, device=self.device, dtype=torch.bfloat16)
        return 20 * 2 * size**3 / self.seconds(lambda: [a @ a.T for _ in range(20)])

    @cached_property
    def model(self) -> LoadedModel:
        settings = {"load_format": "dummy", "device": self.device, "max_total_tokens": 32768}
        return load_model(WorkerConfig(self.folder, **settings, **GPU_DEFAULTS))

    def token_times(self, batch: int, prompt: int, steps: int) -> list[float]:
        """When each token of the last request arrives, through the real engine loop."""

        async def run() -> list[float]:
            engine = self.model.engine(decode_policy(self.model.config, arrival_order))
            times, done = [time.perf_counter()], asyncio.get_running_loop().create_future()

            def listen(event: Event) -> None:
                times.append(time.perf_counter())
                if not isinstance(event, Token):
                    done.set_exception(RuntimeError(event))
                elif event.finish:
                    done.set_result(None)

            for others in reversed(range(batch)):
                # The others outlast it, so that the batch is full at each of its steps.
                params = SamplingParams(4 * steps if others else steps, 0.0, 1.0, 0, 0, frozenset())
                request = Request(tuple(self.prompt(prompt)), b"", params)
                engine.submit(request, (lambda _: None) if others else listen)
            task = asyncio.create_task(engine.run())
            await asyncio.wait([task, done], return_when=asyncio.FIRST_COMPLETED)
            task.cancel()
            done.result()
            return times

        return asyncio.run(run())

    def prompt(self, length: int) -> list[int]:
        return random.choices(range(256), k=length)

    def step_seconds(self, batch: int) -> float:
        times = self.token_times(batch, SHORT_PROMPT, STEPS)[2:]
        return (times[-1] - times[0]) / (len(times) - 1)

    # The checks.

    def ceilings(self) -> Iterator[Figure]:
        yield Figure("memory read", self.bandwidth / 1e9, "GB/s")
        yield Figure("bf16 matmul", self.matmul_rate / 1e12, "TFLOP/s")

    def decode(self) -> Iterator[Figure]:
        spec, page = self.model.spec, self.model.pool[0]
        weights = 2 * (spec.parameters - spec.vocabulary * spec.hidden)  # without the embedding
        context = (SHORT_PROMPT + STEPS / 2) * page.nbytes / self.model.config.page_size
        for batch, target in ((1, 80), (64, 70)):
            step = self.step_seconds(batch)
            share = 100 * (weights + batch * context) / step / self.bandwidth
            yield Figure(f"decode, batch {batch}", batch / step, "tokens/s")
            yield Figure(f"decode, batch {batch}", share, "% of memory read", at_least=target)

    def prefill(self) -> Iterator[Figure]:
        spec = self.model.spec
        runs = [self.token_times(1, LONG_PROMPT, 1) for _ in range(4)]
        seconds = statistics.median(end - start for start, end in runs[1:])
        attention = spec.layers * spec.heads * spec.head_dim * LONG_PROMPT
        flops = 2 * LONG_PROMPT * (spec.parameters - 2 * spec.vocabulary * spec.hidden + attention)
        yield Figure("prefill", LONG_PROMPT / seconds, "tokens/s")
        yield Figure(
            "prefill", 100 * flops / seconds / self.matmul_rate, "% of matmul", at_least=65
        )

    def idle(self) -> Iterator[Figure]:
        """Gaps over 20 us between kernels. Those inside a graph are far shorter."""
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            self.token_times(16, 1, STEPS)
        on_gpu = [e for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
        spans = sorted((event.time_range.start, event.time_range.end) for event in on_gpu)
        spans = spans[len(spans) // 4 :]
        gaps = (start - end for (_, end), (start, _) in pairwise(spans))
        share = 100 * sum(gap for gap in gaps if gap > 20) / (spans[-1][1] - spans[0][0])
        yield Figure("idle between steps, batch 16", share, "%", below=5)

    def beside_transformers(self) -> Iterator[Figure]:
        self.free_memory()
        with torch.device(self.device):
            config = transformers.AutoConfig.from_pretrained(self.folder)
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)

        def seconds(batch: int, prompt: int, count: int) -> float:
            ids = torch.tensor([self.prompt(prompt)] * batch, device=self.device)
            how = {"min_new_tokens": count, "max_new_tokens": count, "do_sample": False}
            return self.seconds(
                lambda: model.generate(
                    ids, attention_mask=torch.ones_like(ids), pad_token_id=0, **how
                ),
                rounds=2,
            )

        for batch in (1, 64):
            step = (
                seconds(batch, SHORT_PROMPT, STEPS + 1) - seconds(batch, SHORT_PROMPT, 1)
            ) / STEPS
            yield Figure(f"transformers decode, batch {batch}", batch / step, "tokens/s")
        yield Figure("transformers prefill", LONG_PROMPT / seconds(1, LONG_PROMPT, 1), "tokens/s")

    def transfer(self) -> Iterator[Figure]:
        from tests.support.servers import Server  # Only this check needs the gateway's packages.

        self.free_memory()
        flags = "--load-format", "dummy", "--device", self.device, "--max-total-tokens", 32768
        with Server(self.folder, *flags, "--max-running-requests", 8) as server:
            client = server.client
            results = [client.generate(self.prompt(LONG_PROMPT), max_tokens=1) for _ in range(6)]
        traces = [result.finish.trace for result in results[1:]]
        if any(trace.transferred != LONG_PROMPT - 1 for trace in traces):
            raise RuntimeError("the prompt was not transferred")
        share = statistics.median(100 * t.transfer_ms / (t.queue_ms + t.prefill_ms) for t in traces)
        yield Figure("transfer, 4k prompt", share, "% added to the first token", below=5)

    def free_memory(self) -> None:
        vars(self).pop("model", None)
        gc.collect()
        torch.cuda.empty_cache()


def passes(check: Callable[[], Iterator[Figure]]) -> bool:
    try:
        figures = list(check())
    except Exception:
        print(f"FAILED  {check.__name__}\n{traceback.format_exc()}", flush=True)
        return False
    for name, value, unit, at_least, below in figures:
        target = f" (target: {at_least} or more)" if at_least else ""
        target += f" (target: under {below})" if below < float("inf") else ""
        verdict = "" if not target else "met" if at_least <= value < below else "MISSED"
        print(f"{verdict:7} {name}: {value:.1f} {unit}{target}", flush=True)
    return all(each.at_least <= each.value < each.below for each in figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true")
    rehearse = parser.parse_args().rehearse
    if not rehearse and not torch.cuda.is_available():
        sys.exit("torch finds no GPU")
    print("a rehearsal on the CPU" if rehearse else torch.cuda.get_device_name())
    with tempfile.TemporaryDirectory() as folder:
        shape = TOY if rehearse else LLAMA_3_8B
        transformers.LlamaConfig(max_position_embeddings=8192, **shape).save_pretrained(folder)
        bench = Bench(folder, "cpu" if rehearse else "cuda")
        checks = [bench.ceilings, bench.decode, bench.prefill, *[bench.idle] * (not rehearse)]
        results = list(map(passes, [*checks, bench.beside_transformers, bench.transfer]))
    sys.exit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
