"""Chooses the kernels for a worker's device, and refuses what they cannot do."""

import importlib.util
import logging
import os
import shutil
import sysconfig

import torch

from splitserve.config import WorkerConfig
from splitserve.errors import StartupError
from splitserve.kernels.interface import Kernels
from splitserve.models.spec import ModelSpec
from splitserve.system.cores import Cores
from splitserve.system.host import core_count

logger = logging.getLogger(__name__)
_HALF = torch.bfloat16, torch.float16


def uses_triton(config: WorkerConfig) -> bool:
    return config.device == "cuda" or config.attention_backend is not None


def choose_kv_dtype(config: WorkerConfig, weights: torch.dtype) -> torch.dtype:
    if config.kv_cache_dtype == "auto":
        return weights if uses_triton(config) else torch.float16
    if config.kv_cache_dtype == "fp8_e4m3":
        return torch.float8_e4m3fn
    dtype: torch.dtype = getattr(torch, config.kv_cache_dtype)
    return dtype


def choose_kernels(config: WorkerConfig, spec: ModelSpec, dtype: torch.dtype) -> Kernels:
    if uses_triton(config):
        return _gpu_kernels(config, spec, dtype)
    from splitserve.kernels.cpu.backend import CpuKernels

    first, _, table = (config.shared_cores or "0").partition(":")
    return CpuKernels(
        Cores(range(int(first), int(first) + (config.threads or core_count())), table)
    )


def _gpu_kernels(config: WorkerConfig, spec: ModelSpec, dtype: torch.dtype) -> Kernels:
    if config.device != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--attention-backend needs --device cuda, or TRITON_INTERPRET=1")
    if config.device != "cuda" and dtype == torch.bfloat16:
        raise StartupError("Triton's interpreter is wrong in bfloat16: give --dtype float16")
    if not importlib.util.find_spec("triton"):
        raise StartupError("Triton is not installed: install splitserve's cuda extra")
    from splitserve.kernels.gpu import attention, flashinfer_attention
    from splitserve.kernels.gpu.backend import AttentionBackend, GpuKernels
    from splitserve.kernels.gpu.device import Cuda, Device

    if spec.head_dim > attention.MAX_HEAD_DIM or spec.heads > attention.MAX_GROUP * spec.kv_heads:
        raise StartupError(
            f"the GPU kernels take a head_dim up to {attention.MAX_HEAD_DIM}, and up to"
            f" {attention.MAX_GROUP} attention heads for each KV head"
        )
    obstacles = {
        "--deterministic": config.deterministic,
        "--device cpu": config.device != "cuda",
        f"head_dim={spec.head_dim}": spec.head_dim not in flashinfer_attention.HEAD_DIMS,
        "--dtype float32": dtype not in _HALF,
        "a --kv-cache-dtype other than --dtype": choose_kv_dtype(config, dtype) != dtype,
        "this installation: it lacks the cuda extra": not importlib.util.find_spec("flashinfer"),
        "this machine: it lacks nvcc or ninja, which FlashInfer compiles with": not _can_compile(),
    }
    obstacle = next((name for name, present in obstacles.items() if present), None)
    if obstacle and config.attention_backend == "flashinfer":
        raise StartupError(f"--attention-backend flashinfer does not work with {obstacle}")

    device = Cuda(config.base_gpu_id) if config.device == "cuda" else Device()
    backend: AttentionBackend
    if obstacle or config.attention_backend == "triton":
        backend = attention.TritonAttention(
            device.multiprocessors, deterministic=config.deterministic
        )
    else:
        with device.current():
            os.environ["PATH"] = _tool_path()
            library = importlib.import_module("flashinfer")
            backend = flashinfer_attention.FlashInferAttention(library, device, dtype)
    logger.info("%s attention on %s", backend.name, device.name)
    return GpuKernels(device, backend, dtype, deterministic=config.deterministic)


def _tool_path() -> str:
    """pip puts ninja in the environment's own folder, which need not have been activated."""
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _can_compile() -> bool:
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    path = os.pathsep.join([_tool_path(), f"{toolkit}/bin"])
    return all(shutil.which(tool, path=path) for tool in ("nvcc", "ninja"))
