"""Chooses the kernels for a worker's device, and refuses settings that they cannot serve."""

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
_HALF_DTYPES = (torch.bfloat16, torch.float16)


def uses_triton(config: WorkerConfig) -> bool:
    """Return whether the worker runs the GPU kernels, on a GPU or in Triton's interpreter."""
    return config.device == "cuda" or config.attention_backend is not None


def choose_kv_dtype(config: WorkerConfig, weights_dtype: torch.dtype) -> torch.dtype:
    """Return the type of the keys and values in the pool."""
    if config.kv_cache_dtype == "auto":
        return weights_dtype if uses_triton(config) else torch.float16
    if config.kv_cache_dtype == "fp8_e4m3":
        return torch.float8_e4m3fn
    dtype: torch.dtype = getattr(torch, config.kv_cache_dtype)
    return dtype


def choose_kernels(config: WorkerConfig, spec: ModelSpec, dtype: torch.dtype) -> Kernels:
    """Return the kernels for a model. Only the back end that is chosen is imported."""
    if uses_triton(config):
        return _gpu_kernels(config, spec, dtype)
    return _cpu_kernels(config)


def _cpu_kernels(config: WorkerConfig) -> Kernels:
    from splitserve.kernels.cpu.backend import CpuKernels

    # `serve` passes FIRST_CORE:TABLE_PATH, with the table through which its workers share cores.
    first_core, _, table_path = (config.shared_cores or "0").partition(":")
    num_threads = config.threads or core_count()
    owned_cores = range(int(first_core), int(first_core) + num_threads)
    return CpuKernels(Cores(owned_cores, table_path))


def _gpu_kernels(config: WorkerConfig, spec: ModelSpec, dtype: torch.dtype) -> Kernels:
    """Return the GPU kernels, with FlashInfer's attention where it works and Triton's elsewhere."""
    _check_triton(config, dtype)
    from splitserve.kernels.gpu import attention, flashinfer_attention
    from splitserve.kernels.gpu.backend import AttentionBackend, GpuKernels
    from splitserve.kernels.gpu.device import CudaDevice, Device

    if (
        spec.head_dim > attention.MAX_HEAD_DIM
        or spec.num_heads > attention.MAX_GROUP_SIZE * spec.num_kv_heads
    ):
        raise StartupError(
            f"the GPU kernels take a head_dim up to {attention.MAX_HEAD_DIM}, and up to"
            f" {attention.MAX_GROUP_SIZE} attention heads for each KV head"
        )
    obstacle = _flashinfer_obstacle(config, spec, dtype)
    if obstacle and config.attention_backend == "flashinfer":
        raise StartupError(f"--attention-backend flashinfer does not work with {obstacle}")

    device = CudaDevice(config.base_gpu_id) if config.device == "cuda" else Device()
    backend: AttentionBackend
    if obstacle or config.attention_backend == "triton":
        backend = attention.TritonAttention(
            device.num_multiprocessors, deterministic=config.deterministic
        )
    else:
        with device.current():
            os.environ["PATH"] = _tool_path()
            library = importlib.import_module("flashinfer")
            backend = flashinfer_attention.FlashInferAttention(library, device, dtype)
    logger.info("%s attention on %s", backend.name, device.name)
    return GpuKernels(device, backend, dtype, deterministic=config.deterministic)


def _check_triton(config: WorkerConfig, dtype: torch.dtype) -> None:
    """Raise unless Triton can run here, on a GPU or in its interpreter."""
    if config.device != "cuda" and os.environ.get("TRITON_INTERPRET") != "1":
        raise StartupError("--attention-backend needs --device cuda, or TRITON_INTERPRET=1")
    if config.device != "cuda" and dtype == torch.bfloat16:
        raise StartupError("Triton's interpreter is wrong in bfloat16: give --dtype float16")
    if not importlib.util.find_spec("triton"):
        raise StartupError("Triton is not installed: install splitserve's cuda extra")


def _flashinfer_obstacle(config: WorkerConfig, spec: ModelSpec, dtype: torch.dtype) -> str | None:
    """Return why FlashInfer cannot be used, or None if it can.

    The text completes the error message "flashinfer does not work with ...".
    """
    from splitserve.kernels.gpu import flashinfer_attention

    if config.deterministic:
        return "--deterministic"
    if config.device != "cuda":
        return "--device cpu"
    if spec.head_dim not in flashinfer_attention.HEAD_DIMS:
        return f"head_dim={spec.head_dim}"
    if dtype not in _HALF_DTYPES:
        return "--dtype float32"
    if choose_kv_dtype(config, dtype) != dtype:
        return "a --kv-cache-dtype other than --dtype"
    if not importlib.util.find_spec("flashinfer"):
        return "this installation: it lacks the cuda extra"
    if not _can_compile():
        return "this machine: it lacks nvcc or ninja, which FlashInfer compiles with"
    return None


def _tool_path() -> str:
    """Return PATH with this Python environment's scripts added.

    pip puts ninja there, and the environment need not have been activated.
    """
    return os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])


def _can_compile() -> bool:
    """Return whether the tools that FlashInfer compiles its kernels with are installed."""
    toolkit = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH") or "/usr/local/cuda"
    path = os.pathsep.join([_tool_path(), f"{toolkit}/bin"])
    return all(shutil.which(tool, path=path) for tool in ("nvcc", "ninja"))
