"""Turns a caller's prompt and options into the tokens and parameters that workers run.

- `preprocessor`: checks a prompt with its options, and makes a request for each choice.
- `output_limits`: allowed tokens, bad words and the thinking budget.
- `defaults`: fills in the sampling parameters that the caller left out.
- `prompts`: renders any kind of prompt, and gives its token ids.
- `prompt_images`: loads a prompt's images, and `image_tokens` puts their tokens in their places.
- `programs`: renders the turns of a `splitserve.lang` program.
- `known_tokens`: keeps the token ids of a program's previous call.
- `tokenizing`: converts between text and ids in small pieces.
"""
