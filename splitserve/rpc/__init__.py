"""How processes talk over gRPC.

- `network` has addresses, ports, and the settings of channels and servers.
- `security` has keys and certificates.
- `status` maps our errors to gRPC statuses and back.
- `wire` converts requests and tokens to the worker protocol's messages and back.
"""
