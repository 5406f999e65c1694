"""Model definitions, written against the kernel interface."""
