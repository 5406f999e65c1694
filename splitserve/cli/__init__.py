"""The `splitserve` command."""
