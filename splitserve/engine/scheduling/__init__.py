"""The scheduler and the prefix cache. Nothing here has tensors, threads or a clock.

Where to look:

- What one step computes is decided by `Scheduler.schedule`, and `Scheduler.commit` applies its
  outputs (scheduler.py).
- A sequence is admitted by `AdmissionController.admit_waiting`, and preempted by
  `AdmissionController._preempt` (admission.py).
- A page, which vLLM calls a block, is evicted by `RadixCache._evict` when `RadixCache.allocate`
  finds too few free ones (radix_cache.py).

The other files:

- sequence.py and slice.py: a request's state, and the part of it that one step computes.
- sequence_table.py: every change of a sequence's status, and of the pages that it holds.
- batching.py: which sequences are in a step, and how the prompts share its budgets.
- pacing.py: how long steps take, and how much of a prompt fits beside the streams.
- fairness.py: the order of tenants, priorities and API calls. job_queue.py keeps the waiting
  sequences in it, and starvation.py bounds how long a low priority waits.
- step.py: the slices that run together.
- policy.py: the scheduling order and budgets, which differ between prefill and decode workers.
- fill.py and fill_handler.py: fills, which get pages from another worker or from the tiers.
- states.py: what a model needs besides its KV pages. For recurrent layers and sliding windows,
  state_tracker.py provides it, from state_pool.py and at the places of snapshot_plan.py.
- retention.py: pages that are evicted last, because a program will come back for them.
- load.py and request_stats.py: the figures that a worker reports, and those of one request.
"""
