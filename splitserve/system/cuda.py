"""Finds the CUDA driver and toolkit, and sets up the environment that GPU libraries read."""

import ctypes
import logging
import os
import shutil
import sysconfig
from pathlib import Path

import psutil

logger = logging.getLogger(__name__)
_DRIVER_LIBRARY = "libcuda.so.1"
_USUAL_TOOLKIT = Path("/usr/local/cuda")
_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")
# With these, the KV pool is not one plain allocation, so UCX cannot show it to another process.
_UNSHAREABLE_SETTINGS = ("expandable_segments:True", "backend:cudaMallocAsync")


def has_driver() -> bool:
    """Return whether NVIDIA's driver is installed. If it is, its library is then loaded."""
    try:
        ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return False
    return True


def driver_version() -> str | None:
    """Return the newest CUDA version that the driver supports, such as "13.0", or None."""
    if not has_driver():
        return None
    version = ctypes.c_int()
    ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return f"{version.value // 1000}.{version.value % 1000 // 10}"


def gpu_count() -> int:
    """Return how many NVIDIA GPUs torch can use. Without a driver, torch is not even imported."""
    if not has_driver():
        return 0
    keep_allocations_shareable()  # torch reads some of those settings as it is imported.
    import torch

    return torch.cuda.device_count()


def keep_allocations_shareable() -> None:
    """Drop the settings of torch's allocator with which pages could not move between GPUs."""
    for variable in _ALLOCATOR_VARIABLES:
        settings = os.environ.get(variable, "").replace(" ", "").split(",")
        if unshareable := [setting for setting in settings if setting in _UNSHAREABLE_SETTINGS]:
            logger.warning(
                "ignoring %s in %s, as it would make pages move over TCP",
                " and ".join(unshareable),
                variable,
            )
            kept = [setting for setting in settings if setting not in unshareable]
            os.environ[variable] = ",".join(kept)


def find_toolkit() -> Path | None:
    """Return the folder of the CUDA toolkit, or None if there is none.

    The `nvcc` on PATH is the last resort, since it may be a script that lies outside the toolkit.
    """
    if chosen := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        candidates = [Path(chosen)]
    else:
        candidates = [_USUAL_TOOLKIT]
        if nvcc := shutil.which("nvcc"):
            candidates.append(Path(nvcc).resolve().parents[1])
    return next((folder for folder in candidates if (folder / "bin/nvcc").exists()), None)


def prepare_to_compile(link_folder: Path) -> None:
    """Set the variables with which a library finds the toolkit, ninja and the driver's library.

    A container often has the driver only under its versioned name, which the linker does not look
    for. So a link with the plain name is made in `link_folder`.
    """
    # pip puts ninja among the environment's scripts, and the environment need not be activated.
    os.environ["PATH"] = os.pathsep.join([*os.get_exec_path(), sysconfig.get_path("scripts")])
    toolkit = find_toolkit()
    if not toolkit:
        return
    os.environ["CUDA_HOME"] = str(toolkit)
    driver = _driver_path()
    if driver and not (toolkit / "lib64/stubs/libcuda.so").exists():
        folder = link_folder / driver.name  # The name holds the driver's version.
        folder.mkdir(parents=True, exist_ok=True)
        new_link = folder / str(os.getpid())  # Workers start together.
        new_link.symlink_to(driver)
        new_link.replace(folder / "libcuda.so")
        os.environ["LIBRARY_PATH"] = os.pathsep.join(
            filter(None, [os.environ.get("LIBRARY_PATH"), str(folder)])
        )


def _driver_path() -> Path | None:
    if not has_driver():
        return None
    paths = (Path(mapping.path) for mapping in psutil.Process().memory_maps())
    return next((path for path in paths if path.name.startswith("libcuda.so")), None)
