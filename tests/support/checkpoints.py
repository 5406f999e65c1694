"""Checkpoints to test with, real or tiny and random, and their logprobs under transformers."""

import json
from functools import partial

import torch
import transformers

from splitserve.engine.scheduling.sequence import Slice
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.interface import Limits
from splitserve.models.decoder import Decoder, pool_shape
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.weights import StoredWeights
from splitserve.models.spec import load_spec
from splitserve.pretrained import checkpoint

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PAGE_SIZE = 16
_SHAPE = {
    "vocab_size": 301,
    "hidden_size": 72,
    "intermediate_size": 101,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
# For each kind of tiny model, its `model_type` and what it adds to the shape above.
FAMILIES = {
    "llama": ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
    "llama3": ("llama", {"rope_parameters": _LLAMA3_ROPE}),
    "mistral": ("mistral", {"sliding_window": 21, "head_dim": 16}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 30, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"head_dim": 80}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "head_dim": 16}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 5,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 40,
            "mlp_only_layers": [1],
            "head_dim": 16,
            "attention_bias": True,
        },
    ),
}


def tiny_config(family, **changes):
    model_type, settings = FAMILIES[family]
    return transformers.AutoConfig.for_model(model_type, **(_SHAPE | settings | changes))


def save_tiny(family, folder, dtype=torch.bfloat16, **changes):
    """Save a tiny model in several files, with every weight, norm and bias far from neutral."""
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(tiny_config(family, **changes))
    for name, parameter in model.named_parameters():
        parameter.data.normal_(mean=1.0 if "norm" in name else 0.0, std=0.15)
    model.to(dtype).save_pretrained(folder, max_shard_size="100KB")
    save_sentencepiece_tokenizer(folder)
    return folder


def save_sentencepiece_tokenizer(folder):
    """Save a tokenizer like Llama 2's: a BOS token, spaces as U+2581, and bytes as a fallback."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    pieces += ["▁", *"abcdefghijklmnopqrstuvwxyz", "▁a", "▁t", "he", "▁the"]
    merges = [("▁", "a"), ("▁", "t"), ("h", "e"), ("▁t", "he")]
    vocab = {piece: index for index, piece in enumerate(pieces)}
    tokenizer = transformers.LlamaTokenizer(vocab=vocab, merges=merges, add_bos_token=True)
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}{{ m.content }}{% endfor %}"
    tokenizer.save_pretrained(folder)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def real_ids(folder):
    """Return the number of ids that the tokenizer knows. The rest of the vocabulary is padding.

    The number depends on the family, since Qwen's tokenizer adds an id of its own.
    """
    return len(transformers.AutoTokenizer.from_pretrained(folder))


def logprobs_with(kernels, folder, tokens, kv_dtype=torch.float32):
    """Return our decoder's logprobs on these kernels, for every position and every token."""
    spec = load_spec(folder)
    length = len(tokens)
    weights = StoredWeights(checkpoint.weight_files(folder), quant_config=spec.quant_config)
    decoder = Decoder(Loader(spec=spec, weights=weights, kernels=kernels), context=length)
    num_pages = length // _PAGE_SIZE + 1
    pool = kernels.pool(pool_shape(spec, num_pages, _PAGE_SIZE), kv_dtype)
    limits = Limits(max_rows=length, max_sequences=length, context_length=length)
    program = kernels.compile(partial(decoder.forward, pool), limits)
    pages = list(reversed(range(num_pages)))
    batch = to_batch([Slice(tokens=tokens, start=0, page_table=pages, sampling_params=None)])
    return program(batch._replace(output_rows=batch.positions)).log_softmax(dim=-1)


def reference_model(folder):
    """Load a checkpoint with transformers, in float32."""
    # transformers' grouped product for experts cannot take odd widths, so its plain loop is used.
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, dtype=torch.float32, experts_implementation="eager")


def reference_logprobs(folder, tokens, normalize=True):
    """Return transformers' logprobs, or its logits. Row i is for the token after `tokens[i]`."""
    model = reference_model(folder)
    with torch.no_grad():
        logits = model(torch.tensor([tokens])).logits[0]
    return logits.log_softmax(dim=-1) if normalize else logits


def logprob_error(folder, prompt, completion):
    """Return the largest difference from transformers' logprobs, over any echoed prompt too."""
    echoed = completion.echo.tokens[1:] if completion.echo else ()
    scored = [*echoed, *completion.tokens]
    reference = reference_logprobs(folder, [*prompt, *completion.token_ids])[-len(scored) - 1 : -1]
    token_ids = torch.tensor([token.token_id for token in scored])
    expected = reference.gather(1, token_ids[:, None])[:, 0]
    actual = torch.tensor([token.logprob for token in scored])
    return (expected - actual).abs().max().item()
