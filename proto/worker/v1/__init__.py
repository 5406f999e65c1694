"""Version 1 of the worker protocol, and the stubs that `make stubs` generates from it."""
