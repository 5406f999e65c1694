"""A prompt is computed where its first token comes soonest."""

import pytest

from splitserve.common.page_hash import hash_pages
from splitserve.common.rates import Rates
from splitserve.gateway.cluster.placement import Outlook, Placer, Prompt
from splitserve.gateway.cluster.router import Router

PAGE = 16
IDLE = Outlook(
    rates=Rates.guess(step=0.02, token=0.001),
    backlog_seconds=0,
    stream_step_seconds=0,
    prompt_share=1,
    chunk_tokens=256,
    bytes_per_token=1000,
    links={"p": 1e9, "d": 1e9},
)
STREAMING = IDLE._replace(stream_step_seconds=0.03, prompt_share=0.6)
FULL = IDLE._replace(stream_step_seconds=0.08, prompt_share=0.09)
BEHIND = IDLE._replace(backlog_seconds=8)


def fleet(prefill, decode):
    router = Router()
    placer = Placer(router)
    for address, role, outlook in (("p", "prefill", prefill), ("d", "decode", decode)):
        router.reset(address, role)
        if outlook:
            placer.update(address, outlook)
    return router, placer


def place(router, placer, num_tokens, *, held=0, token=1, follows_load=True):
    hashes = hash_pages(b"", [token] * num_tokens, PAGE)
    added = hashes[: held // PAGE]
    router.update("d", added=added, removed=[], num_sequences=0, num_backlog_tokens=0)
    (decode,) = router.rank(["d"], hashes, PAGE)
    route = placer.route(
        Prompt(hashes, PAGE, num_tokens),
        decode,
        prefill_addresses=["p"],
        peer_addresses=["d"],
        follows_load=follows_load,
    )
    lacking = num_tokens - held
    is_split = any(source.min_tokens <= lacking for source in route.sources)
    assert is_split == bool(route.prefill_booking)
    return "prefill" if is_split else "decode"


@pytest.mark.parametrize(
    ("prefill", "decode", "num_tokens", "held", "expected"),
    [
        pytest.param(IDLE, STREAMING, 2000, 0, "prefill", id="a long prompt"),
        pytest.param(IDLE, IDLE, 2000, 0, "prefill", id="a long prompt in an idle fleet"),
        pytest.param(IDLE, STREAMING, 2040, 2000, "decode", id="a follow-up turn"),
        pytest.param(BEHIND, STREAMING, 2000, 0, "decode", id="a spill"),
        pytest.param(BEHIND, FULL, 2000, 0, "prefill", id="no slack to spill into"),
        pytest.param(IDLE, STREAMING._replace(links={"p": 1e5}), 2000, 0, "decode", id="slow link"),
        pytest.param(None, STREAMING, 2040, 2000, "prefill", id="a worker without rates"),
    ],
)
def test_where_a_prompt_is_computed(prefill, decode, num_tokens, held, expected):
    assert place(*fleet(prefill, decode), num_tokens, held=held) == expected


def test_static_placement_ignores_the_load():
    assert place(*fleet(BEHIND, IDLE), 2040, held=2000, follows_load=False) == "prefill"


def test_a_burst_is_spread_before_any_report_shows_it():
    router, placer = fleet(IDLE, IDLE)
    places = [place(router, placer, 1000, token=token) for token in range(10)]
    assert 3 <= places.count("decode") <= 5
