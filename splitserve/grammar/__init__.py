"""Structured output: which tokens may come next."""
