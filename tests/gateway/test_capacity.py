"""That a request which is larger than the queue does not shut others out."""

import pytest

from splitserve.config import GatewayConfig
from splitserve.errors import OverloadedError
from splitserve.gateway.capacity import Capacity
from splitserve.gateway.cluster.fleet import Fleet, FleetLimits


def test_one_request_takes_at_most_four_fifths_of_each_limit():
    config = GatewayConfig("")
    fleet = Fleet(config, {})
    fleet.limits = FleetLimits(max_length=100, max_running_requests=10, num_pool_tokens=250)
    capacity = Capacity(fleet, config)
    with capacity.admit(2048) as large:
        capacity.queue_tokens(large, 10**6)
        with pytest.raises(OverloadedError, match="2048 requests"):
            capacity.check_choices(11)
        with pytest.raises(OverloadedError, match="1000000 tokens"):
            capacity.check_tokens(201)
        with capacity.admit(10) as small:
            capacity.queue_tokens(small, 200)
    assert (capacity.num_choices, capacity.num_queued_tokens) == (0, 0)
