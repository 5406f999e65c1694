"""Ranks `choices` by a `choices_method`, as a program's `select` does."""

from dataclasses import replace

from splitserve.embedded.options import Settings
from splitserve.errors import InvalidRequestError
from splitserve.lang.expressions import Expr, select
from splitserve.lang.function import function
from splitserve.lang.gateway_backend import RuntimeEndpoint
from splitserve.lang.state import ProgramState


def with_best_choice(backend: RuntimeEndpoint, prompt: object, settings: Settings) -> Settings:
    """Return the settings, with only the best of their choices if they have a method to rank by."""
    if "choices_method" not in settings.options:
        return settings
    options = dict(settings.options)
    method = options.pop("choices_method")
    if not isinstance(prompt, str) or options.keys() & {"model", "image_data"}:
        message = "choices_method: it needs a prompt of plain text, and no adapter or image"
        raise InvalidRequestError(message, "choices_method")
    try:
        selection = select("best", options.get("choices"), choices_method=method)
    except (TypeError, ValueError) as error:
        raise InvalidRequestError(str(error).removeprefix("select: "), "choices_method") from None
    state = function(_append).run(prompt + selection, backend=backend)
    return replace(settings, options=options | {"choices": [state["best"]]})


def _append(state: ProgramState, expression: Expr) -> None:
    state += expression
