"""From parsed flags to a role's config, and back again for a process that `serve` starts."""

import argparse
import os
from dataclasses import asdict, fields
from typing import Any

from splitserve.cli.flags import parallel as scale_flags
from splitserve.cli.flags import speculation as speed_flags
from splitserve.config import GPU_DEFAULTS, GatewayConfig, RoleConfig, WorkerConfig
from splitserve.errors import StartupError
from splitserve.system import host

# Anyone on a machine can read its command lines, so these are passed on in the environment.
_KEYS = "api_key", "admin_api_key", "cluster_token"
_SECRETS = *_KEYS, "hicache_storage"


def worker_config(args: argparse.Namespace, role: str = "decode") -> WorkerConfig:
    gpus = 0 if args.device == "cpu" else host.gpu_count()
    if args.device == "cuda" and not gpus:
        raise StartupError("--device cuda: torch finds no NVIDIA GPU, or was built without CUDA")
    given = _given(
        WorkerConfig,
        args,
        device="cuda" if gpus else "cpu",
        hicache_storage=_storage(args),
        **speed_flags.drafting(args, role),
        **scale_flags.sizes(args, role),
    )
    config = WorkerConfig(**(GPU_DEFAULTS | given if gpus else given))
    scale_flags.check(config)
    needed = 1 if config.rank else config.ranks // config.nnodes
    if gpus and config.base_gpu_id + needed > gpus:
        wanted = f"--base-gpu-id {config.base_gpu_id}" + f" with {needed} ranks" * (needed > 1)
        raise StartupError(f"{wanted}: there are only {gpus} GPUs")
    return config


def gateway_config(args: argparse.Namespace) -> GatewayConfig:
    return GatewayConfig(**_given(GatewayConfig, args, grpc_port=grpc_port(args)))


def grpc_port(args: argparse.Namespace) -> int:
    if args.grpc_port is None and args.port == 65535:
        raise StartupError("--port 65535 leaves no next port for gRPC: give --grpc-port")
    return int(args.port and args.port + 1) if args.grpc_port is None else int(args.grpc_port)


def secret(args: argparse.Namespace, name: str) -> str | None:
    """An empty one is refused: it is more often a variable that was not set than a wish."""
    given, variable = getattr(args, name, None), _variable(name)
    source = variable if given is None else _flag(name)
    value = os.environ.get(variable) if given is None else given
    if value is None:
        return None
    value = value.strip()  # A Secret made from a file ends in a newline.
    if not value or not value.isprintable() or (name in _KEYS and not value.isascii()):
        raise StartupError(f"{source} must be printable ASCII, and not empty")
    return str(value)


def to_flags(config: RoleConfig) -> list[str]:
    """With `to_environment`, what is read back as this config."""
    settings = {name: value for name, value in asdict(config).items() if name not in _SECRETS}
    flags = [] if settings.pop("radix_cache", True) else ["--disable-radix-cache"]
    for name, value in settings.items():
        for each in value if isinstance(value, tuple) else [value]:
            if each is not None and each is not False:
                flags.append(_flag(name) if each is True else f"{_flag(name)}={each}")
    return flags


def to_environment(config: RoleConfig) -> dict[str, str]:
    return {_variable(name): value for name in _SECRETS if (value := getattr(config, name, None))}


def _given(kind: type[RoleConfig], args: argparse.Namespace, **instead: object) -> dict[str, Any]:
    values = {
        name: secret(args, name) if name in _KEYS else getattr(args, name, None)
        for name in (field.name for field in fields(kind))
    }
    return {
        name: tuple(value) if isinstance(value, list) else value
        for name, value in (values | instead).items()
        if value is not None
    }


def _storage(args: argparse.Namespace) -> str | None:
    if args.hicache_storage is None:  # A Secret's URL is read like its keys.
        return secret(args, "hicache_storage") if args.enable_hierarchical_cache else None
    return str(args.hicache_storage) or None


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _variable(name: str) -> str:
    return f"SPLITSERVE_{name.upper()}"
