"""Sends costly and malformed requests to a server of its own, and checks that they hurt no other.

- `__main__`: runs each case, and prints and judges what it did.
- `server`: the server, and what its processes use.
- `bystanders`: a stream and a loop of small requests, which run all along.
- `client`: sends requests over HTTP, raw TCP and gRPC.
- `cases`: the costly requests.
- `fuzz`: every field of both APIs, at and beyond its limit.
"""
