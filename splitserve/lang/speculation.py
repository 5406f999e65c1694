"""API speculation: a call writes past its stop, and later calls take their values from the rest."""

from dataclasses import dataclass
from typing import Any

from splitserve.common.transcript import Turns
from splitserve.lang.expressions import Gen

_PER_CALL = {"stop", "max_tokens", "seed"}
_NEED_A_CALL = "regex", "json_schema", "stop_regex", "stop_token_ids", "min_tokens"


def can_speculate(step: Gen) -> bool:
    return step.options.get("n", 1) == 1 and not any(map(step.options.get, _NEED_A_CALL))


@dataclass(frozen=True)
class Speculation:
    turns: Turns  # with all that the model wrote
    step: Gen  # that it was sampled for
    characters_per_token: float
    complete: bool  # The model ended it, not a limit.

    def reuse(self, turns: Turns, step: Gen) -> str | None:
        """The call's value, if the program's text is what the model wrote, and its end is there."""
        (*closed, (role, written)), text = self.turns, turns[-1].text
        same_text = (
            turns[:-1] == tuple(closed) and turns[-1].role == role and written.startswith(text)
        )
        if not same_text or _sampling(step) != _sampling(self.step):
            return None
        tail = written[len(text) :]
        stops = [(tail.find(stop), len(stop)) for stop in step.options.get("stop", ()) if stop]
        found = [(at + length, at) for at, length in stops if at >= 0]
        value = tail[: min(found)[1]] if found else tail
        fits = len(value) <= step.options["max_tokens"] * self.characters_per_token
        return value if fits and (found or self.complete) else None


def _sampling(step: Gen) -> dict[str, Any]:
    return {name: value for name, value in step.options.items() if name not in _PER_CALL}
