"""Reads a checkpoint's tensors into the layers of one rank.

`projections` names each matrix and the block of it that a rank holds, `weights` reads that block
from the files, and `loader` quantizes and fuses the blocks and hands them to the kernels.
"""
