"""The GPU back end: Triton kernels, FlashInfer attention and CUDA graphs."""
