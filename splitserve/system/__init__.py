"""What the code needs of the operating system.

- `host` finds how many cores, GPUs and bytes of memory this process may use.
- `cores` shares a machine's cores among its workers.
- `child_process` ties a child process to the `serve` or `Engine` that started it.
- `helper_process` calls functions in a child process, under limits of time and memory.
"""
