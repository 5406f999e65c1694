"""LoRA adapters on a fleet: a prefill worker of two ranks, a decode worker, and two gateways."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

import splitserve as sgl
from splitserve.rpc.network import parse_address
from tests.support.adapters import peft_error, save_adapter
from tests.support.checkpoints import edit_json
from tests.support.prompts import answer
from tests.support.servers import Process, Server, at_once, wait_until

PROMPT = list(range(10, 60))
SAMPLED = {"max_tokens": 40, "seed": 1, "ignore_eos": True}
LORA_CONFIGS = {
    "a": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "b": {
        "r": 7,
        "target_modules": "all-linear",
        "use_rslora": True,
        "layers_to_transform": None,
        "rank_pattern": {"1.mlp.down_proj": 3},
        "alpha_pattern": {"o_proj": 2},
    },
    "c": {"r": 2, "target_modules": ["up_proj"], "layers_to_transform": [0, 2]},
}


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    """The running fleet, with adapters a and b loaded. Adapter c is only saved."""
    folder = tmp_path_factory.mktemp("adapters")
    paths = {
        name: save_adapter(tiny, folder / name, seed=0, **config)
        for name, config in LORA_CONFIGS.items()
    }
    flags = ["--model", tiny, "--dtype", "float32", "--kv-cache-dtype", "float32"]
    flags += ["--max-lora-rank", 8, "--max-loras-per-batch", 2, "--lora-paths"]
    flags += [f"{name}={paths[name]}" for name in ("a", "b")]
    with ExitStack() as stack:

        def start(role, port, *extra_flags):
            return stack.enter_context(Process(role, *flags, "--port", port, *extra_flags))

        workers = {"prefill": start("prefill", 0, "--tp-size", 2), "decode": start("decode", 0)}
        addresses = {
            role: worker.wait_for(r"ready on (\S+),")[1] for role, worker in workers.items()
        }
        worker_flags = [f"--{role}-workers={address}" for role, address in addresses.items()]
        gateways = [Server(tiny, *worker_flags, role="gateway") for _ in range(2)]
        server, other = map(stack.enter_context, gateways)
        yield SimpleNamespace(
            **workers, server=server, other=other, paths=paths, start=start, addresses=addresses
        )


def load(server, name, path):
    return server.http.post("/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})


def listed_adapters(server):
    """Return the names that /v1/models lists after the base model."""
    return [model.id for model in server.openai.models.list()][1:]


def test_adapters_and_the_base_model_in_one_batch_match_peft_and_their_solo_runs(fleet, tiny):
    server = fleet.server
    assert load(server, "c", fleet.paths["c"]).json()["problems"] == {}
    names = ["a", None, "b", "c"]  # That is one more adapter than there are slots.
    mixed = at_once(lambda name: server.client.generate(PROMPT, model=name, **SAMPLED), names)
    for name, reply in zip(names, mixed, strict=True):
        assert peft_error(tiny, fleet.paths.get(name), PROMPT, reply) < 1e-3
        solo = server.client.generate(PROMPT, model=name, cache_salt=f"solo {name}", **SAMPLED)
        assert solo.finish.trace.transferred == 49
        assert answer(solo) == answer(reply)
    assert len({reply.logprobs for reply in mixed}) == 4
    assert server.http.post("/unload_lora_adapter", json={"lora_name": "c"}).is_success


def test_every_api_chooses_an_adapter_by_name(fleet):
    server = fleet.server
    greedy = {"max_tokens": 8, "temperature": 0}
    texts = {name: server.client.generate("the", model=name, **greedy).text for name in ("b", None)}
    assert texts["b"] != texts[None]
    assert listed_adapters(server) == ["a", "b"]

    reply = server.openai.completions.create(model="b", prompt="the", **greedy)
    assert (reply.model, reply.choices[0].text) == ("b", texts["b"])

    body = {
        "text": ["the"] * 2,
        "lora_path": ["b", None],
        "sampling_params": {"max_new_tokens": 8, "temperature": 0},
    }
    results = server.http.post("/generate", json=body).json()
    assert [result["text"] for result in results] == list(texts.values())

    @sgl.function
    def program(s):
        s += "the" + sgl.gen("x", **greedy)

    with sgl.RuntimeEndpoint(server.url) as backend:
        assert program.run(backend=backend, model="b")["x"] == texts["b"]
    with pytest.raises(openai.NotFoundError, match="nobody"):
        server.openai.completions.create(model="nobody", prompt="the")


def test_the_cache_is_keyed_by_content_and_not_by_name(fleet, tiny, tmp_path):
    def generate(name):
        return fleet.server.client.generate(PROMPT, model=name, cache_salt="content", **SAMPLED)

    first = generate("a")
    load(fleet.server, "mine", shutil.copytree(fleet.paths["a"], tmp_path / "mine"))
    assert generate("mine").finish.trace.cached == 48
    load(fleet.server, "mine", save_adapter(tiny, tmp_path / "mine", seed=1, **LORA_CONFIGS["a"]))
    changed = generate("mine")
    assert changed.finish.trace.cached == 0
    assert changed.logprobs != first.logprobs
    assert peft_error(tiny, tmp_path / "mine", PROMPT, changed) < 1e-3
    fleet.server.http.post("/unload_lora_adapter", json={"lora_name": "mine"})


def test_what_is_not_implemented_is_refused_by_name(fleet, tiny, tmp_path):
    unsupported = {
        "use_dora": True,
        "modules_to_save": ["lm_head"],
        "bias": "all",
        "novelty": 1,
        "init_lora_weights": "pissa",
    }
    paths = {"not a folder": tmp_path / "missing"}  # by the cause that the error must name
    paths["is not a usable path: File name too long"] = "a" * 300
    paths["File name too long"] = "é" * 4096
    for key, value in unsupported.items():
        paths[key] = shutil.copytree(fleet.paths["a"], tmp_path / key)
        edit_json(paths[key] / "adapter_config.json", **{key: value})
    too_wide = LORA_CONFIGS["a"] | {"r": 9}
    paths["--max-lora-rank"] = save_adapter(tiny, tmp_path / "wide", seed=0, **too_wide)
    paths["lm_head"] = save_adapter(tiny, tmp_path / "head", seed=0, target_modules=["lm_head"])
    for cause, path in paths.items():
        reply = load(fleet.server, "a", path)
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"].replace(str(path) + ":", "")
    assert fleet.server.client.generate(PROMPT, model="a", max_tokens=1).tokens


def test_changes_reach_other_gateways_and_workers_that_join_later(fleet):
    server = fleet.server
    other = fleet.other
    load(server, "late", fleet.paths["c"])
    assert server.http.post("/unload_lora_adapter", json={"lora_name": "b"}).is_success
    wait_until(lambda: listed_adapters(other) == ["a", "late"], seconds=10)
    late = SAMPLED | {"model": "late"}
    expected = answer(other.client.generate(PROMPT, cache_salt="before", **late))
    fleet.decode.popen.kill()
    _, port = parse_address(fleet.addresses["decode"])
    fleet.start("decode", port)
    assert answer(other.client.generate(PROMPT, cache_salt="after", **late)) == expected
    wait_until(lambda: server.workers("decode")[0]["adapters"].keys() == {"a", "late"}, seconds=10)
    with pytest.raises(sgl.NotFoundError):
        other.client.generate(PROMPT, model="b")
