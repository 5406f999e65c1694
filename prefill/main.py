"""Starts a prefill worker."""

import asyncio
from collections.abc import Awaitable, Callable

from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.policy import Order
from splitserve.engine.startup.loading import load_model
from splitserve.prefill.policy import prefill_policy
from splitserve.prefill.service import start_prompt
from splitserve.worker.process import Worker


def load(config: WorkerConfig, order: Order) -> Callable[[asyncio.Event], Awaitable[None]]:
    """Load the model, and return a function that serves until its `drain` event is set."""
    model = load_model(config)
    policy = prefill_policy(model.config, order)

    def serve(drain: asyncio.Event) -> Awaitable[None]:
        worker = Worker("prefill", model, policy, start_prompt)
        return worker.serve(drain)

    return serve
