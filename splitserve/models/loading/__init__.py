"""Reads a checkpoint's tensors into the layers of one rank."""
