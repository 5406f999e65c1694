"""The prefill role: computes prompts, and holds their pages while decode workers read them.

A role adds only a scheduling policy (policy.py) and a way to take requests (service.py) to the
engine that every worker runs.
"""
