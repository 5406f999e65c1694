"""A load generator for any OpenAI-compatible server. It imports nothing of our own server.

`workloads` and `trace` make a `load`. `driver` sends it over a `connection` to a `target` server,
and `stream` reads each reply. `figures` sums up the timings, and `display`, `plot` and `outputs`
present them. `rounds` repeats all that for each server.
"""
