"""`splitserve bench` drives real servers, and reports what they did."""

import json
import subprocess

from tests.support.servers import COMMAND


def bench(folder, *args):
    """Run the command, and return its JSON report and what it printed."""
    argv = [*COMMAND, "bench", *map(str, args), "--json", folder / "out.json"]
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return json.loads((folder / "out.json").read_text()), result.stdout


def test_a_trace_on_two_servers(split, plain, tmp_path):
    rows = [
        {"timestamp": 50 * n, "input_length": 1024, "output_length": 64, "hash_ids": [0, n + 1]}
        for n in range(5)
    ]
    (tmp_path / "trace").write_text("\n".join(map(json.dumps, rows)))
    servers = f"plain={plain.url}", f"split={split.url}/v1"
    flags = "--trace", tmp_path / "trace", "--requests", 3, "--length-scale", 1 / 16
    report, shown = bench(tmp_path, *servers, *flags, "--plot", tmp_path / "out.png")

    assert report["complete"]
    assert report["servers"]["split"]["model"] == split.model
    for row in report["workloads"]["trace"].values():
        figures = row["medians"]
        assert (row["succeeded"], row["failed"]) == (3, 0)
        assert round(figures["output_tokens_per_s"] * figures["wall_s"]) == 3 * 4
        # A word is a token. The rest is the chat template.
        assert 64 < figures["prompt_tokens_per_s"] * figures["wall_s"] / 3 < 64 + 40
    assert f"({report['workloads']['trace']['split']['ratios']['wall_s']:.2f}x)" in shown
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")


def test_poisson_arrivals_of_requests_with_a_schema(split, tmp_path):
    flags = "--workload json --rate 50 --requests 2 --rounds 1 --seed 1 --first-token-ms 0"
    report, _ = bench(tmp_path, f"split={split.url}", *flags.split())
    row = report["workloads"]["json"]["split"]
    assert (row["succeeded"], row["medians"]["goodput_per_s"]) == (2, 0)
