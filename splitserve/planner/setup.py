"""What a simulation is given: the workers' speed and size, and how many take each role."""

from dataclasses import dataclass

from splitserve.common.rates import Rates


@dataclass(frozen=True, kw_only=True)
class Profile:
    """One worker. The sizes are the flags of the same names."""

    rates: Rates
    max_total_tokens: int
    max_running_requests: int
    chunked_prefill_size: int
    link_tokens_per_second: float  # at which it reads another's pages


@dataclass(frozen=True, kw_only=True)
class Setup:
    """A fleet of like workers, and how coarsely it is simulated."""

    profile: Profile
    num_prefill: int
    num_decode: int
    target_itl_ms: float | None = None
    placement: str = "load"
    elastic: bool = False
    page_size: int = 16
    # One simulated token stands for this many, and a step with streams for as many steps. That
    # divides the time to simulate, and delays a first token by up to twice as many steps.
    grain: int = 1

    @property
    def num_workers(self) -> int:
        """The size of the fleet."""
        return self.num_prefill + self.num_decode
