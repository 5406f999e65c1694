"""Patches that make Triton's interpreter twice as fast, by skipping work that changes no result."""

from dataclasses import replace
from typing import Any

from triton.runtime import interpreter


def speed_up() -> None:
    """Apply the patches to this process's interpreter."""
    _skip_overflow_checks()
    _patch_language_once_per_launch()


def _skip_overflow_checks() -> None:
    """Stop testing each sum and product for overflow, since only debug mode uses the result."""
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=builder.options.debug)


def _patch_language_once_per_launch() -> None:
    """Make the interpreter patch `triton.language` only once for each module in a launch.

    By default it patches it again whenever a kernel calls another Triton function.
    """
    original_launch = interpreter.GridExecutor.__call__
    original_patch = interpreter._patch_lang
    patched_modules: set[str] = set()

    def launch(*args: Any, **kwargs: Any) -> Any:
        patched_modules.clear()
        return original_launch(*args, **kwargs)

    def patch_once(function: Any) -> Any:
        if function.__module__ in patched_modules:
            return None
        patched_modules.add(function.__module__)
        return original_patch(function)

    interpreter.GridExecutor.__call__ = launch
    interpreter._patch_lang = patch_once
