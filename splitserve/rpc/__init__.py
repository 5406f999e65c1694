"""How processes talk over gRPC: addresses, credentials, errors and message encoding."""
