"""The public gRPC API, and the stubs that `make stubs` generates from it."""
