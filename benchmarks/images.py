"""Times the first token for a new image and for a cached one, beside transformers.

    python -m benchmarks.images [--longest-edge 1024] [-- FLAGS OF SERVE]

Each round draws a new picture, asks transformers and then a split server about it, and asks the
server a second question. Both compute in float32, on all cores. The encoder's floor is the time
that its multiplications take at the rate which `benchmarks.floor` measures. Last, some text streams
run by themselves, and then beside a new picture.
"""

import argparse
import json
import random
import statistics
import time
from concurrent.futures import Future, ThreadPoolExecutor
from itertools import pairwise
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from benchmarks.floor import measure_rates
from splitserve import Client
from splitserve.client import Message, image_url
from splitserve.client.local_server import LocalServer
from splitserve.models.config import load_vision_spec
from splitserve.models.fetch import fetch_model
from splitserve.models.vision.spec import VisionSpec
from splitserve.request import Trace
from splitserve.system.host import core_count

_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
_QUESTIONS = "What does the picture say?", "Which colour is the background of this picture?"
_NUM_STREAMS = 4
_SECONDS_ALONE = 4


def draw() -> Image.Image:
    """Return a new screenshot's worth of text."""
    picture = Image.new("RGB", (1280, 720), tuple(random.choices(range(200, 256), k=3)))
    lines = (str(random.getrandbits(128)) for _ in range(12))
    font = ImageFont.load_default(48)
    ImageDraw.Draw(picture).multiline_text((40, 30), "\n".join(lines), fill="black", font=font)
    return picture


def ask(client: Client, url: str, question: str) -> tuple[float, Trace]:
    """Return the seconds to a server's first token, and the reply's trace."""
    parts = [{"type": "image_url", "image_url": url}, {"type": "text", "text": question}]
    start = time.perf_counter()
    reply = client.generate([Message(role="user", content=parts)], max_tokens=1)
    return time.perf_counter() - start, reply.finish.trace


def ask_transformers(model: Any, processor: Any, picture: Image.Image) -> float:
    """Return the seconds to the first token with transformers."""
    parts = [{"type": "image"}, {"type": "text", "text": _QUESTIONS[0]}]
    start = time.perf_counter()
    messages = [{"role": "user", "content": parts}]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    model.generate(**processor(text=text, images=[picture], return_tensors="pt"), max_new_tokens=1)
    return time.perf_counter() - start


def encoder_operations(spec: VisionSpec, num_tokens: int) -> int:
    """Count the multiplications and additions for so many tokens, in tiles of the full size."""
    in_layers = spec.layer_work(spec.max_tile_tokens) // spec.max_tile_tokens
    per_token = in_layers + spec.connector_parameters(spec.connector)
    return 2 * num_tokens * per_token


def stream_gaps(client: Client, until: Future[Any]) -> list[float]:
    """Return the gaps between the tokens of some text streams, until something is done."""

    def stream(seed: int) -> list[float]:
        times = []
        prompt = f"Story {seed}:"
        for chunk in client.stream(prompt, max_tokens=7000, ignore_eos=True, seed=seed):
            times += [time.perf_counter()] * len(chunk.tokens)
            if until.done():
                break
        return [later - earlier for earlier, later in pairwise(times)]

    with ThreadPoolExecutor(_NUM_STREAMS) as threads:
        return [gap for gaps in threads.map(stream, range(_NUM_STREAMS)) for gap in gaps]


def report_streams(client: Client) -> None:
    """Print the streams' gaps by themselves, and beside a new picture."""
    with ThreadPoolExecutor() as threads:
        alone = stream_gaps(client, threads.submit(time.sleep, _SECONDS_ALONE))
        asked = threads.submit(ask, client, image_url(draw()), _QUESTIONS[0])
        beside = stream_gaps(client, asked)
    for name, gaps in ("alone", alone), ("beside an image", beside):
        median, p99 = 1e3 * np.percentile(gaps, [50, 99])
        print(f"{_NUM_STREAMS} streams {name}: gap {median:.0f} ms, p99 {p99:.0f} ms")
    print(f"that image's first token: {asked.result()[0]:.2f} s")


def main() -> None:
    """Parse the flags, and run."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--longest-edge", type=int, default=2048, help="2048 is the model's own")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("flags", nargs="*", help="for `splitserve serve`")
    args = parser.parse_args()
    size = {"longest_edge": args.longest_edge}
    folder = fetch_model(_MODEL, weights=True)
    spec = load_vision_spec(folder)
    assert spec
    torch.set_num_threads(core_count())
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(folder, size=size)
    settings = json.dumps({"size": size})
    server = LocalServer(
        [f"--model={_MODEL}", "--prefill=1", f"--mm-processor-kwargs={settings}", *args.flags]
    )
    try:
        with Client(server.grpc_address, api_key=server.api_key) as client:
            rounds = []
            for _ in range(args.rounds):
                picture = draw()
                url = image_url(picture)
                theirs = ask_transformers(model, processor, picture)
                rate = measure_rates().float32_operations
                new, trace = ask(client, url, _QUESTIONS[0])
                cached, _ = ask(client, url, _QUESTIONS[1])
                floor = encoder_operations(spec, trace.image_tokens) / rate
                rounds.append((theirs, new, cached, trace.encode_ms / 1e3, floor))
            theirs, new, cached, encoding, floor = map(statistics.median, zip(*rounds, strict=True))
            print(f"{trace.image_tokens} image tokens. Medians of {args.rounds} rounds:")
            print(
                f"new image: {new:.2f} s; transformers: {theirs:.2f} s ({theirs / new:.2f} times)"
            )
            print(f"encoder: {encoding:.2f} s; its floor: {floor:.2f} s ({floor / encoding:.0%})")
            print(f"cached image: {1e3 * cached:.0f} ms ({new / cached:.0f} times sooner)")
            report_streams(client)
    finally:
        server.stop()


if __name__ == "__main__":
    main()
