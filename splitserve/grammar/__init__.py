"""Structured output: for a JSON schema, regex or grammar, the mask of tokens that may come next.

`interface` is all that the engine sees. `compiler` chooses a library for each grammar, compiles it
in a `sandbox` and caches the result. Each of the two libraries has a `_backend` file that wraps it
and a `_limits` file that records what it gets wrong. `schema` walks JSON schemas for both.
"""
