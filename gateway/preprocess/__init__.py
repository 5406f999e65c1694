"""Turns a caller's prompt and options into the tokens and parameters that workers run.

- `preprocessor`: renders, tokenizes and checks a prompt, and makes a request for each choice.
- `defaults`: fills in the sampling parameters that the caller left out.
- `programs`: renders the turns of a `splitserve.lang` program, and keeps its earlier tokens.
"""
