"""Keeps pages beyond the pool, in two tiers: host memory, and storage.

- `manager` runs on rank 0, and decides which pages are saved and loaded.
- `host_cache` is one rank's host tier. It copies pages out of the pool and back in.
- `storage` is one rank's storage tier, over a store: a `folder` or a `valkey` server.
- `record` is the format of a stored page.
- `valkey_url` reads a server's URL, and keeps its password out of messages.
- `fault_log` warns of faults, which are otherwise only cache misses.
"""
