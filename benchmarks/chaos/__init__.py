"""Check that a loaded fleet loses no request while its processes are killed, frozen and drained.

    python -m benchmarks.chaos [--requests 2000] [--faults 30] [--namespaces]

The fleet has two gateways, and two prefill and two decode workers with small pools. They use
quantization, tiers, drafts and adapters, one of which keeps being replaced. During the faults,
the workers' roles keep changing. Every reply must equal, to the last bit of its logprobs, what the
fleet gave before the faults. No process may die unless a fault killed it. Afterwards no page may be
held, and memory must not grow. The exit status is 1 if any of that fails.

`--namespaces` needs root, moves pages over TCP, and adds network partitions. The model is tiny and
random, unless `--model` names another.

- `workload` makes the requests and the adapters, and `clients` sends them and checks the answers.
- `monitor` watches the processes, `faults` harms them, and `roles` changes their roles.
"""
