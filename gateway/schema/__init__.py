"""The validated form of what callers send, whichever API they use.

- `base`: the strict pydantic model that every body extends, and the error that names a field.
- `generation_fields`: the fields that change an answer, which are honoured or refused.
- `synonyms`: restates other servers' fields as ours.
- `json_values`: parses JSON, and charges the request for its values.
- `options`: sampling parameters, stop conditions and structured output.
- `conversation`: chat messages and tools.
- `images`: the images in messages and prompts.
- `prompts`: a field that holds one prompt or a list of them.
- `stop_regex/`: checks and compiles stop regexes, and has the engines that `postprocess` runs.

The docstrings of pydantic models appear in the OpenAPI document, and so do their names.
"""
