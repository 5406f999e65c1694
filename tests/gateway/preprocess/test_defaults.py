"""Which sampling parameters come from the request, and which from the model's files."""

import json

import pytest

from splitserve.gateway.preprocess.defaults import SamplingDefaults
from splitserve.gateway.schema.base import parse
from splitserve.gateway.schema.options import Options


@pytest.fixture
def resolve(tmp_path):
    def resolve(model_settings, **fields):
        (tmp_path / "config.json").write_text('{"eos_token_id": 2}')
        (tmp_path / "generation_config.json").write_text(json.dumps(model_settings))
        defaults = SamplingDefaults(tmp_path, tokenizer_end_token=9, vocab_size=10)
        return defaults.resolve(parse(Options, fields), max_tokens=5, constrained=False)[0]

    return resolve


def test_the_request_beats_the_model_and_zero_is_zero(resolve):
    model = {"temperature": 0.6, "top_p": 0.9, "top_k": 20, "min_p": 0.1, "repetition_penalty": 1.1}
    params = resolve(model, temperature=0, top_p=None, top_k=-1, seed=0, min_p=0)
    assert (params.min_p, params.repetition_penalty) == (0, 1.1)
    assert (params.temperature, params.top_p, params.top_k, params.seed) == (0, 0.9, 0, 0)


def test_a_model_that_does_not_sample_is_greedy_unless_asked(resolve):
    assert resolve({"do_sample": False}).temperature == 0
    assert resolve({"do_sample": False}, temperature=1).temperature == 1


def test_end_tokens_come_from_every_file(resolve):
    assert resolve({"eos_token_id": [0, 7, 10]}).end_tokens == {0, 2, 7, 9}
    assert resolve({}, ignore_eos=True, stop_token_ids=[5]).end_tokens == {5}


def test_requests_without_a_seed_differ(resolve):
    assert resolve({}).seed != resolve({}).seed
