"""Reads quantized checkpoints, and quantizes other weights as they load."""
