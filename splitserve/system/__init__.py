"""The operating system: limits of the machine, sharing cores, and child processes."""
