"""Moves KV pages between workers, and between a worker's pool and its tiers.

A worker that lacks pages opens a lease on a peer over gRPC, and reads the pages over NIXL or TCP.
A fill that fails is only a cache miss.

- `server` grants leases on this worker's pages.
- `client` carries out this worker's fills. `peer` is its connection to one other worker.
- `pool_reader` has every rank read its shard of the pages, through `rank_group`.
- `shard_reader` does one rank's reads, with `nixl_agent` or else with `tcp`. `shard_map` works out
  which bytes to read, and `net_device` chooses the network interface.
- `errors` has the ways in which a fill falls short.
- `tiers/` keeps pages in host memory and in storage.
"""
