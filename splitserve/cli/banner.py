"""The banner that `serve` prints once it is ready: what it serves, where, and how to try it.

Data types, lengths and pool sizes are those that the workers report, so "auto" never appears.
"""

import asyncio
import json
import logging
import shlex
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import grpc

from splitserve.client.local_server import Addresses
from splitserve.config import GatewayConfig, WorkerConfig, default_storage_folder
from splitserve.errors import StartupError
from splitserve.gateway.chat.sources import describe_chat_format
from splitserve.pretrained.overrides import read_config
from splitserve.pretrained.pooling import read_pooling_config
from splitserve.proto.worker.v1 import worker_pb2 as pb
from splitserve.proto.worker.v1 import worker_pb2_grpc as rpc
from splitserve.rpc import network
from splitserve.rpc.security import Cluster
from splitserve.transfer.tiers.valkey_url import is_url, parse_url

logger = logging.getLogger(__name__)

_INFO_TIMEOUT_SECONDS = 10
_MAX_LISTED_ADAPTERS = 8  # A pipe keeps a write in one piece only up to 4 KiB.
_ROLES = "prefill", "decode"


class WorkerReport(NamedTuple):
    """A worker's config, and its own report of the settings that it ended up with."""

    config: WorkerConfig
    info: pb.InfoResponse

    @property
    def pool_tokens(self) -> int:
        return self.info.pages.total * self.info.page_size_tokens


def show(model: str, gateway: GatewayConfig, workers: list[WorkerConfig]) -> None:
    """Ask the workers for their settings, and print the banner on standard output."""
    try:
        reports = asyncio.run(_ask_workers(Cluster(gateway), workers))
    except grpc.RpcError as error:
        # A worker has just died or frozen. It will be restarted, so the server carries on.
        logger.warning("a worker did not report its settings: %s", error.code().name)
        reports = []
    # A name that the locale cannot encode must not stop a server that is ready.
    encoding = sys.stdout.encoding
    block = render(model, gateway, reports).encode(encoding, "backslashreplace").decode(encoding)
    # One write, so that no log line of a child can land inside the block.
    sys.stdout.write(block)
    sys.stdout.flush()


def render(model: str, gateway: GatewayConfig, workers: list[WorkerReport]) -> str:
    """Return the banner's text. If `workers` is empty, it has only the model and the addresses."""
    rows = {"Model": _describe_model(model, gateway)}
    if workers:
        rows["Chat"] = _describe_chat(gateway)
        rows |= _worker_rows(workers)
    rows |= _address_rows(gateway)
    width = max(map(len, rows))
    table = "".join(f"  {label:<{width}}  {value}\n" for label, value in rows.items())
    url, grpc_address = local_addresses(gateway)
    # Scripts wait for this line and read the addresses from it, so its wording must stay.
    ready_line = f"splitserve is ready: HTTP on {url}, gRPC on {grpc_address}. Try:"
    return f"\n{table}\n{ready_line}\n\n{_curl_line(gateway, url)}\n\n"


def local_addresses(gateway: GatewayConfig) -> Addresses:
    """Return where a client on this machine reaches the gateway."""
    return _addresses_on(network.reachable(gateway.host), gateway)


async def _ask_workers(cluster: Cluster, workers: list[WorkerConfig]) -> list[WorkerReport]:
    reports = []
    for config in workers:
        address = network.address(network.reachable(config.host), config.port)
        async with cluster.channel(address) as channel:
            info = await rpc.WorkerServiceStub(channel).Info(
                pb.InfoRequest(), metadata=cluster.metadata, timeout=_INFO_TIMEOUT_SECONDS
            )
        reports.append(WorkerReport(config=config, info=info))
    return reports


def _describe_model(model: str, gateway: GatewayConfig) -> str:
    description = model
    names = [str(gateway.served_model_name), *gateway.model_aliases]
    if names != [model]:
        description += f", served as {' or '.join(names)}"
    if gateway.load_format == "dummy":
        description += ", with random weights"
    return description


def _describe_chat(gateway: GatewayConfig) -> str:
    return describe_chat_format(
        Path(gateway.tokenizer or gateway.model),
        gateway.chat_template,
        tool_call_parser=gateway.tool_call_parser,
        reasoning_parser=gateway.reasoning_parser,
    )


def _worker_rows(workers: list[WorkerReport]) -> dict[str, str]:
    decode_workers = _of_role(workers, "decode")
    # The workers of one `serve` agree on types, tiers and adapters, so one speaks for all.
    config, info = decode_workers[0]
    rows = {
        "Device": _describe_device(workers),
        "Workers": _describe_workers(workers),
        "Types": _describe_types(config, info),
        "Context": _describe_context(decode_workers),
        "KV pool": _describe_pools(workers),
        "Tiers": _describe_tiers(config),
    }
    if info.vision:
        rows["Input"] = "text and images"
    if config.serves_adapters:
        rows["Adapters"] = _describe_adapters(info)
    if config.speculative_algorithm:
        rows["Speculation"] = config.speculative_algorithm
        if config.speculative_draft_model_path:
            rows["Speculation"] += f", with {config.speculative_draft_model_path}"
    return rows


def _of_role(workers: list[WorkerReport], role: str) -> list[WorkerReport]:
    return [worker for worker in workers if worker.info.role == role]


def _describe_device(workers: list[WorkerReport]) -> str:
    if workers[0].config.device != "cuda":
        return "cpu"
    gpus: set[int] = set()
    for config, _ in workers:
        gpus.update(range(config.base_gpu_id, config.base_gpu_id + config.num_local_ranks))
    return ", ".join(f"cuda:{gpu}" for gpu in sorted(gpus))


def _describe_workers(workers: list[WorkerReport]) -> str:
    counts = []
    for role in _ROLES:
        of_role = _of_role(workers, role)
        if of_role:
            counts.append(f"{len(of_role)} {role}{_describe_ranks(of_role[0].config)}")
    if not _of_role(workers, "prefill"):
        counts.append("no prefill (colocated)")
    return ", ".join(counts)


def _describe_ranks(config: WorkerConfig) -> str:
    """Return a remark such as " (4 ranks each: tp 2, pp 2)", or nothing for a single rank."""
    if config.num_ranks == 1:
        return ""
    sizes = {
        "tp": config.tp_size,
        "pp": config.pp_size,
        "ep": config.ep_size,
        "machines": config.nnodes,
    }
    listed = ", ".join(f"{name} {size}" for name, size in sizes.items() if size > 1)
    return f" ({config.num_ranks} ranks each: {listed})"


def _describe_types(config: WorkerConfig, info: pb.InfoResponse) -> str:
    weights = info.fingerprint["dtype"].removeprefix("torch.")
    kv_cache = info.fingerprint["kv_cache_dtype"].removeprefix("torch.")
    types = f"weights {weights}, KV cache {kv_cache}, quantization {_quantization(config, info)}"
    if config.activation_dtype != "auto":
        types += f", activations {config.activation_dtype}"
    return types


def _quantization(config: WorkerConfig, info: pb.InfoResponse) -> str:
    """Return the name of the weights' quantization, or "none".

    A worker reports only quantization that it applied itself, so the checkpoint is read too.
    """
    folder = Path(config.model)
    stored = read_config(folder, config.hf_overrides).get("quantization_config") or {}
    stored_method = stored.get("quant_method")
    if not stored_method and (folder / "hf_quant_config.json").is_file():
        stored_method = "modelopt"
    if stored_method:
        return f"{stored_method} (from the checkpoint)"
    return info.fingerprint["quantization"].lower()


def _describe_context(decode_workers: list[WorkerReport]) -> str:
    longest = max(decode_workers, key=lambda worker: worker.info.max_length_tokens)
    max_length = longest.info.max_length_tokens
    description = f"{max_length} tokens for a prompt and its reply"
    if max_length == longest.pool_tokens:
        description += ", which is all that the KV pool holds"
    return description


def _describe_pools(workers: list[WorkerReport]) -> str:
    sizes = {worker.pool_tokens for worker in workers}
    if len(sizes) == 1:
        pools = f"{sizes.pop()} tokens per worker"
    else:
        by_role = [
            f"{_pool_size_range(_of_role(workers, role))} tokens per {role} worker"
            for role in _ROLES
            if _of_role(workers, role)
        ]
        pools = ", ".join(by_role)
    config, info = workers[0]
    prefix_caching = "on" if config.radix_cache else "off"
    return f"{pools}, in pages of {info.page_size_tokens}; prefix caching {prefix_caching}"


def _pool_size_range(workers: list[WorkerReport]) -> str:
    smallest = min(worker.pool_tokens for worker in workers)
    largest = max(worker.pool_tokens for worker in workers)
    return str(smallest) if smallest == largest else f"{smallest} to {largest}"


def _describe_tiers(config: WorkerConfig) -> str:
    if not config.enable_hierarchical_cache:
        return "none"
    if config.hicache_size:
        host_tier = f"host memory ({config.hicache_size:g} GB per worker)"
    else:
        host_tier = f"host memory ({config.hicache_ratio:g} times the KV pool)"
    if config.hicache_storage == "none":
        return host_tier
    storage = _describe_storage(config.hicache_storage)
    return f"{host_tier}, then {storage} ({config.hicache_storage_size:g} GB)"


def _describe_storage(place: str | None) -> str:
    """Describe the storage tier: its folder, or its Valkey server without the URL's password."""
    if not place:
        return str(default_storage_folder())
    return str(parse_url(place)) if is_url(place) else place


def _describe_adapters(info: pb.InfoResponse) -> str:
    names = sorted(adapter.name for adapter in info.adapters)
    listed = ", ".join(names[:_MAX_LISTED_ADAPTERS])
    if len(names) > _MAX_LISTED_ADAPTERS:
        return f"{listed} and {len(names) - _MAX_LISTED_ADAPTERS} more"
    return listed or "none loaded yet"


def _address_rows(gateway: GatewayConfig) -> dict[str, str]:
    """Return the banner's rows for the gateway's ports.

    They show the host that the gateway binds, so that the user sees if it is open to the network.
    """
    url, grpc_address = _addresses_on(gateway.host, gateway)
    key = "API key required" if gateway.tenant_keys else "no API key"
    tls = "TLS, " if gateway.ssl_certfile else ""
    rows = {"HTTP": f"{url} ({key})", "gRPC": f"{grpc_address} ({tls}{key})"}
    if gateway.probe_port:
        rows["Probes"] = f"http://{network.address(gateway.host, gateway.probe_port)}"
    return rows


def _addresses_on(host: str, gateway: GatewayConfig) -> Addresses:
    scheme = "https" if gateway.ssl_certfile else "http"
    return Addresses(
        url=f"{scheme}://{network.address(host, gateway.port)}",
        grpc_address=network.address(host, gateway.grpc_port),
    )


def _curl_line(gateway: GatewayConfig, url: str) -> str:
    """Return a curl command to try. It has the API key's environment variable, not the key."""
    route, fields = _example_request(gateway)
    body = shlex.quote(json.dumps({"model": gateway.served_model_name, **fields}))
    key_header = ' -H "Authorization: Bearer $SPLITSERVE_API_KEY"' if gateway.tenant_keys else ""
    return f"curl {url}{route}{key_header} -H 'Content-Type: application/json' -d {body}"


def _example_request(gateway: GatewayConfig) -> tuple[str, dict[str, object]]:
    """Return a route that this kind of model serves, and a body for it."""
    if gateway.load_format == "dummy":  # There may be no tokenizer.
        return "/v1/completions", {"prompt": [1, 2, 3], "max_tokens": 64}
    question = "Why is the sky blue?"
    folder = Path(gateway.model)
    pooling = None
    with suppress(StartupError):  # The gateway has warned of pooling that it lacks.
        pooling = read_pooling_config(folder, read_config(folder, gateway.hf_overrides))
    if not pooling:
        messages = [{"role": "user", "content": question}]
        return "/v1/chat/completions", {"messages": messages, "max_tokens": 64}
    if pooling.task == "embed":
        return "/v1/embeddings", {"input": question}
    return "/v1/rerank", {
        "query": question,
        "documents": ["Air scatters light.", "Cats purr."],
    }
