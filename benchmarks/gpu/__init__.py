"""The GPU benchmark. `__main__` runs it, `checks` has what it measures, and `timing` how."""
