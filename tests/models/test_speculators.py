"""An EAGLE-3 head in the format of the speculators library drafts what its definition says."""

import json
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from torch.nn.functional import rms_norm
from transformers.models.qwen3 import modeling_qwen3

from splitserve.config import WorkerConfig
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import load_model
from splitserve.engine.step_inputs import to_batch
from splitserve.errors import StartupError
from tests.support.checkpoints import edit_json, reference_model, save_tiny
from tests.support.kernels import GREEDY, random
from tests.support.tiny_configs import tiny_config

HIDDEN = 72
TAPPED = [0, 1, 2]
TOKENS = [5 + 7 * position % 250 for position in range(30)]
# Its heads differ from the target's in number and size, so its keys take a section of their own.
LAYER = tiny_config("qwen3", num_hidden_layers=1, num_key_value_heads=3, head_dim=24)


def save_head(folder, **options):
    """Save a random head. Return its tensors, and its layer as a module of transformers'."""
    layer = modeling_qwen3.Qwen3DecoderLayer(LAYER, layer_idx=0)
    for name in ("q_proj", "k_proj", "v_proj"):
        width = getattr(layer.self_attn, name).out_features
        setattr(layer.self_attn, name, torch.nn.Linear(2 * HIDDEN, width, bias=False))
    shapes = {f"layers.0.{name}": tensor.shape for name, tensor in layer.state_dict().items()}
    shapes |= {
        "embed_tokens.weight": (301, HIDDEN),
        "fc.weight": (HIDDEN, 3 * HIDDEN),
        "layers.0.hidden_norm.weight": (HIDDEN,),
        "norm.weight": (HIDDEN,),
        "lm_head.weight": (100, HIDDEN),
    }
    if options.get("norm_before_fc"):
        shapes["input_norm.weight"] = (3 * HIDDEN,)
    if options.get("fc_norm"):
        shapes |= {f"fc_norm.{index}.weight": (HIDDEN,) for index in range(3)}
    tensors = {
        name: (("norm" in name) + random(*shape, seed=seed) / 8).bfloat16().float()
        for seed, (name, shape) in enumerate(shapes.items())
    }
    layer.load_state_dict({name: tensors[f"layers.0.{name}"] for name in layer.state_dict()})
    folder.mkdir()
    vocabulary = {"d2t": torch.arange(100), "t2d": torch.arange(301) < 100}
    save_file(tensors | vocabulary, folder / "model.safetensors")
    config = {
        "speculators_model_type": "eagle3",
        "transformer_layer_config": LAYER.to_diff_dict(),
        "eagle_aux_hidden_state_layer_ids": TAPPED,
    }
    (folder / "config.json").write_text(json.dumps(config | options))
    return tensors, layer


@torch.no_grad()
def expected_logits(target, tensors, layer, next_token, options):
    """Return the logits of the two tokens that the head drafts after `TOKENS`."""

    def norm(x, name):
        return rms_norm(x, x.shape[-1:], tensors[f"{name}.weight"], LAYER.rms_norm_eps)

    hidden = target(torch.tensor([TOKENS[:-1]]), output_hidden_states=True).hidden_states
    tapped = [hidden[index][0] for index in TAPPED]
    if options.get("fc_norm"):
        tapped = [norm(state, f"fc_norm.{index}") for index, state in enumerate(tapped)]
    states = torch.cat(tapped, dim=1)
    if options.get("norm_before_fc"):
        states = norm(states, "input_norm")
    states = states @ tensors["fc.weight"].T
    table = target.get_input_embeddings().weight
    if options.get("embed_requires_grad"):
        table = tensors["embed_tokens.weight"]

    logits = []
    for tokens in (TOKENS[1:], [*TOKENS[1:], next_token]):
        normalized = norm(states, "layers.0.hidden_norm")
        x = torch.cat((layer.input_layernorm(table[tokens]), normalized), dim=1)[None]
        rope = modeling_qwen3.Qwen3RotaryEmbedding(LAYER)(x, torch.arange(len(tokens))[None])
        mask = torch.full((len(tokens), len(tokens)), -torch.inf).triu(1)[None, None]
        x = layer.self_attn(x, position_embeddings=rope, attention_mask=mask)[0][0]
        x += normalized if options.get("norm_before_residual") else states
        x += layer.mlp(layer.post_attention_layernorm(x))
        logits.append(tensors["lm_head.weight"] @ norm(x[-1], "norm"))
        handed_on = norm(x, "norm") if options.get("norm_output") else x
        states = torch.cat((states, handed_on[-1:]))
    return torch.stack(logits)


def load(target, head):
    return load_model(
        WorkerConfig(
            str(target),
            kv_cache_dtype="float32",
            speculative_algorithm="EAGLE3",
            speculative_draft_model_path=str(head),
        )
    )


def drafted_logits(model, next_token):
    runner = model.runner
    pages = state_table = [3, 1, 2]
    runner.launch(
        [Slice(TOKENS[:-1], 0, pages, sampling_params=None, state_table=state_table)]
    ).wait()
    forward = partial(model.draft_head.forwards(1)[0], model.pools)
    program = runner.kernels.compile(forward, runner.limits)
    logits = []
    for start, token in enumerate((TOKENS[-1], next_token), start=len(TOKENS) - 1):
        row = Slice([token], start, pages, GREEDY, state_table=state_table)
        logits.append(program(to_batch([row]))[0].clone())
    return torch.stack(logits)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {"norm_before_residual": True}),
        ("gpt_oss", {"norm_before_fc": True, "embed_requires_grad": True}),
        ("olmo2", {"fc_norm": True, "norm_output": True}),
    ],
)
def test_two_drafted_tokens_have_the_logits_of_the_definition(family, options, tmp_path):
    target = save_tiny(family, tmp_path / "target")
    tensors, layer = save_head(tmp_path / "head", **options)
    model = load(target, tmp_path / "head")
    expected = expected_logits(reference_model(target), tensors, layer, 9, options)
    # Hidden states are kept in 16 bits.
    torch.testing.assert_close(drafted_logits(model, 9), expected, atol=0.02, rtol=0)
    assert model.draft_head.token_ids.tolist() == list(range(0, 200, 2))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"speculators_model_type": "dflash"}, "speculators_model_type='dflash'"),
        ({"transformer_layer_config": None}, "transformer_layer_config"),
        ({"eagle_aux_hidden_state_layer_ids": [0, 1, 7]}, r"layers \[0, 1, 7\]"),
        ({"fc_norm": True}, "no tensor named fc_norm.0.weight"),
    ],
)
def test_a_head_that_does_not_fit_is_refused_by_name(tiny, changes, cause, tmp_path):
    save_head(tmp_path / "head")
    edit_json(tmp_path / "head" / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        load(tiny, tmp_path / "head")
