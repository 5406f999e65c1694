"""The cores and the memory that a process may use, under cgroup v1 and v2."""

import pytest

from splitserve.system import host


@pytest.mark.parametrize(
    "files",
    [
        {"pod/cpu.max": "250000 100000", "pod/box/cpu.max": "max 100000", "memory.max": "4096"},
        {
            "cpu/cpu.cfs_quota_us": "250000",
            "cpu/cpu.cfs_period_us": "100000",
            "memory/memory.limit_in_bytes": "4096",
        },
    ],
    ids=["v2", "v1"],
)
def test_a_containers_limits_count(files, tmp_path, monkeypatch):
    monkeypatch.setattr(host, "_CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "_current_cgroup", lambda: "pod/box")
    monkeypatch.setattr(host.os, "sched_getaffinity", lambda _: range(64))
    assert host.core_count() == 64
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert (host.core_count(), host.memory_bytes()) == (3, 4096)
