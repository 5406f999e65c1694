"""A worker of several ranks. Rank 0 schedules, and the others follow."""
