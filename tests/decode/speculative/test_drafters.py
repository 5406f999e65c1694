"""Every drafter in a real engine, under sampling, penalties and grammars."""

import itertools
import shutil
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from splitserve.config import WorkerConfig
from splitserve.decode.speculative.setup import load_speculator
from splitserve.engine import logits_processor
from splitserve.engine.scheduling.slice import Slice
from splitserve.engine.startup.loading import load_model
from splitserve.engine.startup.sizing import drafter_bytes
from splitserve.engine.step_inputs import to_batch
from splitserve.errors import StartupError
from splitserve.pretrained.tokenizer import Tokenizer
from splitserve.request import Grammar, GrammarPart, Request, SamplingParams
from tests.support.checkpoints import edit_json, save_tiny
from tests.support.engines import generate

PLAIN = SamplingParams(
    max_tokens=40, temperature=0.0, top_p=1.0, top_k=0, seed=0, end_tokens=frozenset({2})
)
PENALTIES = {"presence_penalty": 0.5, "frequency_penalty": 0.4, "repetition_penalty": 1.3}
RULES = GrammarPart("ebnf", 'root ::= one one one\none ::= [a-c] [a-c]? " the " [éè] " end é"', "")
GRAMMARS = [Grammar("start: @g0", (RULES,), backend) for backend in ("xgrammar", "llguidance")]
PROMPT = tuple(range(260, 270)) * 3
REQUESTS = [
    Request(PROMPT, b"", replace(PLAIN, end_tokens=frozenset())),
    Request(PROMPT, b"", replace(PLAIN, end_tokens=frozenset())),  # Its pages turn out to exist.
    Request(PROMPT[:17], b"", replace(PLAIN, temperature=0.7, top_p=0.9, top_logprobs=3)),
    Request(PROMPT[:5], b"", replace(PLAIN, logit_bias=((2, 6), (300, 1)), min_tokens=9)),
    Request((300, *PROMPT), b"", replace(PLAIN, temperature=0.3, **PENALTIES), output=(261, 261)),
    *(
        Request(PROMPT, b"", replace(PLAIN, temperature=1, **PENALTIES), grammar=grammar)
        for grammar in GRAMMARS
    ),
]


def run(folder, **settings):
    """Return the answers and traces of `REQUESTS`, in a pool so small that some are preempted."""
    small = {"max_total_tokens": 256, "page_size": 8, "chunked_prefill_size": 80}
    config = WorkerConfig(str(folder), poison_freed_pages=True, **small | settings)
    replies = generate(replace(config, disable_adaptive_speculation=True), REQUESTS)
    answers = [
        [(token.id, token.logprob, token.top, token.finish) for token in reply] for reply in replies
    ]
    return answers, [reply[-1].trace for reply in replies]


def drafting(algorithm, path=None):
    """Return the settings that choose a drafter."""
    model_path = str(path) if path else None
    return {"speculative_algorithm": algorithm, "speculative_draft_model_path": model_path}


@pytest.fixture(scope="module")
def expected(deep):
    answers, traces = run(deep, disable_jump_forward=True)
    assert not any(trace.drafted for trace in traces)
    return answers


def test_forced_text_is_drafted_by_default(deep, expected):
    answers, traces = run(deep)
    assert answers == expected
    assert [bool(trace.accepted) for trace in traces] == [False] * 5 + [True] * 2


def test_nothing_is_drafted_under_a_grammar_that_is_slow(deep, expected, monkeypatch):
    clock = itertools.count(step=0.008)  # Each mask is slow, but within the time budget.
    monkeypatch.setattr(logits_processor, "time", SimpleNamespace(thread_time=clock.__next__))
    answers, traces = run(deep, **drafting("STANDALONE", deep))
    assert answers == expected
    assert all(trace.drafted <= 10 < len(answers[-1]) for trace in traces[-2:])


def test_a_head_counts_towards_the_memory_limit(deep, heads):
    config = WorkerConfig(str(deep), **drafting("MEDUSA", heads.folder / "MEDUSA"))
    num_parameters = sum(weight.numel() for weight in heads.modules["MEDUSA"].parameters())
    assert drafter_bytes(config, torch.bfloat16, torch.float16).weights >= 2 * num_parameters


def test_a_model_that_drafts_for_itself_is_always_accepted(deep, expected):
    settings = drafting("STANDALONE", deep) | {"max_running_requests": 4}
    answers, traces = run(deep, disable_jump_forward=True, **settings)
    assert answers == expected
    assert [trace.accepted for trace in traces] == [trace.drafted for trace in traces]
    assert all(trace.accepted for trace in traces)


@pytest.mark.parametrize("algorithm", ["NGRAM", "STANDALONE", "EAGLE", "EAGLE3", "MEDUSA"])
def test_wrong_drafts_change_nothing(deep, heads, expected, algorithm, tmp_path):
    path = heads.folder / algorithm if algorithm in heads.offline else None
    if algorithm == "STANDALONE":
        path = save_tiny("mistral", tmp_path, vocab_size=295)
    answers, traces = run(deep, **drafting(algorithm, path))
    assert answers == expected
    assert 0 < sum(trace.accepted for trace in traces) < sum(trace.drafted for trace in traces)


@pytest.mark.parametrize("algorithm", ["EAGLE", "EAGLE3", "MEDUSA"])
def test_a_head_is_accepted_as_often_as_offline(deep, heads, algorithm):
    config = WorkerConfig(str(deep), **drafting(algorithm, heads.folder / algorithm))
    config = replace(config, speculative_num_steps=3, disable_adaptive_speculation=True)
    config = replace(config, kv_cache_dtype="float32")
    requests = [
        Request(
            tuple(text.tokens[: text.prompt_length].tolist()),
            b"",
            replace(
                PLAIN, max_tokens=len(text.tokens) - text.prompt_length, end_tokens=frozenset()
            ),
        )
        for text in heads.texts
    ]
    # Each prompt's last token is then a step of its own, as it is after a prefill worker.
    config = replace(
        config, chunked_prefill_size=len(requests[0].prompt) - 1, max_running_requests=1
    )
    replies = generate(config, requests)
    outputs = [[token.id for token in reply] for reply in replies]
    assert outputs == [text.tokens[21:].tolist() for text in heads.texts]
    traces = [reply[-1].trace for reply in replies]
    num_accepted = sum(trace.accepted for trace in traces)
    num_drafted = sum(trace.drafted for trace in traces)
    assert (num_accepted, num_drafted) == pytest.approx(heads.offline[algorithm], abs=4)
    assert 0.1 < num_accepted / num_drafted < 0.95


@pytest.mark.parametrize("length", [2, 17, 40])
def test_eagle_sees_each_token_with_the_state_before_it_and_no_other(deep, heads, length):
    model = load_model(WorkerConfig(str(deep), **drafting("EAGLE", heads.folder / "EAGLE")))
    runner = model.runner
    head = heads.modules["EAGLE"]
    text = heads.texts[0]
    pages = [3, 1, 2]
    tokens = text.tokens[:length].tolist()
    runner.launch(
        [Slice(tokens=tokens[:-1], start=0, page_table=pages, sampling_params=None)]
    ).wait()
    program = runner.kernels.compile(
        partial(model.draft_head.forwards(1)[0], model.pools), runner.limits
    )
    last_token = Slice(
        tokens=tokens[-1:], start=length - 1, page_table=pages, sampling_params=PLAIN
    )
    logits = program(to_batch([last_token]))[0]
    expected = head.output @ head(head.embedding[tokens[1:]], text.final[: length - 1])[-1]
    torch.testing.assert_close(logits, expected, atol=0.02, rtol=0)


def test_a_drafter_that_does_not_fit_is_refused_by_name(deep, heads, smol, tmp_path):
    def refusal(algorithm, path):
        with pytest.raises(StartupError) as caught:
            model = load_model(WorkerConfig(str(deep), **drafting(algorithm, path)))
            load_speculator(model, Tokenizer(deep))
        return str(caught.value)

    assert "another tokenizer" in refusal("STANDALONE", smol)
    assert "none of medusa_lm_head" in refusal("MEDUSA", tmp_path)
    assert "no EAGLE3 head" in refusal("EAGLE3", heads.folder / "EAGLE")
    copy = shutil.copytree(heads.folder / "EAGLE", tmp_path / "copy")
    file = copy / "pytorch_model.bin"
    torch.save(torch.load(file) | {"fc_norm.weight": torch.ones(72)}, file)
    assert "fc_norm.weight" in refusal("EAGLE", copy)
    edit_json(copy / "config.json", num_key_value_heads=3)
    assert "k_proj.weight has shape" in refusal("EAGLE", copy)
    edit_json(copy / "config.json", vocab_size=300)
    assert "its vocab_size is 300" in refusal("EAGLE", copy)
    edit_json(copy / "config.json", model_type="gpt2")
    assert "model_type='gpt2'" in refusal("EAGLE", copy)
    shutil.copy(heads.folder / "EAGLE" / "config.json", copy)
    file.write_text("not a pickle")
    assert "cannot read" in refusal("EAGLE", copy)
