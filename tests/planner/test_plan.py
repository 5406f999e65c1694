"""The simulator agrees with arithmetic, and `splitserve plan` advises from it."""

import subprocess
from dataclasses import replace

import pytest
from PIL import Image

from benchmarks import elastic
from splitserve.bench.trace import Entry
from splitserve.common.rates import Rates
from splitserve.planner.fleet import simulate
from splitserve.planner.setup import Profile, Setup
from tests.support.servers import COMMAND

PROFILE = Profile(
    rates=Rates(
        step=0.02, decode_token=1e-3, decode_key=1e-12, prompt_token=1e-3, prompt_key=1e-12
    ),
    max_total_tokens=10_000,
    max_running_requests=8,
    chunked_prefill_size=256,
    link_tokens_per_second=1e6,
)
RATES = "--step-ms 20 --prompt-token-ms 1 --requests 60"


def plan(flags, *more):
    command = [*COMMAND, "plan", *flags.split(), *map(str, more)]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("num_prefill", [0, 1])
@pytest.mark.parametrize("grain", [1, 4])
def test_a_lone_request_takes_what_its_steps_take_and_its_repeat_is_cached(num_prefill, grain):
    entries = [Entry(ms, 1024, 41, (1, 2)) for ms in (0, 10_000)]
    setup = Setup(profile=PROFILE, num_prefill=num_prefill, num_decode=1, grain=grain)
    cold, cached = simulate(entries, setup).timings
    assert cold.first_token_ms == pytest.approx(1024 + 4 * 20, rel=0.1)
    assert cold.per_token_ms == pytest.approx(21, rel=0.01)
    assert cached.first_token_ms < 0.1 * cold.first_token_ms


def test_elastic_roles_beat_the_ratio_that_they_start_from():
    entries = elastic.swinging(num_workers=8, phase_seconds=100)
    fixed = Setup(profile=elastic.PROFILE, num_prefill=4, num_decode=4, page_size=128, grain=16)
    fixed = replace(fixed, target_itl_ms=57, placement="static")
    moving = replace(fixed, elastic=True, placement="load")
    outcomes = [simulate(entries, setup, patience_seconds=60) for setup in (fixed, moving)]
    assert outcomes[1].attainment(elastic.GOAL) > 1.2 * outcomes[0].attainment(elastic.GOAL)
    assert {role for _, role in outcomes[1].role_changes} == {"prefill", "decode"}


def test_light_traffic_needs_no_split_and_is_plotted(tmp_path):
    flags = f"{RATES} --input-length 100 --output-length 20 --rate 0.5"
    result = plan(flags, "--plot", tmp_path / "plan.png")
    assert result.stdout.startswith("SIMULATION")
    assert "Do not split: run --prefill 0 --decode 1." in result.stdout
    assert Image.open(tmp_path / "plan.png").width > 500


def test_the_rates_may_come_from_a_running_fleet(split):
    flags = "--input-length 50 --output-length 9 --rate 0.1 --requests 10 --per-token-ms 5000"
    result = plan(flags, "--first-token-ms", 50_000, "--url", split.url)
    assert f"--max-total-tokens {16 * split.pages('decode')['total']} " in result.stdout


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (RATES, "give --trace, or"),
        (f"{RATES} --input-length 99 --output-length 9 --rate 1 --per-token-ms 5", "one stream"),
        (f"{RATES} --input-length 999999 --output-length 9 --rate 1", "--max-total-tokens"),
        (
            f"{RATES} --input-length 5000 --output-length 9 --rate 1 --max-workers 2",
            "even on an idle worker",
        ),
        (f"{RATES} --input-length 500 --output-length 9 --rate 999 --max-workers 2", "no fleet"),
    ],
)
def test_what_cannot_be_planned_is_named(flags, message):
    result = plan(flags)
    assert result.returncode
    assert message in result.stderr
    assert "Traceback" not in result.stderr
