"""The registry of families is complete and light, and no field of a spec escapes its digest.

The digests of released models are pinned in tests/release.
"""

import subprocess
import sys
from dataclasses import fields, is_dataclass, replace

import pytest

from splitserve.errors import StartupError
from splitserve.models.config import load_spec
from splitserve.models.families import FAMILIES
from tests.support import tiny_configs
from tests.support.checkpoints import edit_json
from tests.support.vision import SEEING


def spec_of(folder, family, **changes):
    tiny_configs.tiny_config(family, **changes).save_pretrained(folder)
    return load_spec(folder)


def test_every_family_has_a_tiny_model_to_compare_with_transformers():
    configs = map(tiny_configs.tiny_config, tiny_configs.FAMILIES)
    pairs = [(config.model_type, config.get_text_config().model_type) for config in configs]
    pairs += [(seeing["model_type"],) for seeing in SEEING.values() if "model_type" in seeing]
    other_names = {name for name, family in FAMILIES.items() if family.config_type}
    assert {model_type for pair in pairs for model_type in pair} == set(FAMILIES) - other_names


def test_checking_a_models_family_loads_neither_torch_nor_transformers():
    code = (
        "import sys, splitserve.models.fetch; assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def variants(value):
    """Yield a copy of a value for each of its leaves, with that leaf changed."""
    if is_dataclass(value):
        for field in fields(value):
            for changed in variants(getattr(value, field.name)) if field.compare else ():
                yield replace(value, **{field.name: changed})
    elif isinstance(value, tuple) and value:
        for index, item in enumerate(value):
            for changed in variants(item):
                yield (*value[:index], changed, *value[index + 1 :])
    else:
        yield not value if isinstance(value, bool) else "changed"


@pytest.mark.parametrize("family", ["gemma4_moe", "glm4_moe", "phi3"])
def test_every_field_changes_the_digest(family, tmp_path):
    spec = spec_of(tmp_path, family, quantization_config={"quant_method": "gptq", "bits": 4})
    digests = [variant.digest() for variant in (spec, *variants(spec))]
    assert len(set(digests)) == len(digests) > 100


# Between them, these set nearly every field of a spec. Stored pages are filed under the digests.
DIGESTS = {
    "gemma3": "05009c7ed95c28ed",
    "gemma4_moe": "91e24f40baec3413",
    "gemma4_small": "c9d82296859efd61",
    "gpt_oss": "ecbca8720118851c",
    "phi3": "f5298a12dc8efda6",
    "glm4_moe": "287ff986f07035f5",
    "ministral3": "4fea1d0ad8d4f165",
    "granite": "9153bb2fa9855286",
}


def test_no_field_has_changed_its_name_or_its_default(tmp_path):
    assert {family: spec_of(tmp_path, family).digest() for family in DIGESTS} == DIGESTS


def test_a_released_family_with_a_newer_option_has_another_digest(tmp_path):
    options = [
        {},
        {"hidden_act": "gelu_pytorch_tanh"},
        {"rope_parameters": {"rope_type": "linear", "factor": 2.0}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 1.0}},
        {"quantization_config": {"quant_method": "modelopt", "quant_algo": "FP8"}},
    ]
    digests = {spec_of(tmp_path, "mixtral", **changes).digest() for changes in options}
    assert len(digests) == len(options)


def test_yarn_that_is_added_to_a_config_extends_its_context(tmp_path):
    rope = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 400}
    assert spec_of(tmp_path, "qwen3", rope_parameters=rope).max_position_embeddings == 1600


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step=0"),
        ("glm4_moe", {"n_group": 5}, "n_group"),
        ("glm4_moe", {"topk_group": 0}, "topk_group"),
        ("glm4_moe", {"num_experts_per_tok": 7}, "not from 1 to 6"),
        ("minimax_m2", {"scoring_func": "softmax"}, "scoring_func='softmax'"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("gemma4_small", {"use_bidirectional_attention": "all"}, "is_causal|bidirectional"),
        ("gemma4_small", {"num_kv_shared_layers": 5}, "num_kv_shared_layers|layer types"),
        ("gpt_oss", {"layer_types": ["linear_attention"] * 3}, "linear_attention"),
        ("granite", {"logits_scaling": 0}, "config.json"),
        ("mistral3", {"text_config": {"model_type": "gpt2"}}, "text_config has model_type='gpt2'"),
    ],
)
def test_a_familys_own_settings_are_refused_by_name(family, changes, cause, tmp_path):
    spec_of(tmp_path, family)
    edit_json(tmp_path / "config.json", **changes)
    with pytest.raises(StartupError, match=cause):
        load_spec(tmp_path)
