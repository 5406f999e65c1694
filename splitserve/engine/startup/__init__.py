"""Turns a worker's settings into a warm model with its KV pool.

- loading.py: `load_model`, which does so with the help of the other files.
- backends.py: which kernels run the model, and the type of its keys and values.
- weights.py: where the weights come from, and how they are quantized.
- identity.py: the worker's fingerprint, and the check that its ranks agree.
- sizing.py: how many pages the pool gets.
- trials.py: steps on dummy tokens, which compile the kernels and measure time and memory.
"""
