"""Starts a worker. It loads what both roles need, because nothing can load once it serves."""

import asyncio
from collections.abc import Awaitable, Callable

from splitserve.config import WorkerConfig
from splitserve.decode.speculative.setup import load_speculator
from splitserve.engine.startup.loading import load_model
from splitserve.grammar.compiler import GrammarCompiler, backends
from splitserve.models.config import load_spec
from splitserve.models.fetch import fetch_served_model, fetch_tokenizer
from splitserve.pretrained import checkpoint
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.worker.process import Worker


def load(role: str, config: WorkerConfig) -> Callable[[asyncio.Event], Awaitable[None]]:
    """Load the model, and return a function that serves until its `drain` event is set."""
    folder = fetch_served_model(config, weights=False)
    tokenizer_folder = fetch_tokenizer(config, folder)
    has_tokenizer = checkpoint.vocabulary_files(tokenizer_folder)
    tokenizer = Tokenizer(tokenizer_folder) if has_tokenizer else None
    vocab_size = load_spec(folder, config.hf_overrides).vocab_size
    grammars = GrammarCompiler(backends(tokenizer, vocab_size)) if tokenizer else None
    model = load_model(config, tokenizer.size if tokenizer else None)
    speculator = load_speculator(model, tokenizer)

    async def serve(drain: asyncio.Event) -> None:
        worker = Worker(role, model, grammars, speculator)
        async with asyncio.TaskGroup() as tasks:
            sandbox_watch = tasks.create_task(grammars.sandbox.watch()) if grammars else None
            await worker.serve(drain)
            if sandbox_watch:
                sandbox_watch.cancel()

    return serve
