"""Describes what a default server does not show: keys, probe ports, adapters and storage."""

import json
import os
import subprocess
from contextlib import ExitStack

import grpc
import numpy
import safetensors.numpy

from tests.release.processes import http_client, reserve_port, wait_until_ready
from tests.release.surface.replies import describe_metrics, describe_reply
from tests.support.servers import COMMAND, Process

_CONFIG = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": 128,
    "hidden_size": 64,
    "intermediate_size": 64,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "max_position_embeddings": 512,
}
_KEYS = {
    "SPLITSERVE_API_KEY": "user-key",
    "SPLITSERVE_ADMIN_API_KEY": "admin-key",
    "SPLITSERVE_CLUSTER_TOKEN": "cluster-token",
}


def describe_operations(folder):
    """Run a gateway and a worker with a tiny random model, and describe how they are operated."""
    (folder / "config.json").write_text(json.dumps(_CONFIG))
    storage = folder / "storage"
    environment = os.environ | _KEYS | {"SPLITSERVE_HICACHE_STORAGE": str(storage)}
    with ExitStack() as stack:
        names = "decode", "gateway", "grpc", "decode probe", "gateway probe"
        ports = {name: reserve_port(stack) for name in names}
        flags = {
            "decode": ["--enable-lora", "--enable-hierarchical-cache", "--max-total-tokens=1024"],
            "gateway": [
                f"--decode-workers=127.0.0.1:{ports['decode']}",
                f"--prefill-workers=127.0.0.1:{reserve_port(stack)}",  # It never comes up.
                f"--grpc-port={ports['grpc']}",
            ],
        }
        processes = {}
        for role in flags:
            common = [f"--model={folder}", "--load-format=dummy", f"--port={ports[role]}"]
            common.append(f"--probe-port={ports[f'{role} probe']}")
            process = Process(role, *common, *flags[role], env=environment)
            processes[role] = stack.enter_context(process)

        described = {}
        for role, process in processes.items():
            probe = stack.enter_context(http_client(ports[f"{role} probe"]))
            wait_until_ready(process, probe)
            statuses = {path: probe.get(path).status_code for path in ("/health", "/ready")}
            described[f"{role} probe port"] = statuses | describe_metrics(probe)

        http = stack.enter_context(http_client(ports["gateway"]))
        described["environment"] = {
            "SPLITSERVE_API_KEY": _describe_key(http, "/v1/models", "user-key"),
            "SPLITSERVE_ADMIN_API_KEY": _describe_key(http, "/server_info", "admin-key"),
            "SPLITSERVE_CLUSTER_TOKEN": _describe_token(ports["decode"]),
            "SPLITSERVE_HICACHE_STORAGE": {"folder is made": storage.is_dir()},
            "exit status of clients with keys in the environment": {
                "chat": _run(environment, "chat", f"--grpc-port={ports['grpc']}"),
                "top": _run(environment, "top", f"--port={ports['gateway']}", "--interval=0.1"),
            },
        }
        return described | _describe_admin_routes(http, _save_adapter(folder / "adapter"))


def _bearer(key):
    return {"authorization": f"Bearer {key}"}


def _describe_key(http, path, key):
    return {
        "without": http.get(path).status_code,
        "with": http.get(path, headers=_bearer(key)).status_code,
    }


def _describe_token(worker_port):
    with grpc.insecure_channel(f"127.0.0.1:{worker_port}") as channel:
        info = channel.unary_unary("/splitserve.worker.v1.WorkerService/Info")
        metadata = list(_bearer("cluster-token").items())
        return {
            "without": info.future(b"").code().name,
            "with": info.future(b"", metadata=metadata).code().name,
        }


def _run(environment, *args):
    return subprocess.run([*COMMAND, *args], env=environment, stdin=subprocess.DEVNULL).returncode


def _describe_admin_routes(http, adapter):
    name = {"lora_name": "adapter"}
    requests = [
        ("GET /v1/models (wrong key)", "wrong-key", None),
        ("POST /load_lora_adapter", "admin-key", name | {"lora_path": str(adapter)}),
        ("GET /v1/models/adapter", "user-key", None),
        ("GET /server_info (an adapter, and a worker that is down)", "admin-key", None),
        ("POST /unload_lora_adapter", "admin-key", name),
        ("POST /flush_cache", "admin-key", None),
        ("GET /flush_cache", "admin-key", None),
    ]
    described = {}
    for request, key, body in requests:
        method, path = request.split()[:2]
        reply = http.request(method, path, json=body, headers=_bearer(key))
        described[request] = describe_reply(reply)
    return described


def _save_adapter(folder):
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 8}))
    module = "base_model.model.model.layers.0.self_attn.q_proj"
    tensors = {
        f"{module}.lora_A.weight": numpy.ones((8, _CONFIG["hidden_size"]), numpy.float32),
        f"{module}.lora_B.weight": numpy.ones((_CONFIG["hidden_size"], 8), numpy.float32),
    }
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    return folder
