"""Gives each role its scheduling policy. That is all in which the roles differ."""

from splitserve.config import DEFAULT_SCHEDULE_POLICIES, WorkerConfig
from splitserve.decode.policy import decode_policy
from splitserve.engine.scheduling.policy import Policy, arrival_order
from splitserve.prefill.policy import longest_prefix_first, prefill_policy

_ORDERS = {"lpm": longest_prefix_first, "fcfs": arrival_order}
_POLICIES = {"prefill": prefill_policy, "decode": decode_policy}


def policy_for(role: str, config: WorkerConfig) -> Policy:
    """Return the scheduling policy of a worker in this role."""
    order = _ORDERS[config.schedule_policy or DEFAULT_SCHEDULE_POLICIES[role]]
    return _POLICIES[role](config, order)
