"""The public gRPC API, which `proto/v1/inference.proto` defines.

- `service`: its methods, and the server's life.
- `guard`: checks each call's key, opens its account, and reads its request.
- `receiver`: takes in a request's bytes, within the memory budget.
- `message_size`: measures a request before it is parsed.
- `messages`: converts the messages of `Generate` and `Tokenize`.
- `programs`: converts those of `Fork` and `Render`, which `splitserve.lang` programs call.
"""
