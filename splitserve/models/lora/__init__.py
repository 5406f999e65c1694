"""LoRA adapters: reading them, and holding them beside the weights."""
