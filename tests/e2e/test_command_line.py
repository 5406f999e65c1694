"""The commands as a user runs them: what they print, how they fail, and how they stop."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys

import psutil
import pytest

from splitserve import Client
from tests.cli.block import block_rows
from tests.cli.terminal import Terminal
from tests.support.checkpoints import SMOL, edit_json
from tests.support.servers import COMMAND, Process, Server, is_gone, wait_until


def run(*args, **options):
    argv = [*COMMAND, *map(str, args)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=200, **options)


def address_of(worker):
    return worker.wait_for(r"ready on (\S+),")[1]


def only_line(*args):
    """Run a command that must fail, and return the one line that it prints."""
    result = run(*args)
    assert result.returncode == 1
    (line,) = (result.stdout + result.stderr).splitlines()
    return line


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_printed_curl_line_works(split):
    (line,) = re.findall(r"^curl .*", split.log, re.MULTILINE)
    reply = json.loads(subprocess.run(line, shell=True, capture_output=True, check=True).stdout)
    assert reply["choices"][0]["message"]["content"]


def test_the_block_describes_a_split_server_with_no_flags(split):
    (pool_tokens,) = {worker["pages"]["total"] * 16 for worker in split.workers()}
    assert block_rows(split.log) == {
        "Model": SMOL,
        "Chat": "tool calls hermes (the template has no syntax for them), reasoning none",
        "Device": "cpu",
        "Workers": "1 prefill, 1 decode",
        "Types": "weights bfloat16, KV cache float16, quantization none",
        "Context": "8192 tokens for a prompt and its reply",
        "KV pool": f"{pool_tokens} tokens per worker, in pages of 16; prefix caching on",
        "Tiers": "none",
        "HTTP": f"{split.url} (no API key)",
        "gRPC": f"{split.grpc_address} (no API key)",
    }


def test_the_block_says_when_the_pool_limits_the_context(cramped):
    assert block_rows(cramped.log)["Context"] == (
        "384 tokens for a prompt and its reply, which is all that the KV pool holds"
    )


def test_everything_listens_on_loopback_only(split):
    children = psutil.Process(split.popen.pid).children(recursive=True)
    sockets = [sock for child in children for sock in child.net_connections()]
    hosts = {sock.laddr.ip for sock in sockets if sock.status == psutil.CONN_LISTEN}
    assert hosts
    assert hosts <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}


def test_a_worker_needs_its_weights_and_pool_and_under_a_gigabyte_more(cramped, smol):
    cramped.client.generate(range(300), max_tokens=4)
    allowed = (smol / "model.safetensors").stat().st_size + 384 * 23040 + 10**9
    for worker in cramped.workers():
        assert psutil.Process(worker["pid"]).memory_info().rss < allowed


def test_chat_keeps_the_conversation(split):
    port = split.grpc_address.split(":")[1]
    lines = ["What is the capital of France?", "Say that again."]
    flags = "--grpc-port", port, "--temperature", 0, "--max-tokens", 12
    messages = []
    expected = ""
    for line in lines:
        messages.append({"role": "user", "content": line})
        text = split.client.generate(messages, temperature=0, max_tokens=12).text
        messages.append({"role": "assistant", "content": text})
        expected += text + "\n"
    assert run("chat", *flags, input="\n".join(lines)).stdout == expected


def test_chat_sends_a_paste_whole_and_recalls_it_in_the_next_chat(split, tmp_path):
    paste = "  Name a river.\n\n  /clear\n  Be brief."
    messages = [{"role": "user", "content": paste}]
    answer = split.client.generate(messages, temperature=0, max_tokens=8).text + "\n"
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path), "TERM": "xterm"}
    command = [*COMMAND, "chat", f"--url={split.url}/v1", "--temperature=0", "--max-tokens=8"]

    def chat(*keystrokes):
        """Type each of these at a prompt of its own, and return the answers and the screen."""
        with Terminal() as terminal, open(terminal.path, "r+b", buffering=0) as tty:
            streams = {"stdin": tty, "stdout": subprocess.PIPE, "stderr": tty}
            process = subprocess.Popen(command, env=environment, text=True, **streams)
            try:
                for number, keys in enumerate(keystrokes):
                    # A prompt begins by asking the terminal to mark pastes.
                    wait_until(lambda n=number: terminal.text.count("\x1b[?2004h") > n)
                    terminal.type(keys)
                answers, _ = process.communicate(timeout=120)
            finally:
                process.kill()
        assert process.returncode == 0
        return answers, terminal.text

    answers, screen = chat("/help\r", f"\x1b[200~{paste}\x1b[201~\r", "\x04")
    assert answers == answer
    assert "forgets the conversation" in screen
    assert (tmp_path / "splitserve/chat_history").stat().st_mode & 0o077 == 0
    assert chat("\x1b[A\r", "/exit\r")[0] == answer


def test_top_fits_in_80_columns_and_shows_latency(split):
    with Terminal(columns=80) as terminal, open(terminal.path, "w") as screen:
        environment = {name: value for name, value in os.environ.items() if name != "COLUMNS"}
        command = [*COMMAND, "top", "--url", split.url, "--interval", "0.1"]
        with subprocess.Popen(command, stdin=screen, stdout=screen, env=environment) as top:
            try:
                wait_until(
                    lambda: (
                        split.client.generate("Hi", max_tokens=3, ignore_eos=True)
                        and re.search(r"first token: p50 \d+, p99 \d+ ms +gap: p50", terminal.text)
                    )
                )
            finally:
                top.send_signal(signal.SIGINT)
    lines = re.sub(r"\x1b\[[\d;?]*\w", "", terminal.text).replace("\r", "\n").splitlines()
    assert max(map(len, lines)) <= 80
    for worker in split.workers():
        row = rf"{worker['address']} +{worker['role']} +up( +[\d.]+%?){{8}} *"
        assert any(re.fullmatch(row, line) for line in lines)


def test_top_takes_a_url(split):
    assert "decode" in run("top", "--url", f"{split.url}/v1", "--interval", 0.1).stdout


def test_a_vllm_launch_line_starts_with_a_config_file(tiny, tmp_path):
    model = shutil.copytree(tiny, tmp_path / "model")
    (model / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(model / "config.json", auto_map={"AutoConfig": "remote.Config"})
    edit_json(model / "tokenizer_config.json", auto_map={"AutoTokenizer": ["remote.T", None]})
    (tmp_path / "c.yaml").write_text("served-model-name: [a, b]\nmax-model-len: 99\nprefill: 0\n")
    line = "--port 0 --config c.yaml --max_model_len 64 --trust-remote-code --enforce-eager"
    launch = sys.executable, "-P", "-m", "splitserve.launch_server"
    with Process(model, *line.split(), command=launch, cwd=tmp_path) as server:
        with Client(server.wait_for(r"ready: HTTP on (http://[\d.:]+)")[1]) as client:
            assert (client.model_info().name, client.model_info().max_length) == ("a", 64)
            assert client.generate("a", max_tokens=2, ignore_eos=True).finish.reason == "length"
        assert block_rows(server.log)["Model"].endswith("served as a or b")
        assert "no effect here: --trust-remote-code\n" in server.log
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_no_process_is_left_behind(tiny, number):
    with Server(tiny) as server:
        children = psutil.Process(server.popen.pid).children(recursive=True)
        assert len(children) == 5  # with each worker's grammar compiler
        server.client.generate(range(40), max_tokens=2)
        if number == signal.SIGTERM:
            children[0].suspend()
        server.popen.send_signal(number)
        assert server.popen.wait(20) == (-9 if number == signal.SIGKILL else 0)
        wait_until(lambda: all(map(is_gone, children)), seconds=10)


def test_a_drained_role_exits_cleanly_however_slow_teardown_would_be(tiny):
    slow = "import atexit, time; atexit.register(time.sleep, 100); import splitserve.__main__"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        flags = "--decode-workers", f"127.0.0.1:{silent.getsockname()[1]}", "--drain-timeout", 1
        with Server(tiny, *flags, role="gateway", command=(sys.executable, "-c", slow)) as gateway:
            gateway.popen.terminate()
            assert gateway.popen.wait(20) == 0


def test_ctrl_c_ends_an_open_stream_with_an_error_event(smol):
    with Server(smol, "--prefill", 0, "--chunked-prefill-size", -1) as server:
        body = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True, "stream": True}
        with server.http.stream("POST", "/v1/completions", json=body) as reply:
            lines = filter(None, reply.iter_lines())
            next(lines)
            server.popen.send_signal(signal.SIGINT)
            *_, last, _ = lines
        assert "shutting down" in json.loads(last.removeprefix("data: "))["error"]["message"]
        assert server.popen.wait(20) == 0


def test_a_port_taken_while_loading_is_an_error(tiny):
    with socket.socket() as competitor:
        competitor.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        competitor.bind(("127.0.0.1", 0))
        flags = "--port", competitor.getsockname()[1], "--grpc-port", 0, "--prefill", 0
        with Process("serve", "--model", tiny, *flags) as serve:
            wait_until(psutil.Process(serve.popen.pid).children)
            competitor.listen()
            assert serve.popen.wait(200) == 1
            assert "is busy" in serve.log.splitlines()[-1]


def test_mistakes_get_one_line(tiny, tmp_path):
    serve = "serve", "--port", 0, "--model"
    assert "not/a/model is neither a folder nor" in only_line(*serve, "not/a/model")
    assert "is not a folder" in only_line(*serve, tmp_path / "missing")
    assert "too little memory" in only_line(*serve, tiny, "--max-total-tokens", 10**12)
    assert "SPLITSERVE_CLUSTER_TOKEN" in only_line("decode", "--host", "0.0.0.0", "--port", 0)
    assert "no such one" in only_line("decode", "--port", 0, "--transfer-interface", "nonesuch0")
    assert "--cluster-tls" in only_line("prefill", "--port", 0, "--cluster-tls", tmp_path)
    assert "not empty" in only_line(*serve, tiny, "--api-key", "")
    other = shutil.copytree(tiny, tmp_path / "other")
    edit_json(other / "config.json", model_type="gpt2", architectures=["GPT2LMHeadModel"])
    assert "unsupported architecture GPT2LMHeadModel" in only_line(*serve, other)
    with socket.create_server(("127.0.0.1", 0)) as busy:
        port = busy.getsockname()[1]
        for role, flag in [("serve", "--port"), ("serve", "--grpc-port"), ("decode", "--port")]:
            line = only_line(role, "--model", tiny, "--port", 0, flag, port)
            assert f"port {port} on 127.0.0.1 is busy: choose another with {flag}" in line
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        assert "no server is ready" in only_line("chat", "--grpc-port", silent.getsockname()[1])


@pytest.mark.thorough
def test_roles_run_alone_and_a_mismatched_peer_is_passed_over(tiny):
    common = "--model", tiny, "--port", 0
    with (
        Process("prefill", *common, "--kv-cache-dtype", "float32") as odd,
        Process("prefill", *common) as prefill,
        Process("decode", *common) as decode,
    ):
        flags = [
            *("--prefill-workers", address_of(odd), address_of(prefill)),
            f"--decode-workers={address_of(decode)}",
            "--served-model-name=t",
        ]
        with Server(tiny, *flags, role="gateway") as gateway:
            assert gateway.client.model_info().name == "t"
            assert gateway.client.generate(range(50), max_tokens=2).finish.trace.transferred == 49
            assert "kv_cache_dtype differs" in gateway.log
