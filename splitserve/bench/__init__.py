"""A load generator for any OpenAI-compatible server. It imports nothing of our own server.

`workloads` and `trace` make a `load`, `driver` sends it over a `connection`, `figures` sums up the
timings, and `display`, `plot` and `outputs` present them. `rounds` repeats that for each server.
"""
