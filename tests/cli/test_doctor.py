"""`splitserve doctor` reports on this machine, and gives each problem its fix."""

import re
import resource
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

from splitserve.cli import flags
from splitserve.cli.doctor import doctor, machine, trials
from splitserve.config import WorkerConfig
from splitserve.system import cuda

LABELS = "Devices", "Driver", "Toolkit", "Attention", "Transfer", "/dev/shm", "Locked memory"


def statuses(report):
    """Return each check's status by its label."""
    found = re.findall(r"^(ok|FIX) +(.{15})", report, re.MULTILINE)
    return {label.strip(): status for status, label in found}


def test_it_reports_on_this_machine_and_measures_a_transfer(tmp_path):
    (tmp_path / "random.py").write_text("raise ImportError")  # No child may import from here.
    command = [sys.executable, "-P", "-m", "splitserve", "doctor"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    found = statuses(result.stdout)
    assert list(found) == [*LABELS, "Instructions"], result.stdout + result.stderr
    assert result.returncode == ("FIX" in found.values())
    assert float(re.search(r"([\d.]+) GB/s between two local processes, by", result.stdout)[1]) > 0


def test_the_driver_is_checked_when_the_gpu_that_is_asked_for_is_missing(monkeypatch, capsys):
    monkeypatch.setattr(cuda, "gpu_count", lambda: 0)
    with pytest.raises(SystemExit, match="1"):
        doctor(flags.build_parser().parse_args(["doctor", "--device", "cuda"]))
    report = capsys.readouterr().out
    assert "torch finds no NVIDIA GPU" in report
    assert list(statuses(report)) == ["Flags", "Driver", "Locked memory"]


def test_a_transfer_over_tcp_is_a_problem(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "tcp")
    finding = trials.transfer(WorkerConfig("m"))
    assert "TCP" in finding.text
    assert "namespace" in finding.fix


def test_a_check_that_raises_hides_no_other(monkeypatch, capsys):
    def fail(config):
        raise OSError("no such thing")

    monkeypatch.setattr(trials, "transfer", fail)
    with pytest.raises(SystemExit, match="1"):
        doctor(flags.build_parser().parse_args(["doctor"]))
    report = capsys.readouterr().out
    assert "not known: no such thing" in report
    assert statuses(report)["Transfer"] == "FIX"
    assert "Instructions" in statuses(report)


@pytest.mark.parametrize(
    ("supported", "needed", "fix"),
    [
        ("13.0", "13.0", None),
        ("13.1", "12.8", None),
        ("12.8", "13.0", "Install a driver for CUDA 13.0, or a torch for CUDA 12.8."),
        ("13.0", None, "Install a build of torch for CUDA."),
    ],
)
def test_the_driver_must_suit_torch(supported, needed, fix, monkeypatch):
    monkeypatch.setattr(cuda, "driver_version", lambda: supported)
    monkeypatch.setattr(torch.version, "cuda", needed)
    assert machine.driver().fix == fix


def test_a_containers_small_shared_memory_is_a_problem_for_gpu_ranks(monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", lambda path: SimpleNamespace(free=64 << 20))
    assert not machine.shared_memory(WorkerConfig("m")).fix
    assert "0.5 GiB" in machine.shared_memory(WorkerConfig("m", device="cuda", tp_size=2)).fix


def test_a_limit_on_locked_memory_is_a_problem_only_with_rdma(monkeypatch, tmp_path):
    monkeypatch.setattr(resource, "getrlimit", lambda kind: (8 << 20, 8 << 20))
    monkeypatch.setattr(machine, "_RDMA_DEVICES", tmp_path)
    assert not machine.locked_memory().fix
    (tmp_path / "mlx5_0").mkdir()
    assert "ulimit -l unlimited" in machine.locked_memory().fix
