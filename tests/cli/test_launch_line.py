"""Launch lines of vLLM and SGLang, and config files, give the settings that our own flags do."""

import json
import re
import shlex
from pathlib import Path

import pytest

from splitserve.cli import flags, settings
from splitserve.cli.flags.launch_line import foreign
from splitserve.cli.flags.launch_line.convert import CONVERTERS
from splitserve.client.local_server import LocalServer
from splitserve.client.serve_flags import write_flags
from splitserve.errors import StartupError

YARN = '{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}'


@pytest.fixture
def parse(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def parse(line):
        monkeypatch.setattr("sys.argv", ["splitserve", *shlex.split(line)])
        return flags.parse()

    return parse


@pytest.fixture
def configs(parse):
    """A function from the flags of `serve` to its gateway's and its decode worker's configs."""

    def configs(line):
        args = parse(f"serve {line} --device cpu")
        return settings.gateway_config(args), settings.worker_config(args)

    return configs


SAME_MEANING = {
    "m --api-key one two": "--model m --api-key one --tenants key-2=two",
    "m --scheduling-policy priority": "--model m --schedule-low-priority-values-first",
    "m --dtype auto --api-key token-abc123": "--model m --api-key token-abc123",
    "--port 8000 --enforce-eager m": "--model m --port 8000 --disable-cuda-graph",
    "m --max-model-len 32K --gpu-memory-utilization 0.9 --max-num-seqs 8 --block-size 32"
    " --max-num-batched-tokens 2.5k --kv-cache-dtype fp8 --no-enable-prefix-caching -tp 2 -pp=2": (
        "--model m --context-length 32768 --mem-fraction-static 0.9 --max-running-requests 8"
        " --page-size 32 --chunked-prefill-size 2500 --kv-cache-dtype fp8 --disable-radix-cache"
        " --tp-size 2 --pp-size 2"
    ),
    "m --enable-reasoning --reasoning-parser deepseek_r1 --enable-auto-tool-choice"
    " --tool-call-parser hermes --trust-remote-code --swap-space 16 --disable-log-requests": (
        "--model m --reasoning-parser deepseek_r1 --tool-call-parser hermes"
    ),
    f"m --rope-scaling '{YARN}' --max-model-len 131072 --hf-overrides '{{\"a\": 1}}'": (
        f'--model m --context-length 131072 --hf-overrides \'{{"a": 1, "rope_scaling": {YARN}}}\''
    ),
    "m --tokenizer_mode mistral --config_format mistral --load_format mistral"
    " --limit_mm_per_prompt image=10 --tensor_parallel_size 2": (
        "--model m --max-images 10 --tp-size 2"
    ),
    "m --tensor-parallel-size 8 --enable-expert-parallel --max-model-len -1 -q awq_marlin": (
        "--model m --tp-size 8 --ep-size 8 --quantization awq"
    ),
    'm --enable-lora --lora-modules a=x \'{"name": "b", "path": "y", "base_model_name": "m"}\''
    " --max-loras 2 --max-cpu-loras 9": (
        "--model m --enable-lora --lora-paths a=x b=y --max-loras-per-batch 2 --max-loaded-loras 9"
    ),
    'm --speculative-config \'{"method": "qwen3_next_mtp", "num_speculative_tokens": 2}\'': (
        "--model m --speculative-algorithm NEXTN --speculative-num-steps 2"
    ),
    "m --speculative-config.method mtp --speculative-config.num_speculative_tokens 1": (
        "--model m --speculative-algorithm NEXTN --speculative-num-steps 1"
    ),
    'm --speculative_config \'{"model": "a/EAGLE3-8B", "draft_tensor_parallel_size": 1}\'': (
        "--model m --speculative-algorithm EAGLE3 --speculative-draft-model-path a/EAGLE3-8B"
    ),
    "m --speculative-model [ngram] --num-speculative-tokens 5 --ngram-prompt-lookup-max 4": (
        "--model m --speculative-algorithm NGRAM --speculative-num-steps 5"
    ),
    "m --structured-outputs-config.backend guidance -O3 --limit-mm-per-prompt.image 0": (
        "--model m --grammar-backend llguidance --max-images 0"
    ),
    "m --enforce-eager --no-enforce-eager --no-enable-log-requests --seed 0": "--model m",
    "m --served-model-name a b --served-model-name c": "--model m --served-model-name c",
    "--model-path m --tp 8 --speculative-algo EAGLE --speculative-num-steps 3 --mem-fraction 0.7"
    " --speculative-eagle-topk 4 --speculative-num-draft-tokens 16 --cuda-graph-max-bs 2": (
        "--model m --tp-size 8 --speculative-algorithm NEXTN --speculative-num-steps 3"
        " --mem-fraction-static 0.7"
    ),
    "--model-path m --enable-metrics --attention-backend fa3 --chunked-prefill-size -1"
    " --cuda-graph-bs 1 2 4 --enable-torch-compile --log-level WARN": (
        "--model m --chunked-prefill-size=-1 --log-level warning"
    ),
}


@pytest.mark.parametrize("theirs", SAME_MEANING, ids=range(len(SAME_MEANING)))
def test_a_launch_line_means_what_our_flags_do(theirs, configs):
    ours = ["serve", *shlex.split(SAME_MEANING[theirs]), "--device=cpu"]
    args = flags.build_parser().parse_args(ours)
    assert configs(theirs) == (settings.gateway_config(args), settings.worker_config(args))


def test_further_names_reach_the_gateways_process(configs, parse):
    gateway, _ = configs("m --served-model-name a b a c")
    child = parse(shlex.join(["gateway", "--decode-workers=a:1", *settings.to_flags(gateway)]))
    assert (child.served_model_name, child.model_aliases) == ("a", ["b", "c"])


def test_only_flags_with_no_effect_are_reported(parse):
    args = parse("serve --trust-remote-code --enable-metrics --task generate --max-num-seqs 2")
    assert args.ignored_flags == ["--trust-remote-code", "--task"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("serve --max-model-length 9", "did you mean --max-model-len?"),
        ("serve --chunked-prefill 9", "did you mean --chunked-prefill-size?"),
        ("chat --temprature 1", "did you mean --temperature?"),
        ("batch a b --concurency 1", "did you mean --concurrency?"),
        ("batch a b --max-num-seq 1", "did you mean --max-num-seqs?"),
        ("serve --no-port", "'--no-port' is not a flag"),
        ("gateway --max-model-len 9", "'--max-model-len' is not a flag"),
        ("gateway --lora-modules a=b", "'--lora-modules' is not a flag"),
        ("serve m --model n", "the model is given twice"),
        ("serve --api-key one hunter", "give the model first"),
        ("serve --served-model-name a m", "give the model first"),
        ("serve --cuda-graph-bs 1 m", "give the model first"),
        ("serve --served-model-name", "expected one argument"),
        ("serve --config", "expected one argument"),
        ("serve --enable-metrics=false", "takes no value"),
        ("serve --generation-config vllm", "except as auto: set the sampling options"),
        ("serve --hf-token hunter", "set the variable HF_TOKEN"),
        ("serve --speculative-config {method:ngram}", "takes a JSON object"),
        ("serve --speculative-config.method suffix", "'suffix' is not one of ngram"),
        ("serve --structured-outputs-config.disable_any_whitespace true", "not implemented"),
        ("serve --rope-scaling {factor:4}", "'rope_scaling' is not JSON"),
        ("serve --lora-modules {}", 'needs a "name"'),
        ("serve --config absent.yaml", "cannot read --config absent.yaml: No such file"),
    ],
)
def test_a_mistake_is_named_and_no_key_is_quoted(line, message, parse):
    with pytest.raises(StartupError, match=re.escape(message)) as refusal:
        parse(line)
    assert "hunter" not in str(refusal.value)


CONFIG = """\
# As people write it.
model: m
served_model_name: [3.10, no]
api-key: 0123
max-model-len: 8k
enforce-eager: yes
enable-prefix-caching: false
enable-dp-attention: false
revision:
hf-overrides: {rope_theta: 1e6}
lora-modules:
  - a=x
  - {name: b, path: y}
allowed-origins: ["*"]
"""


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_means_what_its_flags_do(encoding, configs):
    Path("c.yaml").write_text(CONFIG, encoding=encoding, newline="\r\n")
    assert configs("--config c.yaml") == configs(
        "m --served-model-name 3.10 no --api-key 0123 --context-length 8000 --disable-cuda-graph"
        " --disable-radix-cache --hf-overrides.rope_theta 1e6 --lora-paths a=x b=y"
        " --allowed-origins *"
    )


def test_the_command_line_replaces_the_files_flags(configs):
    Path("c.yaml").write_text(CONFIG)
    gateway, worker = configs(
        "other --context-length 9 --lora-modules c=z --no-enforce-eager --config c.yaml"
        " --served-model-name n --enable-prefix-caching --allowed-origins http://a"
    )
    assert (worker.model, worker.context_length, worker.lora_paths) == ("other", 9, ("c=z",))
    assert (worker.disable_cuda_graph, worker.radix_cache) == (False, True)
    assert (gateway.model_aliases, gateway.allowed_origins) == ((), ("http://a",))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            b"port: 1\nprot: 2",
            "line 2: '--prot' is not a flag of this command: did you mean --port",
        ),
        (b"max-model-len: 1\ncontext_length: 2", "line 2: 'context_length' repeats"),
        (b"port: 1\n\tapi-key: hunter", "line 2: it is not YAML"),
        (b"--port 8000", "a line for each flag"),
        (b"", "a line for each flag"),
        (b"admin-api-key: [hunter, two]", "takes one value"),
        (b"enforce-eager: maybe", "takes true or false"),
        (b"config: c.yaml", "cannot name another"),
        (b"hf-overrides: {a: 2026-01-01}", "cannot be written as JSON"),
        (b"model: caf\xe9 au lait", "not text in UTF-8"),
        (b"enable-sleep-mode: true", "--enable-sleep-mode is not implemented"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(content, message, parse):
    Path("c.yaml").write_bytes(content)
    with pytest.raises(StartupError, match=re.escape(message)) as refusal:
        parse("serve --config c.yaml")
    assert "hunter" not in str(refusal.value)


def test_an_engines_keywords_may_be_vllms(configs):
    keywords = {"rope_scaling": json.loads(YARN), "lora_modules": {"a": "x"}, "max_num_seqs": 3}
    _, worker = configs(shlex.join(write_flags(keywords)))
    assert json.loads(worker.hf_overrides) == {"rope_scaling": json.loads(YARN)}
    assert (worker.lora_paths, worker.max_running_requests) == (("a=x",), 3)


@pytest.mark.parametrize("flag", ["--api_key=k", "--config=c.yaml"])
def test_a_private_server_keeps_its_own_addresses_and_keys(flag):
    with pytest.raises(StartupError, match="only for splitserve serve"):
        LocalServer([flag])


def test_each_foreign_flag_has_one_meaning_and_is_documented(parse):
    tables = foreign.RENAMED, foreign.ALWAYS_ON, foreign.IGNORED, foreign.REFUSED
    names = [name for table in tables for name in table]
    assert len(names) == len(set(names))
    (commands,) = flags.build_parser()._subparsers._group_actions
    own = commands.choices["serve"]._option_string_actions.keys()
    assert not own & set(names)
    assert {name.partition(".")[0] for name in foreign.RENAMED.values()} <= own | CONVERTERS.keys()
    assert foreign.HARMLESS_VALUES.keys() <= foreign.REFUSED.keys()
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    assert [name for name in (*names, *CONVERTERS) if not re.search(f"`{name}[` ]", page)] == []
