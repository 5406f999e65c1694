"""The APIs that callers speak, with one folder for each dialect."""
