"""Saves requests to an OpenAI-compatible server, as SGLang's API speculative execution does.

One call generates past its stop string, and later calls take their values from that surplus text.
This is unrelated to speculative decoding.
"""

from dataclasses import dataclass
from typing import Any

from splitserve.common.transcript import Turns
from splitserve.lang.expressions import Gen

# Options that may differ between the call that wrote a text and one that reuses it.
_PER_CALL = {"stop", "max_tokens", "seed"}
# Options that only the server can apply.
_NEED_A_REQUEST = "regex", "json_schema", "stop_regex", "stop_token_ids", "min_tokens"


def can_speculate(step: Gen) -> bool:
    """Return whether a call's value could be cut out of freely generated text."""
    if step.options.get("n", 1) != 1:
        return False
    return not any(step.options.get(name) for name in _NEED_A_REQUEST)


@dataclass(frozen=True)
class Speculation:
    """The text that the model wrote for a call whose stop strings were left out."""

    turns: Turns  # including all that the model wrote
    step: Gen  # the call that it was written for
    characters_per_token: float
    complete: bool  # The model ended the text, and no limit cut it short.

    def reuse(self, turns: Turns, step: Gen) -> str | None:
        """Return a call's value, cut from this text, or None if it needs a request of its own.

        The program's text so far must be a prefix of what the model wrote. The rest must hold the
        whole value, up to a stop string or the model's own end.
        """
        if not self._begins_with(turns) or _sampling_options(step) != _sampling_options(self.step):
            return None
        surplus = self.turns[-1].text[len(turns[-1].text) :]
        stop_start = _first_stop(surplus, step.options.get("stop", ()))
        if stop_start is None and not self.complete:
            return None
        value = surplus[:stop_start]
        max_length = step.options["max_tokens"] * self.characters_per_token
        return value if len(value) <= max_length else None

    def _begins_with(self, turns: Turns) -> bool:
        written = self.turns[-1]
        return (
            turns[:-1] == self.turns[:-1]
            and turns[-1].role == written.role
            and written.text.startswith(turns[-1].text)
        )


def _first_stop(text: str, stops: list[str]) -> int | None:
    """Return the start of the stop string that ends first, as a server would, or else None."""
    matches = []
    for stop in stops:
        start = text.find(stop)
        if stop and start >= 0:
            matches.append((start + len(stop), start))
    return min(matches)[1] if matches else None


def _sampling_options(step: Gen) -> dict[str, Any]:
    return {name: value for name, value in step.options.items() if name not in _PER_CALL}
