"""The gateway's view of its workers: finding them, choosing one and talking to it."""
