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
    model = load_model(config)
    policy = prefill_policy(model.config, order)
    return lambda drain: Worker("prefill", model, policy, start_prompt).serve(drain)
