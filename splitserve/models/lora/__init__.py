"""LoRA adapters.

- `peft` reads one from its folder, with the help of `files` and `module_patterns`.
- `slots` holds them beside the weights.
"""
