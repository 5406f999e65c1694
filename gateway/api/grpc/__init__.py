"""The public gRPC API, which `proto/v1/inference.proto` defines.

- `service`: its methods, and the server's life.
- `messages`: converts the messages of `Generate` and `Tokenize`.
- `programs`: converts those of `Fork` and `Render`, which `splitserve.lang` programs call.
"""
