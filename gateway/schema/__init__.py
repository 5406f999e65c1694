"""The validated form of what callers send, whichever API they use."""
