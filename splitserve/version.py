"""The package's version. It is a constant, so it is known without installing the package."""

VERSION = "0.1.0"
