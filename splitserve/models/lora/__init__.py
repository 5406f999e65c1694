"""LoRA adapters. `peft` reads one from its folder, and `slots` holds them beside the weights."""
