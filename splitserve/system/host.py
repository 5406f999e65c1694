"""What this process may use of the machine. A container's limits count."""

import ctypes
import math
import os
import signal
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_PR_SET_PDEATHSIG = 1


def core_count() -> int:
    cores = len(os.sched_getaffinity(0))
    quotas = [text.split() for text in _settings("cpu.max")]
    quotas += map(
        list, zip(*map(_settings, ("cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us")), strict=False)
    )
    limits = [math.ceil(int(quota) / int(period)) for quota, period in quotas if quota.isdigit()]
    return min([cores, *limits])


def memory_bytes() -> int:
    settings = [*_settings("memory.max"), *_settings("memory/memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(text) for text in settings if text.isdigit())])


def gpu_count() -> int:
    """The NVIDIA GPUs that torch can use. Without a driver, torch is not even imported."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return 0
    import torch

    return torch.cuda.device_count()


def die_with_parent() -> None:
    """Have the kernel kill this process when its parent dies, even by SIGKILL."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def _settings(name: str) -> Iterator[str]:
    """A cgroup file's value in this process's group, and in each group above it."""
    group = Path(_own_group())
    for folder in (group, *group.parents):
        try:
            yield (_CGROUPS / folder / name).read_text().strip()
        except OSError:
            continue


def _own_group() -> str:
    try:
        lines = Path("/proc/self/cgroup").read_text().splitlines()
    except OSError:
        return ""
    return next((line.removeprefix("0::/") for line in lines if line.startswith("0::/")), "")
