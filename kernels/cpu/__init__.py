"""The tuned CPU back end: numba kernels, replayed from a tape by a team of threads."""
