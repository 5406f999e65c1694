"""The registry of families is complete and light, and no field of a spec escapes its digest.

The digests of released models are pinned in tests/release.
"""

import subprocess
import sys
from dataclasses import fields, make_dataclass, replace

import pytest

from splitserve.models.families import FAMILIES
from splitserve.models.spec import load_spec
from tests.support import checkpoints


@pytest.fixture
def spec(tmp_path):
    """Return a spec with every kind of nested record."""
    _, llama3_settings = checkpoints.FAMILIES["llama3"]
    quantization = {"quant_method": "gptq", "bits": 4}
    config = checkpoints.tiny_config("mixtral", **llama3_settings, quantization_config=quantization)
    config.save_pretrained(tmp_path)
    return load_spec(tmp_path)


def with_new_field(record):
    """Return a copy of a dataclass, whose class has the same name and one more field."""
    values = {field.name: getattr(record, field.name) for field in fields(record)}
    extended_class = make_dataclass(
        type(record).__name__, [("novelty", bool, False)], bases=(type(record),), frozen=True
    )
    return extended_class(**values)


def test_every_family_has_a_tiny_model_to_compare_with_transformers():
    assert {model_type for model_type, _ in checkpoints.FAMILIES.values()} == set(FAMILIES)


def test_checking_a_models_family_loads_neither_torch_nor_transformers():
    code = (
        "import sys, splitserve.models.fetch; assert not {'torch', 'transformers'} & {*sys.modules}"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_field_without_a_hashed_name_is_an_error(spec):
    with pytest.raises(LookupError, match=r"ModelSpec\.novelty"):
        with_new_field(spec).digest()


def test_a_nested_field_without_a_hashed_name_is_an_error(spec):
    specs = {
        "ExpertSpec": replace(spec, experts=with_new_field(spec.experts)),
        "Llama3Scaling": replace(spec, rope_scaling=with_new_field(spec.rope_scaling)),
        "QuantConfig": replace(spec, quant_config=with_new_field(spec.quant_config)),
    }
    for class_name, changed in specs.items():
        with pytest.raises(LookupError, match=rf"{class_name}\.novelty"):
            changed.digest()


def test_every_field_changes_the_digest(spec):
    changed = [replace(spec, **{field.name: "changed"}) for field in fields(spec)]
    digests = {spec.digest(), *(variant.digest() for variant in changed)}
    assert len(digests) == 1 + len(changed)
