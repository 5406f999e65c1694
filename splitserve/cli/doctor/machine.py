"""Checks the machine's devices, its CUDA installation and its limits."""

import platform
import re
import resource
import shutil
import subprocess
from pathlib import Path

import torch

from splitserve.cli.doctor.finding import Finding, gib
from splitserve.config import WorkerConfig
from splitserve.system import cuda, host

_MIN_CAPABILITY = (8, 0)  # Ampere, the first with bfloat16
_SHARED_MEMORY = Path("/dev/shm")
_SHARED_BYTES_PER_RANK = {"cpu": 64 << 20, "cuda": 256 << 20}
_RDMA_DEVICES = Path("/sys/class/infiniband")
_NVIDIA_DEVICE = Path("/dev/nvidiactl")


def devices(config: WorkerConfig) -> Finding:
    """List the GPUs, or else the CPU's cores and memory."""
    if config.device != "cuda":
        text = f"{host.core_count()} CPU cores, with {gib(host.memory_bytes())} of memory"
        if _NVIDIA_DEVICE.exists() and not cuda.gpu_count():
            fix = "See the driver below, and check that CUDA_VISIBLE_DEVICES does not hide the GPU."
            return Finding(f"{text}. There is an NVIDIA GPU, but torch cannot use it", fix)
        return Finding(text)
    gpus = [torch.cuda.get_device_properties(index) for index in range(cuda.gpu_count())]
    text = "; ".join(
        f"{index}: {gpu.name}, {gib(gpu.total_memory)}, compute capability {gpu.major}.{gpu.minor}"
        for index, gpu in enumerate(gpus)
    )
    chosen = gpus[config.base_gpu_id]
    if (chosen.major, chosen.minor) < _MIN_CAPABILITY:
        return Finding(text, fix="Use an Ampere or later GPU, or give --device cpu.")
    return Finding(text)


def driver() -> Finding:
    """Compare the CUDA version that the driver supports with the one that torch needs."""
    supported = cuda.driver_version()
    needed = torch.version.cuda
    if not supported:
        if _NVIDIA_DEVICE.exists():
            fix = "Install NVIDIA's driver. In a container, use the NVIDIA Container Toolkit."
            return Finding("there is a GPU, but no libcuda.so.1", fix)
        return Finding("none, and a CPU needs none")
    text = f"supports CUDA {supported}, and torch {torch.__version__} is for CUDA {needed}"
    if not needed:
        return Finding(f"supports CUDA {supported}", "Install a build of torch for CUDA.")
    if _major(supported) < _major(needed):
        return Finding(
            text, f"Install a driver for CUDA {needed}, or a torch for CUDA {supported}."
        )
    return Finding(text)


def toolkit(config: WorkerConfig) -> Finding:
    """Find the compilers that the GPU kernels need."""
    if config.device != "cuda":
        return Finding("a CPU needs none")
    if not shutil.which("gcc") and not shutil.which("clang"):
        return Finding("no C compiler", "Install gcc and Python's headers, which Triton needs.")
    folder = cuda.find_toolkit()
    if not folder:
        return Finding("none, so FlashInfer works only if its modules have been built already")
    output = subprocess.check_output([folder / "bin/nvcc", "--version"], text=True)
    version = re.findall(r"release ([\d.]+)", output)[0]
    text = f"CUDA {version} in {folder}"
    if _major(version) != _major(torch.version.cuda or version):
        return Finding(text, f"Set CUDA_HOME to a toolkit for CUDA {torch.version.cuda}.")
    return Finding(text)


def shared_memory(config: WorkerConfig) -> Finding:
    """Check that /dev/shm has room for the buffers of UCX and NCCL."""
    free_bytes = shutil.disk_usage(_SHARED_MEMORY).free
    needed_bytes = config.num_local_ranks * _SHARED_BYTES_PER_RANK[config.device]
    text = f"{gib(free_bytes)} free"
    if free_bytes < needed_bytes:
        fix = f"Give it {gib(needed_bytes)}, with Docker's --shm-size or Helm's workers.shmSize."
        return Finding(text, fix)
    return Finding(text)


def locked_memory() -> Finding:
    """Check the limit on locked memory, which RDMA needs to be lifted."""
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return Finding("unlimited")
    text = f"{limit / 2**20:g} MiB"
    if not any(_RDMA_DEVICES.glob("*")):
        return Finding(f"{text}, which is enough, as there is no RDMA device")
    fix = "Run `ulimit -l unlimited`, or give the container runtime LimitMEMLOCK=infinity."
    return Finding(f"{text}, which is too little for RDMA", fix)


def vector_instructions() -> Finding:
    """Say which instructions the CPU kernels are compiled with."""
    from splitserve.kernels.cpu import jit

    if platform.machine() != "x86_64":
        return Finding(f"{platform.machine()} with its own vectors")
    if jit.HAS_AVX512:
        return Finding("AVX-512")
    if jit.HAS_FMA:
        return Finding("AVX2 with FMA")
    fix = "Use a newer processor. In a virtual machine, pass the host's CPU type through."
    return Finding("no AVX2 or FMA, so the kernels are several times slower", fix)


def _major(version: str) -> int:
    return int(version.partition(".")[0])
