"""The GPU benchmark. `__main__` runs its `cases`. `checks` has what they measure, `timing` how."""
