"""Turns a caller's prompt and options into the tokens and parameters that workers run."""
