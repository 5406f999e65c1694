"""Pictures, tiny checkpoints that see, and their logprobs under transformers."""

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont

from splitserve.client import image_url
from tests.support.checkpoints import reference_model, save_tiny_config
from tests.support.tiny_configs import tiny_config

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
IMAGE, OPEN, CLOSE = 290, 291, 292  # the ids after those of the tiny tokenizer

_QWEN_TOWER = {
    "hidden_size": 48,
    "intermediate_size": 56,
    "depth": 3,
    "num_heads": 2,
    "out_hidden_size": 72,
    "patch_size": 4,
    "num_position_embeddings": 25,
}
_QWEN = {
    "tokens": ("<|image_pad|>", "<|vision_start|>", "<|vision_end|>"),
    "placeholder": "<|vision_start|><|image_pad|><|vision_end|>",
    "config": {
        "image_token_id": IMAGE,
        "vision_start_token_id": OPEN,
        "vision_end_token_id": CLOSE,
    },
    "tower": _QWEN_TOWER,
    "processor": (
        "Qwen2VLImageProcessorPil",
        {"patch_size": 4, "size": {"shortest_edge": 256, "longest_edge": 4096}},
    ),
}
_SIGLIP_TOWER = {
    "hidden_size": 40,
    "intermediate_size": 56,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "patch_size": 4,
    "image_size": 48,
}
_GEMMA4 = {
    "tokens": ("<|image|>", "<|image>", "<image|>"),
    "placeholder": "\n\n<|image|>\n\n",
    "config": {"image_token_id": IMAGE, "boi_token_id": OPEN, "eoi_token_id": CLOSE},
    "tower": {
        "hidden_size": 32,
        "intermediate_size": 56,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "patch_size": 4,
        "pooling_kernel_size": 2,
        "position_embedding_size": 160,
    },
    "processor": (
        "Gemma4ImageProcessorPil",
        {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70},
    ),
}
_IDEFICS3_SIZES = {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 48}}
_IDEFICS3 = {
    "model_type": "idefics3",
    "text_family": "llama",
    "tokens": ("<image>", "<fake_token_around_image>", "<global-img>"),
    "placeholder": "<image>",
    "config": {"image_token_id": IMAGE, "scale_factor": 3, "pad_token_id": 0},
    "tower": _SIGLIP_TOWER,
    "processor": ("Idefics3ImageProcessorPil", _IDEFICS3_SIZES),
}
# What each kind of tiny model needs in order to see. "text" has changes to its text model.
SEEING = {
    "qwen3_vl": _QWEN | {"tower": _QWEN_TOWER | {"deepstack_visual_indexes": [0, 2]}},
    "qwen3_vl_moe": _QWEN | {"tower": _QWEN_TOWER | {"deepstack_visual_indexes": [1]}},
    "qwen3_5": _QWEN,
    "gemma3": {
        "tokens": ("<image_soft_token>", "<start_of_image>", "<end_of_image>"),
        "placeholder": "<start_of_image>",
        "config": {
            "image_token_index": IMAGE,
            "boi_token_index": OPEN,
            "eoi_token_index": CLOSE,
            "mm_tokens_per_image": 36,
        },
        "tower": _SIGLIP_TOWER | {"vision_use_head": False},
        "processor": ("Gemma3ImageProcessorPil", {"size": {"height": 48, "width": 48}}),
    },
    "gemma4": _GEMMA4
    | {
        "tower": _GEMMA4["tower"] | {"standardize": True},
        "text": {"use_bidirectional_attention": "vision"},
    },
    "gemma4_small": _GEMMA4 | {"tower": _GEMMA4["tower"] | {"use_clipped_linears": True}},
    "idefics3": _IDEFICS3,
    "smolvlm": _IDEFICS3
    | {"model_type": "smolvlm", "processor": ("SmolVLMImageProcessorPil", _IDEFICS3_SIZES)},
}
# Like the first SmolVLM's, this drops content that is not a list.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}:{% for part in m.content %}"
    "{% if part.type == 'image' %}{{ PLACEHOLDER }}{% else %}{{ part.text }}{% endif %}"
    "{% endfor %};{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_seeing(family, folder, **changes):
    """Save a tiny model with a vision tower, its processor's settings and its tokens."""
    kind = SEEING[family]
    text = tiny_config(kind.get("text_family", family), **kind.get("text", {}) | changes)
    model_type = kind.get("model_type", text.model_type.removesuffix("_text"))
    config = transformers.AutoConfig.for_model(
        model_type,
        text_config=text.get_text_config(),
        vision_config=dict(kind["tower"]),
        **kind["config"],
    )
    save_tiny_config(config, folder)
    tokenizer = transformers.LlamaTokenizer.from_pretrained(folder)
    tokenizer.add_tokens(list(kind["tokens"]), special_tokens=True)
    assert tokenizer.convert_tokens_to_ids(list(kind["tokens"])) == [IMAGE, OPEN, CLOSE]
    tokenizer.chat_template = _TEMPLATE.replace("PLACEHOLDER", repr(kind["placeholder"]))
    tokenizer.save_pretrained(folder)
    hf_processor(family).save_pretrained(folder)
    return folder


def hf_processor(family):
    name, settings = SEEING[family]["processor"]
    return getattr(transformers, name)(**settings)


def noise(width, height, seed=0):
    """Return a picture in which every pixel differs from its neighbours."""
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)
    return Image.fromarray(pixels)


def sign(word, size=(640, 360)):
    """Return a picture of a word."""
    picture = Image.new("RGB", size, "white")
    centre = size[0] / 2, size[1] / 2
    font = ImageFont.load_default(size[0] / 6)
    ImageDraw.Draw(picture).text(centre, word, fill="black", font=font, anchor="mm")
    return picture


def user(*parts):
    """Return a conversation of one message, from texts and pictures."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": image_url(part)}}
        for part in parts
    ]
    return [{"role": "user", "content": content}]


def reference_logprobs(family, folder, tokens, pictures):
    """Return transformers' logprobs for tokens whose image tokens stand for these pictures."""
    is_idefics3 = family in ("idefics3", "smolvlm")
    images = [pictures] if is_idefics3 else pictures
    inputs = dict(hf_processor(family)(images, return_tensors="pt"))
    for name in ("num_crops", "num_soft_tokens_per_image"):
        inputs.pop(name, None)
    ids = torch.tensor([tokens])
    if not is_idefics3:
        inputs["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (
            ids == IMAGE
        ).long()
    with torch.no_grad():
        return reference_model(folder)(input_ids=ids, **inputs).logits[0].log_softmax(dim=-1)


def largest_error(reference, completion):
    """Return how far a completion's logprobs are from the last rows but one of a reference."""
    rows = reference[-len(completion.tokens) - 1 : -1]
    pairs = zip(rows, completion.tokens, strict=True)
    return max(abs(row[token.token_id].item() - token.logprob) for row, token in pairs)
