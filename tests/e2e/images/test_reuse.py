"""An image is decoded, sent, encoded and computed once, and nothing changes its answer."""

import io
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import psutil
import pytest
from PIL import Image

from splitserve import InvalidRequestError
from splitserve.client import image_url
from tests.support.prompts import answer
from tests.support.servers import Server, at_once, wait_until
from tests.support.vision import IMAGE, noise, save_seeing, user

SAMPLED = {"max_tokens": 6, "seed": 1, "ignore_eos": True}
PAGE = 16
PICTURE = noise(64, 64)  # This model takes it as it is, in 64 tokens.
QUESTION = user("a preamble of more than a page", PICTURE, "what is it?")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeing("qwen3_vl", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--poison-freed-pages") as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    return answer(server.client.generate(QUESTION, **SAMPLED))


def totals(server):
    names = "encoded_tokens", "pixel_bytes", "computed_tokens"
    counts = {name: sum(worker["totals"][name] for worker in server.workers()) for name in names}
    return counts | {"decoded": server.metric("splitserve_decoded_images_total")}


def ask_sixteen_questions(server, picture, send):
    questions = [user("look", picture, f"{letter} or not?") for letter in "bcdefghijklmnopq"]
    before = totals(server)
    replies = list(send(lambda question: server.client.generate(question, **SAMPLED), questions))
    added = {name: count - before[name] for name, count in totals(server).items()}
    tokens = server.client.tokenize(questions[0])
    image_end = tokens.index(IMAGE) + 64
    assert image_end % PAGE
    repeated = len(tokens) - image_end // PAGE * PAGE
    assert (added["decoded"], added["pixel_bytes"], added["encoded_tokens"]) == (1, 3 * 64 * 64, 64)
    assert added["computed_tokens"] == len(tokens) + 15 * repeated
    moved = sum(reply.finish.trace.transferred for reply in replies)
    return moved, len(tokens) + 15 * repeated - 16


@pytest.mark.parametrize("send", [map, at_once])
def test_sixteen_questions_on_one_image_do_its_work_once(server, send):
    moved, expected_moved = ask_sixteen_questions(
        server, noise(64, 64, seed=1 + (send is map)), send
    )
    assert moved == expected_moved
    server.wait_until_idle()


def test_two_images_of_one_size_share_only_the_text_before_them(server, expected):
    other = PICTURE.copy()
    other.putpixel((63, 63), (1, 2, 3))
    question = user("a preamble of more than a page", other, "what is it?")
    tokens = server.client.tokenize(question)
    assert tokens == server.client.tokenize(QUESTION)
    reply = server.client.generate(question, **SAMPLED)
    assert reply.finish.trace.cached == tokens.index(IMAGE) // PAGE * PAGE > 0
    assert answer(reply) != expected
    # The same ids with no image behind them are ordinary tokens.
    assert (
        server.client.generate(tokens, **SAMPLED).finish.trace.cached == reply.finish.trace.cached
    )


@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_dead_worker_costs_only_time(server, expected, role):
    server.wait_until_pages_move()
    prefill, victim = (psutil.Process(server.workers(name)[0]["pid"]) for name in ("prefill", role))
    prefill.suspend()
    with ThreadPoolExecutor() as threads:
        reply = threads.submit(server.client.generate, QUESTION, cache_salt=role, **SAMPLED)
        wait_until(lambda: server.pages("decode")["held"])
        victim.kill()
        if role == "decode":
            prefill.resume()
        assert answer(reply.result()) == expected


def test_colocated_in_small_chunks_and_from_a_tier_the_answer_is_the_same(
    folder, expected, tmp_path
):
    flags = ["--prefill", 0, "--chunked-prefill-size", 5, "--max-total-tokens", 128]
    flags += [
        "--enable-hierarchical-cache",
        "--hicache-storage",
        tmp_path,
        "--encoder-cache-size",
        0,
    ]
    with Server(folder, *flags) as server:
        assert answer(server.client.generate(QUESTION, **SAMPLED)) == expected
        for num_others, source in (1, "cached_host"), (6, "cached_storage"):
            for seed in range(num_others):
                server.client.generate(user(f"{seed}{source}", noise(64, 64, seed), "?"), **SAMPLED)
            reply = server.client.generate(QUESTION, **SAMPLED)
            assert getattr(reply.finish.trace, source) >= 64
            assert answer(reply) == expected


@pytest.mark.thorough
def test_a_split_server_fetches_each_format_and_loads_an_image_from_storage(
    folder, expected, tmp_path
):
    names = "a.png", "a.jpeg", "a.webp", "a.gif"
    for name in names:
        PICTURE.save(tmp_path / name)
    handler = partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as files:
        Thread(target=files.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{files.server_port}"
        flags = "--allowed-media-domains", host, "--max-total-tokens", 128
        flags += "--enable-hierarchical-cache", "--hicache-storage", tmp_path / "pages"
        with Server(folder, *flags) as server:

            def ask(url, **options):
                question = user("a preamble of more than a page", PICTURE, "what is it?")
                question[0]["content"][1]["image_url"]["url"] = url
                return server.client.generate(question, **SAMPLED, **options)

            assert answer(ask(f"http://{host}/a.png")) == expected
            for name in names:
                fetched = ask(f"http://{host}/{name}", cache_salt=name)
                assert fetched.finish.trace.transferred == fetched.finish.prompt_tokens - 1
                assert answer(fetched) == answer(ask(image_url(tmp_path / name)))
            reply = ask(f"http://{host}/a.png")
            assert reply.finish.trace.cached_storage >= 64
            assert answer(reply) == expected
        files.shutdown()


@pytest.mark.thorough
def test_a_fleet_that_follows_the_load_encodes_an_image_once(folder):
    with Server(folder, "--prefill", 2, placement=None) as server:
        for seed, send in enumerate((map, at_once)):
            ask_sixteen_questions(server, noise(64, 64, seed), send)
        assert server.workers("decode")[0]["totals"]["encoded_tokens"] == 0


@pytest.mark.thorough
def test_language_only_keeps_the_answers_to_text(server, folder):
    with Server(folder, "--language-only", "--prefill", 0) as blind:
        assert answer(blind.client.generate("a", **SAMPLED)) == answer(
            server.client.generate("a", **SAMPLED)
        )
        with pytest.raises(InvalidRequestError, match="--language-only"):
            blind.client.generate(QUESTION)


def test_several_large_photos_at_once_wait_for_their_memory(server):
    photos = [io.BytesIO() for _ in range(6)]
    for seed, photo in enumerate(photos):
        Image.new("RGB", (4000, 3000), seed).save(photo, "JPEG", comment=str(seed))
    questions = [user(photo.getvalue(), "?") for photo in photos]
    replies = at_once(lambda question: server.client.generate(question, **SAMPLED), questions)
    assert all(reply.finish.trace.image_tokens for reply in replies)
