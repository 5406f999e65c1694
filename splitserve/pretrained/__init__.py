"""A published model's files, and what every process reads from them without loading the model.

`checkpoint` finds the files, with `hub` to download them. `tokenizer` wraps the model's tokenizer.
`fingerprint` decides whether two processes serve the same model.
"""
