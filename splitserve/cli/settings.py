"""Turns parsed flags into a role's config, and a config into a child process's flags."""

import argparse
import os
from collections.abc import Mapping
from dataclasses import asdict, fields
from typing import Any

from splitserve.cli.flags import lora, model, parallel, roles, security, server, speculation, tiers
from splitserve.client.serve_flags import flag_name, write_flags
from splitserve.config import GPU_DEFAULTS, GatewayConfig, RoleConfig, WorkerConfig
from splitserve.errors import StartupError
from splitserve.system import cuda

_KEY_FIELDS = "api_key", "tenants", "admin_api_key", "cluster_token"
# Anyone on a machine can read its command lines, so these are passed on in the environment.
_SECRET_FIELDS = *_KEY_FIELDS, "hicache_storage"


def worker_config(args: argparse.Namespace, role: str = "decode") -> WorkerConfig:
    """Return the config of a prefill or decode worker, or raise if its flags do not agree."""
    num_gpus = 0 if args.device == "cpu" else cuda.gpu_count()
    if args.device == "cuda" and not num_gpus:
        raise StartupError("--device cuda: torch finds no NVIDIA GPU, or was built without CUDA")
    derived = {
        "device": "cuda" if num_gpus else "cpu",
        "hicache_storage": _storage_place(args),
        **speculation.config_fields(args, role),
        **parallel.config_fields(args, role),
    }
    values = _field_values(WorkerConfig, args, derived)
    if num_gpus:
        values = GPU_DEFAULTS | values
    config = WorkerConfig(**values)
    parallel.check(config)
    speculation.check(config)
    tiers.check(config)
    lora.check(config)
    if num_gpus:
        _check_gpus_suffice(config, num_gpus)
    return config


def gateway_config(args: argparse.Namespace) -> GatewayConfig:
    """Return the config of a gateway."""
    derived = {"grpc_port": server.grpc_port(args)}
    config = GatewayConfig(**_field_values(GatewayConfig, args, derived))
    model.check(config)
    roles.check(config)
    security.check_tenants(config)
    return config


def secret(args: argparse.Namespace, name: str) -> str | None:
    """Return a secret from its flag, or else from its environment variable, or else None.

    An empty secret is refused, because it usually comes from a shell variable that was not set.
    """
    source = flag_name(name)
    given = getattr(args, name, None)
    value: str | None = " ".join(given) if isinstance(given, list) else given
    if value is None:
        source = _variable_name(name)
        value = os.environ.get(source)
    if value is None:
        return None
    value = value.strip()  # A Kubernetes Secret that was made from a file ends in a newline.
    if name == "tenants":  # Such a file may have a line for each.
        value = " ".join(value.split())
    if not value or not value.isprintable() or (name in _KEY_FIELDS and not value.isascii()):
        raise StartupError(f"{source} must be printable ASCII, and not empty")
    return value


def to_flags(config: RoleConfig) -> list[str]:
    """Return the flags that give a child process this config. `to_environment` has its secrets."""
    values = {name: value for name, value in asdict(config).items() if name not in _SECRET_FIELDS}
    radix_cache = values.pop("radix_cache", True)
    return write_flags({"disable_radix_cache": not radix_cache, **values})


def to_environment(config: RoleConfig) -> dict[str, str]:
    """Return the environment variables that carry this config's secrets to a child."""
    values = {name: getattr(config, name, None) for name in _SECRET_FIELDS}
    return {_variable_name(name): value for name, value in values.items() if value}


def _field_values(
    config_type: type[RoleConfig], args: argparse.Namespace, derived: Mapping[str, object]
) -> dict[str, Any]:
    """Return a config's field values: from `derived`, or else from the flag of the same name.

    Keys and tokens may also come from the environment. Fields whose value is None are left out.
    """
    values = {}
    for field in fields(config_type):
        if field.name in derived:
            value = derived[field.name]
        elif field.name in _KEY_FIELDS:
            value = secret(args, field.name)
        else:
            value = getattr(args, field.name, None)
        if value is not None:
            values[field.name] = tuple(value) if isinstance(value, list) else value
    return values


def _storage_place(args: argparse.Namespace) -> str | None:
    """Return the storage tier's location, from `--hicache-storage` or its environment variable.

    The variable is read as a secret, and only if the tiered cache is enabled.
    """
    if args.hicache_storage is not None:
        return str(args.hicache_storage) or None
    return secret(args, "hicache_storage") if args.enable_hierarchical_cache else None


def _check_gpus_suffice(config: WorkerConfig, num_gpus: int) -> None:
    # A rank that another has started was given its own GPU as `base_gpu_id`.
    num_needed = 1 if config.rank else config.num_local_ranks
    if config.base_gpu_id + num_needed > num_gpus:
        wanted = f"--base-gpu-id {config.base_gpu_id}"
        if num_needed > 1:
            wanted += f" with {num_needed} ranks"
        raise StartupError(f"{wanted}: there are only {num_gpus} GPUs")


def _variable_name(field_name: str) -> str:
    return f"SPLITSERVE_{field_name.upper()}"
