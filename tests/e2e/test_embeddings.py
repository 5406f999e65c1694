"""Embedding and reranking through real servers, with the clients that people use."""

import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import peft
import psutil
import pytest
import torch
import transformers

from splitserve import AuthenticationError, Client, InvalidRequestError
from tests.support import pooling
from tests.support.openapi import check_reply
from tests.support.pooling import QUERY, TEXTS
from tests.support.servers import Server, at_once, wait_until

EXACT = "--kv-cache-dtype", "float32", "--chunked-prefill-size", 40, "--max-total-tokens", 2048
TOLERANCE = 2e-5


def computed_tokens(server, role):
    return sum(worker["totals"]["computed_tokens"] for worker in server.workers(role))


def test_embeddings_from_each_client_until_and_after_the_prefill_worker_dies(tmp_path):
    folder = pooling.save_embedder(tmp_path)
    expected = pooling.reference_vectors(folder, TEXTS)
    with (
        Server(folder, *EXACT, "--api-key", "none") as server,
        Client(server.grpc_address, api_key="none") as client,
    ):
        assert server.http.post("/v1/embeddings", json={"input": "a"}).status_code == 401
        with pytest.raises(AuthenticationError):
            server.client.embed(["a"])
        server.http.headers["authorization"] = "Bearer none"

        document = server.http.get("/openapi.json").json()
        check_reply(document, server.http.post("/v1/embeddings", json={"input": "a"}))
        create = server.openai.embeddings.create
        reply = create(model=server.model, input=TEXTS, user="me")
        vectors = [item.embedding for item in reply.data]
        assert np.abs(vectors - expected).max() < TOLERANCE
        assert reply.usage.prompt_tokens == sum(len(client.tokenize(text)) for text in TEXTS)
        as_floats = create(model=server.model, input=TEXTS, encoding_format="float")
        assert [item.embedding for item in as_floats.data] == vectors
        assert as_floats.usage.prompt_tokens_details["cached_tokens"] > 100
        assert client.embed(TEXTS) == vectors
        (short,) = create(model=server.model, input=TEXTS[0], dimensions=8).data
        assert [short.embedding] == client.embed([client.tokenize(TEXTS[0])], dimensions=8)
        assert np.linalg.norm(short.embedding) == pytest.approx(1)
        assert computed_tokens(server, "decode") == 0 < computed_tokens(server, "prefill")
        assert server.metric("splitserve_prompt_tokens_total") > 3 * reply.usage.prompt_tokens

        with pytest.raises(openai.NotFoundError):
            create(model="another", input="a")
        with pytest.raises(openai.BadRequestError, match=r"input_type: .* use prompt"):
            create(model=server.model, input="a", extra_body={"input_type": "query"})
        with pytest.raises(openai.BadRequestError, match="at most 2048 prompts"):
            create(model=server.model, input=["a"] * 2049)
        with pytest.raises(InvalidRequestError, match="dimensions: "):
            client.embed(["a"], dimensions="8")
        with pytest.raises(InvalidRequestError, match="cannot generate: use /v1/embeddings"):
            client.generate("a")

        # A stopped worker takes calls and answers none, so these are in flight when it dies.
        prefill = psutil.Process(server.workers("prefill")[0]["pid"])
        prefill.send_signal(signal.SIGSTOP)
        late = server.http.post(
            "/v1/embeddings", json={"input": "a"}, headers={"x-request-timeout": "0.05"}
        )
        assert late.status_code == 504

        with ThreadPoolExecutor() as threads:
            call = threads.submit(client.embed, TEXTS)
            wait_until(lambda: call.done() or server.metric("splitserve_queued_tokens"))
            prefill.kill()
            assert call.result() == vectors
        assert server.metric("splitserve_failovers_total", cause="lost")
        assert computed_tokens(server, "decode")
        server.wait_until_idle()
        wait_until(lambda: not server.metric("splitserve_queued_tokens"))


def test_a_model_that_declares_no_pooling_says_so(split):
    with pytest.raises(openai.BadRequestError, match="cannot embed: its checkpoint declares no"):
        split.openai.embeddings.create(model=split.model, input="a")


@pytest.mark.thorough
def test_reranking_on_a_decode_worker_of_two_ranks_that_also_generates(tmp_path):
    folder = pooling.save_causal_reranker(tmp_path)
    expected = pooling.reference_scores(folder, QUERY, TEXTS)
    order = np.argsort(-expected).tolist()
    with Server(folder, *EXACT, "--prefill", 0, "--tp-size", 2) as server:
        body = {"model": server.model, "query": QUERY, "documents": TEXTS}
        results = server.http.post("/v1/rerank", json=body).json()["results"]
        ranking = [(result["index"], result["relevance_score"]) for result in results]
        assert ranking == [(i, pytest.approx(expected[i], abs=TOLERANCE)) for i in order]
        assert [result["document"]["text"] for result in results] == [TEXTS[i] for i in order]
        best = server.http.post("/v2/rerank", json=body | {"top_n": 1, "return_documents": False})
        assert best.json()["results"] == [{"index": order[0], "relevance_score": ranking[0][1]}]
        empty = server.http.post("/rerank", json=body | {"documents": []})
        assert (empty.status_code, empty.json()["error"]["param"]) == (400, "documents")

        def generate():
            return server.client.generate([5], max_tokens=60, seed=1, ignore_eos=True).token_ids

        together = at_once(
            lambda run: run(), [generate, lambda: server.client.rerank(QUERY, TEXTS)]
        )
        assert together == [generate(), ranking]
        server.wait_until_idle()


@pytest.mark.thorough
def test_a_mean_with_an_adapter_on_a_pipeline(tmp_path):
    folder = pooling.save_embedder(tmp_path, mode="mean")
    config = peft.LoraConfig(
        r=4, target_modules="all-linear", init_lora_weights=False, task_type="FEATURE_EXTRACTION"
    )
    adapted = peft.get_peft_model(transformers.AutoModel.from_pretrained(folder), config)
    adapted.save_pretrained(tmp_path / "adapter")
    flags = "--prefill", 0, "--pp-size", 2, "--lora-paths", f"a={tmp_path / 'adapter'}"
    with Server(folder, *EXACT, *flags) as server:
        plain, vectors = at_once(lambda model: server.client.embed(TEXTS, model=model), [None, "a"])
        assert np.abs(plain - pooling.reference_vectors(folder, TEXTS)).max() < TOLERANCE
        for text, vector in zip(TEXTS, vectors, strict=True):
            states = adapted(torch.tensor([server.client.tokenize(text)])).last_hidden_state
            assert np.abs(vector - states[0].mean(0).detach().numpy()).max() < TOLERANCE
        server.wait_until_idle()
