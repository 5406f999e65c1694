"""The GPU back end: Triton kernels, FlashInfer attention and CUDA graphs.

`backend` implements the `Kernels` interface, and is the place to start reading. `program` runs a
forward pass, `staging` copies its inputs to the device, and `device` holds the CUDA calls.
`products` chooses how matrices are multiplied, by the times that `tuning` measures. The two
`flashinfer_` modules drive and build FlashInfer, and `interpreter` speeds up runs without a GPU.
Most other modules hold Triton kernels, each below the Python function that launches it.

In those modules, a *program* is one instance of a kernel, and the *grid* is the array of programs
that one launch runs. A kernel's parameter that ends in `_ptr` is a tensor's address. One in
capitals is a compile-time constant, so each of its values compiles the kernel again. Triton's
ranges have lengths that are powers of two, so a `PADDED_` size is the true size rounded up to one,
and masks hide the excess: the second argument of `tl.load` and the third of `tl.store`.
"""

import os

if os.environ.get("TRITON_INTERPRET") == "1":
    from splitserve.kernels.gpu import interpreter

    interpreter.speed_up()
