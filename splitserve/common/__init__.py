"""Small pure functions that several packages must compute alike. Nothing here does I/O."""
