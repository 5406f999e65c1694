"""Runs a split server on loopback, and measures the memory and the CPU time of its processes."""

import json
import re
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from splitserve.models.fetch import fetch_model

API_KEY = "abuse"
CONTEXT_LENGTH = 40_000

_TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
# The weights are tiny and random, so that requests are dear for the server's Python and not for
# its kernels.
_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 49152,
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "max_position_embeddings": CONTEXT_LENGTH,
    "eos_token_id": 2,
    "dtype": "bfloat16",
}
_FLAGS = (
    "--port=0",
    "--load-format=dummy",
    "--max-total-tokens=131072",
    f"--api-key={API_KEY}",
    # With the default queue, the largest requests would be refused before they reached a worker.
    "--max-queued-requests=8192",
    "--max-queued-tokens=100000000",
)
_MEMORY_CAP_BYTES = 6 << 30  # A gateway or worker that passes this is killed.
_SAMPLE_SECONDS = 0.02


class Server:
    """A running `splitserve serve`."""

    def __init__(self, process: subprocess.Popen[bytes], log: Path) -> None:
        self._log = log
        self._log_position = 0
        ready = r"ready: HTTP on http://([\d.]+):(\d+), gRPC on ([\d.]+:\d+)"
        while not (match := re.search(ready, log.read_text())):
            if process.poll() is not None:
                raise SystemExit(log.read_text())
            time.sleep(0.1)
        self.host = match[1]
        self.port = int(match[2])
        self.url = f"http://{self.host}:{self.port}"
        self.grpc_address = match[3]
        self.roles = {
            role: child
            for child in psutil.Process(process.pid).children()
            for role in ("gateway", "prefill", "decode")
            if role in child.cmdline()
        }
        self._samples: list[int] = []  # of `gateway_bytes`
        threading.Thread(target=self._watch_memory, daemon=True).start()

    def gateway_bytes(self) -> int:
        """Return the resident memory of the gateway and its children."""
        gateway = self.roles["gateway"]
        return sum(process.memory_info().rss for process in (gateway, *gateway.children(True)))

    def take_peak_bytes(self) -> int:
        """Return the highest `gateway_bytes` since the last call."""
        peak_bytes = max([self.gateway_bytes(), *self._samples])
        self._samples.clear()
        return peak_bytes

    def gateway_cpu_seconds(self) -> float:
        """Return the CPU time of the gateway's threads, apart from its event loop's."""
        gateway = self.roles["gateway"]
        total = sum(gateway.cpu_times()[:4])
        (main,) = (thread for thread in gateway.threads() if thread.id == gateway.pid)
        return total - main.user_time - main.system_time

    def take_log(self) -> str:
        """Return what has been logged since the last call."""
        text = self._log.read_text()
        new_text = text[self._log_position :]
        self._log_position = len(text)
        return new_text

    def _watch_memory(self) -> None:
        with suppress(psutil.Error):
            while True:
                self._samples.append(self.gateway_bytes())
                for process in self.roles.values():
                    if process.memory_info().rss > _MEMORY_CAP_BYTES:
                        process.kill()
                time.sleep(_SAMPLE_SECONDS)


@contextmanager
def serving(folder: Path, log: Path) -> Iterator[Server]:
    """Start a server with its model in a folder, and stop it after the block."""
    model = folder / "model"
    model.mkdir()
    for file in fetch_model(_TOKENIZER, weights=False).glob("tokenizer*.json"):
        shutil.copy(file, model)
    (model / "config.json").write_text(json.dumps(_CONFIG))
    command = [sys.executable, "-m", "splitserve", "serve", f"--model={model}", *_FLAGS]
    with (
        log.open("w") as output,
        subprocess.Popen(command, stdout=output, stderr=output) as process,
    ):
        try:
            yield Server(process, log)
        finally:
            process.kill()  # Its roles die with it.
