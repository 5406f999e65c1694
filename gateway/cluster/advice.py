"""Says in a sentence what limits a fleet, and what would help."""

from splitserve.gateway.cluster.balancer import MIN_GAIN, MIN_LOAD, Demand

_IDLE_LOAD = 0.02


def advise(demand: Demand, num_prefill: int, num_decode: int) -> str:
    """Return the advice for a fleet with this demand, and so many workers up in each role."""
    if not num_decode:
        return "No decode worker is ready, so no request can be served."
    prefill_load, decode_load = demand.loads(num_prefill, num_decode)
    load = max(prefill_load, decode_load)
    if load < _IDLE_LOAD:
        return "The fleet is idle."
    if load < MIN_LOAD:
        return "The fleet has room to spare."
    role, other, shift = ("prefill", "decode", 1)
    if decode_load > prefill_load:
        role, other, shift = ("decode", "prefill", -1)
    can_shift = num_prefill + shift >= 1 and num_decode - shift >= 1
    if (
        can_shift
        and demand.peak_load(num_prefill + shift, num_decode - shift) < (1 - MIN_GAIN) * load
    ):
        return f"{role.capitalize()} is the bottleneck: give that role to a {other} worker."
    return f"{role.capitalize()} is the bottleneck: add a {role} worker."
