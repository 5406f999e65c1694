"""Turns a worker's settings into a warm model with its KV pool."""
