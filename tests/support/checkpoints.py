"""Checkpoints to test with, real or tiny and random, and their logprobs under transformers."""

import json
from functools import partial

import torch
import transformers

from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.step_inputs import to_batch
from splitserve.kernels.batch import Limits
from splitserve.models.config import load_spec
from splitserve.models.decoder import Decoder
from splitserve.models.loading.loader import Loader
from splitserve.models.loading.stored_weights import StoredWeights
from splitserve.models.page_layout import PageLayout
from splitserve.pretrained import checkpoint
from splitserve.pretrained.tokenizer import Tokenizer
from tests.support.tiny_configs import tiny_config

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_PAGE_SIZE = 16


def save_tiny(family, folder, dtype=torch.bfloat16, original_names=True, **changes):
    """Save a tiny model in several files, with every weight, norm and bias far from neutral."""
    return save_tiny_config(tiny_config(family, **changes), folder, dtype, original_names)


def save_tiny_config(config, folder, dtype=torch.bfloat16, original_names=True):
    """Do what `save_tiny` does, for any config."""
    torch.manual_seed(0)
    model = _model_class(config).from_config(config)
    # Some families keep learnt values in buffers, which the state also lists.
    for name, tensor in model.state_dict().items():
        if not (name == "lm_head.weight" and config.tie_word_embeddings):
            randomize(name, tensor)
    model.to(dtype).save_pretrained(
        folder, max_shard_size="100KB", save_original_format=original_names
    )
    save_sentencepiece_tokenizer(folder)
    return folder


def randomize(name, tensor):
    """Fill a tensor at random. A recurrence's state gets a half-life of about a hundred tokens."""
    if name.endswith(("put_min", "put_max")):  # the limits of a linear layer that clips
        return tensor.fill_(-1.5 if name.endswith("min") else 1.25)
    mean = 1.0 if "norm" in name or "scal" in name else 0.0
    return tensor.normal_(mean=-4.5 if name.endswith("A_log") else mean, std=0.15)


def _model_class(config):
    if config.get_text_config() is config:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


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
    """Return the number of ids that the tokenizer knows. The rest of the vocabulary is padding."""
    return Tokenizer(folder).size


def load_decoder(kernels, folder, context=16, kv_dtype=torch.float32, **options):
    """Load a checkpoint into our decoder. The options are those of `Loader`."""
    spec = load_spec(folder)
    files = checkpoint.weight_files(folder)
    weights = StoredWeights(files, None, spec.quant_config, spec.tensor_names.renames)
    loader = Loader(spec=spec, weights=weights, kernels=kernels, context=context, **options)
    return Decoder(loader, PageLayout(spec, _PAGE_SIZE, kv_dtype, loader.shard))


def logprobs_with(kernels, folder, tokens, kv_dtype=torch.float32, context=None, **options):
    """Return our decoder's logprobs on these kernels, for every position and every token."""
    length = len(tokens)
    decoder = load_decoder(kernels, folder, context or length, kv_dtype, **options)
    num_pages = length // _PAGE_SIZE + 1
    pools = decoder.layout.allocate(kernels, num_pages, num_pages + 1)
    limits = Limits(max_rows=length, max_sequences=length, context_length=context or length)
    program = kernels.compile(partial(decoder.forward, pools), limits)
    pages = list(reversed(range(num_pages)))
    state_table = [page + 1 for page in pages]
    batch = to_batch([Slice(tokens, 0, pages, sampling_params=None, state_table=state_table)])
    return program(batch._replace(output_rows=batch.positions)).log_softmax(dim=-1)


def reference_model(folder, dtype=torch.float32):
    """Load a checkpoint with transformers."""
    # transformers' grouped product for experts cannot take odd widths, so its plain loop is used.
    load = _model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained
    return load(folder, dtype=dtype, experts_implementation="eager")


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
