"""Records the release's surface in `recorded/`: `python -m tests.release.surface.record`.

Run it after changing `COMMIT` in tests/support/release.py, or after teaching a module here to
describe more. It always describes the release from git history, and never the working tree.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import yaml

import splitserve
from tests.release.processes import http_client, reserve_port, wait_until_ready
from tests.release.surface import answers, commands, operations, python_api, replies, schemas
from tests.release.surface.compare import RECORDED
from tests.support.release import COMMIT, REPOSITORY, export_release
from tests.support.servers import Process

_MODULE = "tests.release.surface.record"


def main():
    """Run this module again, in a process that imports the release's `splitserve`."""
    with tempfile.TemporaryDirectory() as folder:
        release = export_release(folder)
        shutil.rmtree(release.folder / "tests")  # They would hide the current ones.
        environment = release.environment | {"CUDA_VISIBLE_DEVICES": ""}
        environment["PYTHONPATH"] += f"{os.pathsep}{REPOSITORY}"
        command = [*release.python, "-m", _MODULE, release.folder]
        subprocess.run(command, cwd=release.folder, env=environment, check=True)


def record(root):
    assert Path(splitserve.__file__).is_relative_to(root), "this is not the release's code"
    write("names", python_api.describe_names())
    write("imports", python_api.describe_imports(python_api.defining_modules()))
    write("scripts", python_api.describe_scripts(root))
    write("flags", commands.describe_flags())
    write("helm", schemas.describe_chart(root))
    with ExitStack() as stack:
        port = reserve_port(stack)
        grpc_port = reserve_port(stack)
        flags = f"--model={answers.MODEL}", f"--port={port}", f"--grpc-port={grpc_port}"
        server = stack.enter_context(Process("serve", *flags))
        http = stack.enter_context(http_client(port))
        wait_until_ready(server, http)
        client = stack.enter_context(splitserve.Client(f"127.0.0.1:{grpc_port}"))
        write("defaults", commands.describe_defaults(server.popen.pid))
        write("requests", schemas.describe_requests(http))
        write("replies", replies.describe_replies(http))
        write("metrics", replies.describe_metrics(http))
        write("answers", {name: answers.describe_answer(client, name) for name in answers.OPTIONS})
    with tempfile.TemporaryDirectory() as folder:
        write("operations", operations.describe_operations(Path(folder)))


def write(part, description):
    """Write a description as YAML, with one line for each flag, field, metric or member."""
    lines = [f"# Release {COMMIT[:7]}, as `python -m {_MODULE}` found it. Do not edit."]
    for name, value in description.items():
        if part in ("names", "imports", "scripts", "metrics") or not value:
            lines.append(_line(name, value))
        else:
            lines.append(f"{name}:")
            lines += [f"  {_line(key, member)}" for key, member in value.items()]
    text = "\n".join(lines) + "\n"
    assert yaml.safe_load(text) == description
    (RECORDED / f"{part}.yaml").write_text(text)


def _line(key, value):
    in_list = yaml.safe_dump([value], default_flow_style=True, sort_keys=False, width=sys.maxsize)
    return f"{key}: {in_list.strip()[1:-1]}"


if __name__ == "__main__":
    if len(sys.argv) > 1:
        record(Path(sys.argv[1]))
    else:
        main()
