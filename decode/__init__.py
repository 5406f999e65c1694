"""The decode role: fetches or computes the pages of a prompt, and then generates tokens.

A role adds only a scheduling policy (policy.py) and a gRPC service (service.py) to the engine that
every worker runs. submission.py feeds a request's branches to the engine, and speculative/
has speculative decoding.
"""
