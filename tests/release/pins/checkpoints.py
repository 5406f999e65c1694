"""Writes tiny models, adapters and draft heads whose files are the same bytes everywhere.

A fingerprint holds digests of these files. So no library that could change its output writes
them, and no random generator fills them. Any change to what is written here breaks the pins.
"""

import hashlib
import json
import math
import struct
from typing import NamedTuple

import numpy as np

ADAPTER_RANK = 4


class Tensor(NamedTuple):
    dtype: str  # as safetensors spells it
    array: np.ndarray


def write_model(folder, config):
    hidden = config["hidden_size"]
    tensors = _floats("model.embed_tokens.weight", config["vocab_size"], hidden)
    tensors |= _norm("model.norm", hidden)
    if not config["tie_word_embeddings"]:
        tensors |= _floats("lm_head.weight", config["vocab_size"], hidden)
    for index in range(config["num_hidden_layers"]):
        layer = f"model.layers.{index}"
        tensors |= _norm(f"{layer}.input_layernorm", hidden)
        tensors |= _attention(layer, config, hidden)
        tensors |= _feed_forward(layer, config, index)
    _write_json(folder / "config.json", config)
    _write_safetensors(folder / "model.safetensors", tensors)
    _write_tokenizer(folder, config["vocab_size"])


def write_adapter(folder, config):
    """Write a LoRA adapter that changes every projection of a dense model."""
    hidden = config["hidden_size"]
    attention = _attention_shapes(config, hidden)
    mlp = _mlp_shapes(hidden, config["intermediate_size"])
    tensors = {}
    for index in range(config["num_hidden_layers"]):
        for block, shapes in (("self_attn", attention), ("mlp", mlp)):
            for name, (outputs, inputs) in shapes.items():
                module = f"base_model.model.model.layers.{index}.{block}.{name}"
                tensors |= _floats(f"{module}.lora_A.weight", ADAPTER_RANK, inputs)
                tensors |= _floats(f"{module}.lora_B.weight", outputs, ADAPTER_RANK)
    settings = {"peft_type": "LORA", "r": ADAPTER_RANK, "lora_alpha": 7}
    _write_json(folder / "adapter_config.json", settings)
    _write_safetensors(folder / "adapter_model.safetensors", tensors)


def write_draft_head(folder, config, algorithm):
    tensors = {"EAGLE": _eagle, "EAGLE3": _eagle3, "MEDUSA": _medusa}[algorithm](config)
    _write_json(folder / "config.json", config | {"num_hidden_layers": 1})
    _write_safetensors(folder / "model.safetensors", tensors)


def _eagle(config):
    hidden = config["hidden_size"]
    return (
        _floats("fc.weight", hidden, 2 * hidden)
        | _floats("fc.bias", hidden)
        | _attention("layers.0", config, hidden)
        | _feed_forward("layers.0", config, 0)
    )


def _eagle3(config):
    hidden = config["hidden_size"]
    return (
        _floats("fc.weight", hidden, 3 * hidden)
        | _norm("midlayer.input_layernorm", hidden)
        | _norm("midlayer.hidden_norm", hidden)
        | _attention("midlayer", config, 2 * hidden)
        | _feed_forward("midlayer", config, 0)
        | _norm("norm", hidden)
        | _floats("lm_head.weight", config["vocab_size"], hidden)
    )


def _medusa(config):
    hidden = config["hidden_size"]
    return (
        _floats("0.0.linear.weight", hidden, hidden)
        | _floats("0.0.linear.bias", hidden)
        | _floats("0.1.weight", config["vocab_size"], hidden)
    )


def _attention_shapes(config, inputs):
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return {
        "q_proj": (queries, inputs),
        "k_proj": (keys, inputs),
        "v_proj": (keys, inputs),
        "o_proj": (config["hidden_size"], queries),
    }


def _mlp_shapes(hidden, inner, names=("gate_proj", "up_proj", "down_proj")):
    gate, up, down = names
    return {gate: (inner, hidden), up: (inner, hidden), down: (hidden, inner)}


def _attention(layer, config, inputs):
    family = config["model_type"]
    tensors = {}
    for name, shape in _attention_shapes(config, inputs).items():
        module = f"{layer}.self_attn.{name}"
        tensors |= _matrix(module, config, *shape)
        if config.get("attention_bias") or (family == "qwen2" and name != "o_proj"):
            tensors |= _floats(f"{module}.bias", shape[0])
    if family in ("qwen3", "qwen3_moe"):
        tensors |= _norm(f"{layer}.self_attn.q_norm", config["head_dim"])
        tensors |= _norm(f"{layer}.self_attn.k_norm", config["head_dim"])
    return tensors


def _feed_forward(layer, config, index):
    family = config["model_type"]
    hidden = config["hidden_size"]
    tensors = _norm(f"{layer}.post_attention_layernorm", hidden)
    if family == "mixtral":
        shapes = _mlp_shapes(hidden, config["intermediate_size"], ("w1", "w3", "w2"))
        count = config["num_local_experts"]
        return tensors | _experts(f"{layer}.block_sparse_moe", config, count, shapes)
    if family == "qwen3_moe" and index not in config["mlp_only_layers"]:
        shapes = _mlp_shapes(hidden, config["moe_intermediate_size"])
        return tensors | _experts(f"{layer}.mlp", config, config["num_experts"], shapes)
    return tensors | _mlp(f"{layer}.mlp", config, _mlp_shapes(hidden, config["intermediate_size"]))


def _experts(block, config, count, shapes):
    tensors = _floats(f"{block}.gate.weight", count, config["hidden_size"])
    for expert in range(count):
        tensors |= _mlp(f"{block}.experts.{expert}", config, shapes)
    return tensors


def _mlp(block, config, shapes):
    tensors = {}
    for name, shape in shapes.items():
        tensors |= _matrix(f"{block}.{name}", config, *shape)
        if config.get("mlp_bias"):
            tensors |= _floats(f"{block}.{name}.bias", shape[0])
    return tensors


def _matrix(module, config, outputs, inputs):
    """Return a projection's tensors, in the format that the config's quantization asks for."""
    quantization = config.get("quantization_config")
    if not quantization:
        return _floats(f"{module}.weight", outputs, inputs)
    layout = {"awq": _awq, "gptq": _gptq, "fp8": _fp8}[quantization["quant_method"]]
    return layout(module, quantization, outputs, inputs)


def _awq(module, quantization, outputs, inputs):
    groups = inputs // quantization["group_size"]
    return (
        _words(f"{module}.qweight", inputs, outputs // 8)
        | _words(f"{module}.qzeros", groups, outputs // 8)
        | _scales(f"{module}.scales", 2**-14, groups, outputs)
    )


def _gptq(module, quantization, outputs, inputs):
    bits = quantization["bits"]
    per_word = 32 // bits
    groups = inputs // quantization["group_size"]
    columns = np.arange(inputs, dtype="<i4")
    if quantization["desc_act"]:
        columns = columns * 7 % inputs  # A permutation, since no width is a multiple of 7.
    return (
        _words(f"{module}.qweight", inputs // per_word, outputs)
        | _words(f"{module}.qzeros", groups, outputs // per_word)
        | _scales(f"{module}.scales", 2 ** (-10 - bits), groups, outputs)
        | {f"{module}.g_idx": Tensor("I32", columns // quantization["group_size"])}
    )


def _fp8(module, quantization, outputs, inputs):
    rows, columns = quantization["weight_block_size"]
    blocks = math.ceil(outputs / rows), math.ceil(inputs / columns)
    # With one bit of the exponent cleared, no code is NaN.
    codes = _bytes(f"{module}.weight", outputs, inputs) & 0b1011_1111
    scales = _scales(f"{module}.weight_scale_inv", 2**-10, *blocks)
    return {f"{module}.weight": Tensor("F8_E4M3", codes)} | scales


def _bytes(name, *shape):
    """Return an array of bytes that depends only on the name and the shape."""
    stream = hashlib.shake_128(name.encode()).digest(math.prod(shape))
    return np.frombuffer(stream, np.uint8).reshape(shape)


def _floats(name, *shape):
    """Make a tensor of values within 1/4 of zero. None is zero."""
    digits, shifts = _bytes(name, 2, *shape).astype(np.int32)
    return {name: _bfloat16((2 * digits - 255) / (1024 << shifts % 4))}


def _norm(module, width):
    """Make a norm's weights, within 1/2 of one. None is one."""
    digits = _bytes(module, width).astype(np.int32) % 64
    return {f"{module}.weight": _bfloat16((2 * digits + 65) / 128)}


def _scales(name, unit, *shape):
    multiples = _bytes(name, *shape).astype(np.int32) + 64
    return {name: Tensor("F16", (multiples * unit).astype("<f2"))}


def _words(name, *shape):
    return {name: Tensor("I32", _bytes(name, *shape, 4).view("<i4")[..., 0])}


def _bfloat16(values):
    """Convert values of at most eight significant bits, so that nothing is rounded."""
    return Tensor("BF16", (values.astype("<f4").view("<u4") >> 16).astype("<u2"))


def _write_safetensors(path, tensors):
    header = {}
    data = bytearray()
    # The widest types come first, which keeps every tensor aligned.
    for name in sorted(tensors, key=lambda name: (-tensors[name].array.itemsize, name)):
        dtype, array = tensors[name]
        offsets = len(data), len(data) + array.nbytes
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


def _write_tokenizer(folder, size):
    """Write a tokenizer with one printable character to a token."""
    vocabulary = {chr(ord("!") + token): token for token in range(size)}
    model = {"type": "BPE", "vocab": vocabulary, "merges": []}
    _write_json(folder / "tokenizer.json", {"version": "1.0", "added_tokens": [], "model": model})
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": "#"}
    _write_json(folder / "tokenizer_config.json", settings)


def _write_json(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, sort_keys=True))
