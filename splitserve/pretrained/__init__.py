"""A published model's files: finding them, its tokenizer, and its fingerprint."""
