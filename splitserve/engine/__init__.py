"""The engine that every role runs: schedule, launch, commit."""
