"""That no request makes a large message on the stream that all requests share."""

from dataclasses import replace

import pytest

from splitserve.gateway.cluster.submits import split_branches
from splitserve.request import Grammar, Request, SamplingParams, Scoring
from splitserve.rpc import wire

PROMPT = tuple(range(20_000, 50_000))
PARAMS = SamplingParams(
    max_tokens=1, temperature=0, top_p=1, top_k=0, seed=0, end_tokens=frozenset()
)
REQUEST = Request(prompt=PROMPT, namespace=b"", params=PARAMS)
LARGE_PARTS = {
    "grammar": lambda n: {"grammar": Grammar(rules=f"{n}" + "\\u0001" * 250_000, parts=())},
    "output": lambda n: {"output": PROMPT},
    "scoring": lambda n: {"scoring": Scoring(start=0, targets=PROMPT, top_logprobs=0)},
    "suffix": lambda n: {"prompt": (n, *PROMPT)},
}


@pytest.mark.parametrize("part", LARGE_PARTS)
def test_large_branches_go_in_several_messages(part):
    branches = {n: replace(REQUEST, **LARGE_PARTS[part](n)) for n in range(48)}
    batches = list(split_branches(branches))
    assert [branch_id for batch in batches for branch_id in batch] == list(branches)
    assert max(wire.encode_requests(batch).ByteSize() for batch in batches) < 2 << 20


def test_branches_that_share_their_prompt_and_grammar_go_in_one():
    shared = replace(REQUEST, grammar=Grammar(rules="a" * 250_000, parts=()))
    branches = {n: replace(shared, prompt=(*PROMPT, n)) for n in range(200)}
    assert list(split_branches(branches)) == [branches]
