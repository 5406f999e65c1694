"""LoRA adapters that the peft library makes, and its logprobs with them as the reference."""

import peft
import torch

from tests.support.checkpoints import reference_model

_DEFAULT_OPTIONS = {"init_lora_weights": False, "task_type": "CAUSAL_LM"}


def save_adapter(base, folder, seed, **options):
    """Save a random adapter for the model in `base`. The options are those of `LoraConfig`."""
    torch.manual_seed(seed)
    config = peft.LoraConfig(**(_DEFAULT_OPTIONS | options))
    peft.get_peft_model(reference_model(base), config).save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_error(base, adapter, prompt, completion):
    """Return the largest difference between a completion's logprobs and peft's."""
    model = reference_model(base)
    if adapter:
        model = peft.PeftModel.from_pretrained(model, adapter)
    tokens = torch.tensor([[*prompt, *completion.token_ids]])
    logits = model(tokens).logits[0, len(prompt) - 1 : -1]
    output_ids = torch.tensor(completion.token_ids)
    expected = logits.log_softmax(dim=1).gather(1, output_ids[:, None])[:, 0]
    return (expected - torch.tensor(completion.logprobs)).abs().max().item()
