"""Speculation: guesses at what comes next, which a step checks and so cannot change."""
