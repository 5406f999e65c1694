"""Spares Triton's interpreter the work that changes no result, which is half of its time."""

from dataclasses import replace
from typing import Any

from triton.runtime import interpreter


def speed_up() -> None:
    builder = interpreter.interpreter_builder
    # It tests every sum and product for overflow, and outside debug mode drops the answer.
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)

    # It swaps in its own `triton.language` at every call of a helper. Once in a launch is enough.
    launch, patch = interpreter.GridExecutor.__call__, interpreter._patch_lang
    patched: set[str] = set()

    def launch_afresh(*args: Any, **kwargs: Any) -> Any:
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched:
            return None
        patched.add(function.__module__)
        return patch(function)

    interpreter.GridExecutor.__call__, interpreter._patch_lang = launch_afresh, patch_once
