"""The GPU back end: Triton kernels, FlashInfer attention and CUDA graphs."""

import os

if os.environ.get("TRITON_INTERPRET") == "1":
    from splitserve.kernels.gpu import interpreter

    interpreter.speed_up()
