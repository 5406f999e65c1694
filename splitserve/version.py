"""The package's version, which also holds in a tree that has not been installed."""

VERSION = "0.1.0"
