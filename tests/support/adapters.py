"""Adapters that peft has made, and what it makes of them."""

import peft
import torch

from tests.support.checkpoints import reference_model


def save_adapter(base, folder, seed, **options):
    torch.manual_seed(seed)
    config = peft.LoraConfig(**{"init_lora_weights": False, "task_type": "CAUSAL_LM"} | options)
    peft.get_peft_model(reference_model(base), config).save_pretrained(folder)
    return folder


@torch.no_grad()
def peft_error(base, adapter, prompt, completion):
    model = reference_model(base)
    model = peft.PeftModel.from_pretrained(model, adapter) if adapter else model
    rows = model(torch.tensor([[*prompt, *completion.token_ids]])).logits[0, len(prompt) - 1 : -1]
    chosen = rows.log_softmax(dim=1).gather(1, torch.tensor(completion.token_ids)[:, None])[:, 0]
    return (chosen - torch.tensor(completion.logprobs)).abs().max().item()
