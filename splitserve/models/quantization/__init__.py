"""Turns weights into `Quantized` matrices, the one form that all kernels take.

For a checkpoint that was published quantized, `config` reads its settings and `unpack` its
tensors. `quantize` rounds any other checkpoint's matrices as they load.
"""
