"""LoRA on a fleet: a prefill worker of two ranks, a decode worker, and two gateways."""

import shutil
from contextlib import ExitStack
from types import SimpleNamespace

import openai
import pytest

import splitserve as sgl
from tests.support.adapters import peft_error, save_adapter
from tests.support.checkpoints import edit_json
from tests.support.prompts import answer
from tests.support.servers import Process, Server, at_once, wait_until

PROMPT = list(range(10, 60))
SAMPLED = {"max_tokens": 40, "seed": 1, "ignore_eos": True}
KINDS = {
    "a": {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "v_proj"]},
    "b": {"r": 7, "target_modules": "all-linear", "use_rslora": True, "layers_to_transform": None}
    | {"rank_pattern": {"1.mlp.down_proj": 3}, "alpha_pattern": {"o_proj": 2}},
    "c": {"r": 2, "target_modules": ["up_proj"], "layers_to_transform": [0, 2]},
}


@pytest.fixture(scope="module")
def fleet(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    paths = {name: save_adapter(tiny, folder / name, 0, **own) for name, own in KINDS.items()}
    flags = ["--model", tiny, "--dtype", "float32", "--kv-cache-dtype", "float32"]
    flags += ["--max-lora-rank", 8, "--max-loras-per-batch", 2, "--lora-paths"]
    flags += [f"{name}={paths[name]}" for name in "ab"]
    with ExitStack() as stack:

        def start(role, port, *more):
            return stack.enter_context(Process(role, *flags, "--port", port, *more))

        workers = {"prefill": start("prefill", 0, "--tp-size", 2), "decode": start("decode", 0)}
        at = {role: own.wait_for(r"ready on (\S+),")[1] for role, own in workers.items()}
        listed = [f"--{role}-workers={address}" for role, address in at.items()]
        gateways = [Server(tiny, *listed, role="gateway") for _ in range(2)]
        server, other = map(stack.enter_context, gateways)
        yield SimpleNamespace(
            **workers, server=server, other=other, paths=paths, start=start, at=at
        )


def load(server, name, path):
    return server.http.post("/load_lora_adapter", json={"lora_name": name, "lora_path": str(path)})


def listed(server):
    return [model.id for model in server.openai.models.list()][1:]


def test_adapters_and_the_base_model_in_one_batch_match_peft_and_their_solo_runs(fleet, tiny):
    server = fleet.server
    assert load(server, "c", fleet.paths["c"]).json()["problems"] == {}
    names = ["a", None, "b", "c"]  # One more than there are slots.
    mixed = at_once(lambda name: server.client.generate(PROMPT, model=name, **SAMPLED), names)
    for name, reply in zip(names, mixed, strict=True):
        assert peft_error(tiny, fleet.paths.get(name), PROMPT, reply) < 1e-3
        solo = server.client.generate(PROMPT, model=name, cache_salt=f"solo {name}", **SAMPLED)
        assert solo.finish.trace.transferred == 49 and answer(solo) == answer(reply)
    assert len({reply.logprobs for reply in mixed}) == 4
    assert server.http.post("/unload_lora_adapter", json={"lora_name": "c"}).is_success


def test_every_front_door_chooses_by_name(fleet):
    server, greedy = fleet.server, {"max_tokens": 8, "temperature": 0}
    texts = {name: server.client.generate("the", model=name, **greedy).text for name in ("b", None)}
    assert texts["b"] != texts[None] and listed(server) == ["a", "b"]
    reply = server.openai.completions.create(model="b", prompt="the", **greedy)
    assert (reply.model, reply.choices[0].text) == ("b", texts["b"])
    body = {"text": ["the"] * 2, "lora_path": ["b", None]}
    body["sampling_params"] = {"max_new_tokens": 8, "temperature": 0}
    assert [each["text"] for each in server.http.post("/generate", json=body).json()] == [
        *texts.values()
    ]
    program = sgl.function(lambda s: s.__iadd__("the" + sgl.gen("x", **greedy)))
    with sgl.RuntimeEndpoint(server.url) as backend:
        assert program.run(backend=backend, model="b")["x"] == texts["b"]
    with pytest.raises(openai.NotFoundError, match="nobody"):
        server.openai.completions.create(model="nobody", prompt="the")


def test_the_cache_is_keyed_by_content_and_not_by_name(fleet, tiny, tmp_path):
    def ask(name):
        return fleet.server.client.generate(PROMPT, model=name, cache_salt="content", **SAMPLED)

    first = ask("a")
    load(fleet.server, "mine", shutil.copytree(fleet.paths["a"], tmp_path / "mine"))
    assert ask("mine").finish.trace.cached == 48
    load(fleet.server, "mine", save_adapter(tiny, tmp_path / "mine", 1, **KINDS["a"]))
    changed = ask("mine")
    assert changed.finish.trace.cached == 0 and changed.logprobs != first.logprobs
    assert peft_error(tiny, tmp_path / "mine", PROMPT, changed) < 1e-3
    fleet.server.http.post("/unload_lora_adapter", json={"lora_name": "mine"})


def test_what_is_not_implemented_is_refused_by_name(fleet, tiny, tmp_path):
    changes = {"use_dora": True, "modules_to_save": ["lm_head"], "bias": "all", "novelty": 1}
    causes = {"not a folder": tmp_path / "missing"}
    for name, value in (changes | {"init_lora_weights": "pissa"}).items():
        causes[name] = shutil.copytree(fleet.paths["a"], tmp_path / name)
        edit_json(causes[name] / "adapter_config.json", **{name: value})
    causes["--max-lora-rank"] = save_adapter(tiny, tmp_path / "wide", 0, **KINDS["a"] | {"r": 9})
    causes["lm_head"] = save_adapter(tiny, tmp_path / "head", 0, target_modules=["lm_head"])
    for cause, path in causes.items():
        reply = load(fleet.server, "a", path)
        assert reply.status_code == 400
        assert cause in reply.json()["error"]["message"].replace(str(path) + ":", "")
    assert fleet.server.client.generate(PROMPT, model="a", max_tokens=1).tokens


def test_changes_reach_other_gateways_and_workers_that_join_later(fleet):
    server, other = fleet.server, fleet.other
    load(server, "late", fleet.paths["c"])
    assert server.http.post("/unload_lora_adapter", json={"lora_name": "b"}).is_success
    wait_until(lambda: listed(other) == ["a", "late"], 10)
    late = SAMPLED | {"model": "late"}
    expected = answer(other.client.generate(PROMPT, cache_salt="before", **late))
    fleet.decode.popen.kill()
    fleet.start("decode", fleet.at["decode"].rpartition(":")[2])
    assert answer(other.client.generate(PROMPT, cache_salt="after", **late)) == expected
    wait_until(lambda: server.workers("decode")[0]["adapters"].keys() == {"a", "late"}, 10)
    with pytest.raises(sgl.NotFoundError):
        other.client.generate(PROMPT, model="b")
