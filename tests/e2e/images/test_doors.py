"""Every way to send an image gives the same answer, with the clients that people use."""

import base64
import json
import subprocess

import anthropic
import openai
import pytest
from playwright.sync_api import expect

import splitserve as sgl
from splitserve.client import image_url
from tests.e2e.test_console import opened, send
from tests.support.servers import COMMAND, Server
from tests.support.vision import noise, save_seeing, user

GREEDY = {"max_tokens": 12, "temperature": 0}
PICTURE = noise(70, 41)
URL = image_url(PICTURE)
BASE64 = URL.partition(",")[2]
MESSAGES = user(PICTURE, "what?")
RENDERED = "user:<image>what?;assistant:"
NUM_IMAGE_TOKENS = 5 * 16
BLOCK = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": BASE64}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_seeing("idefics3", tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def server(folder):
    with Server(folder, "--max-images", 3, "--escape-special-tokens") as server:
        yield server


@pytest.fixture(scope="module")
def expected(server):
    reply = server.client.generate(MESSAGES, **GREEDY)
    assert reply.text != server.client.generate(user(noise(70, 41, 1), "what?"), **GREEDY).text
    return reply


@pytest.fixture(scope="module")
def as_text(server):
    """The reply to `RENDERED`, which begins with a space that the template does not write."""
    reply = server.client.generate(RENDERED, image_data=URL, **GREEDY)
    assert reply.finish.trace.image_tokens == NUM_IMAGE_TOKENS
    return reply


@pytest.fixture
def file(tmp_path):
    PICTURE.save(tmp_path / "a picture.png")
    return tmp_path / "a picture.png"


def test_chat_completions(server, expected):
    reply = server.openai.chat.completions.create(model="default", messages=MESSAGES, n=2, **GREEDY)
    assert [choice.message.content for choice in reply.choices] == [expected.text] * 2
    assert reply.usage.prompt_tokens_details.image_tokens == NUM_IMAGE_TOKENS
    assert reply.trace["image_tokens"] == NUM_IMAGE_TOKENS
    counted = server.http.post("/tokenize", json={"messages": MESSAGES}).json()["count"]
    assert counted == reply.usage.prompt_tokens
    assert server.client.generate(MESSAGES, regex="yes|no").text in ("yes", "no")


def test_responses(server, expected):
    def create(items):
        return server.openai.responses.create(
            model="default", input=items, max_output_tokens=12, temperature=0
        )

    image = {"type": "input_image", "image_url": URL, "detail": "auto"}
    question = {"role": "user", "content": [image, {"type": "input_text", "text": "what?"}]}
    assert create([question]).output_text == expected.text
    call = {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"}
    output = {"type": "function_call_output", "call_id": "1", "output": [image]}
    history = [{"role": "user", "content": "a"}, call]
    assert create([*history, output]).trace["image_tokens"] == NUM_IMAGE_TOKENS
    with pytest.raises(openai.BadRequestError, match=r"input\.2\.output\.0: is not a PNG"):
        create([*history, output | {"output": [image | {"image_url": "data:;base64,AAAA"}]}])


def test_anthropics_messages(server, expected):
    with anthropic.Anthropic(base_url=server.url, api_key="none") as client:

        def create(messages):
            return client.messages.create(
                model="default", messages=messages, max_tokens=12, extra_body={"temperature": 0}
            )

        messages = [{"role": "user", "content": [BLOCK, {"type": "text", "text": "what?"}]}]
        assert create(messages).content[0].text == expected.text
        counted = client.messages.count_tokens(model="default", messages=messages)
        assert counted.input_tokens == expected.finish.prompt_tokens

        def with_result(block):
            call = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
            result = {
                "type": "tool_result",
                "tool_use_id": "1",
                "content": [block],
                "is_error": True,
            }
            turns = ("user", "a"), ("assistant", [call]), ("user", [result])
            return [{"role": role, "content": content} for role, content in turns]

        assert create(with_result(BLOCK)).trace["image_tokens"] == NUM_IMAGE_TOKENS
        cut_short = BLOCK | {"source": BLOCK["source"] | {"data": BASE64[:400]}}
        with pytest.raises(
            anthropic.BadRequestError, match=r"messages\.2\.content\.0\.content\.0: is a damaged"
        ):
            create(with_result(cut_short))


def test_generate_and_a_prompt_of_text(server, as_text, file):
    def generate(**body):
        params = {"max_new_tokens": 12, "temperature": 0}
        return server.http.post("/generate", json={"sampling_params": params, **body}).json()

    ids = list(as_text.token_ids)
    assert generate(text=RENDERED, image_data=BASE64)["output_ids"] == ids
    replies = generate(text=[RENDERED, "a", RENDERED], image_data=[[URL], None, {"url": URL}])
    assert [reply["output_ids"] == ids for reply in replies] == [True, False, True]
    assert "<image> once for each" in generate(text="a", image_data=URL)["error"]["message"]
    assert generate(text=RENDERED, image_data=str(file))["error"]["param"] == "image_data"
    for image in file, str(file), file.read_bytes(), PICTURE, BASE64, [URL]:
        assert server.client.generate(RENDERED, image_data=image, **GREEDY).text == as_text.text


@sgl.function
def describe(s, image):
    s += sgl.user(sgl.image(image) + "what?")
    s += sgl.assistant(sgl.gen("answer", **GREEDY))
    forks = s.fork(2)
    for fork, seed in zip(forks, (3, 4), strict=True):
        fork += sgl.user(sgl.image(noise(9, 90, seed)) + "and this?")
        fork += sgl.assistant(sgl.gen("other", **GREEDY))
    return [fork["other"] for fork in forks]


def test_programs(server, expected, file):
    with sgl.RuntimeEndpoint(server.url) as backend:
        state = describe.run(file, backend=backend)
        assert state["answer"] == expected.text
        assert len(set(state.ret_value)) == 2
    backend = sgl.OpenAI("default", base_url=f"{server.url}/v1", api_key="none")
    assert describe.run(file, backend=backend)["answer"] == expected.text


@pytest.mark.thorough
def test_the_engine(folder, expected, as_text, file):
    with sgl.Engine(folder) as engine:
        assert engine.chat(MESSAGES, **GREEDY).text == expected.text
        replies = engine.generate([RENDERED] * 2, image_data=[noise(9, 9), file], **GREEDY)
        assert [reply.text == as_text.text for reply in replies] == [False, True]


def test_a_batch_file_and_the_terminal(server, expected, file, tmp_path):
    line = {
        "custom_id": "a",
        "url": "/v1/chat/completions",
        "body": {"messages": MESSAGES, **GREEDY},
    }
    (tmp_path / "in").write_text(json.dumps(line))
    subprocess.run([*COMMAND, "batch", "in", "out", "--url", server.url], cwd=tmp_path, check=True)
    (choice,) = json.loads((tmp_path / "out").read_text())["response"]["body"]["choices"]
    assert choice["message"]["content"] == expected.text

    command = [*COMMAND, "chat", f"--url={server.url}", "--temperature=0", "--max-tokens=12"]
    typed = f"/image missing.png\n/image '{file}'\nwhat?\n"
    done = subprocess.run(command, input=typed.encode(), capture_output=True)
    assert done.stdout.decode() == f"{expected.text}\n"
    assert b"cannot read the image missing.png" in done.stderr


def test_the_console(server, expected, file):
    with opened(server.url) as page:
        page.get_by_label("Images").set_input_files(file)
        send(page, "what?")
        expect(page.locator(".trace")).to_contain_text(f"Images: {NUM_IMAGE_TOKENS} tokens")
        expect(page.get_by_alt_text(file.name)).to_be_visible()
        assert page.locator(".answer").text_content() == expected.text


def test_a_typed_image_token_or_mark_stays_text(server):
    typed = f"<image> <image {'0' * 32}>"
    reply = server.client.generate(user(typed, PICTURE, typed), **GREEDY)
    assert reply.finish.trace.image_tokens == NUM_IMAGE_TOKENS
    assert server.client.detokenize(server.client.tokenize(user(typed, PICTURE))).count(typed) == 1


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"messages": user(*[PICTURE] * 4)}, "messages.0.content.3", "--max-images is 3"),
        (
            {"messages": user("a", base64.b64decode(BASE64)[:-99])},
            "messages.0.content.1",
            "damaged",
        ),
        ({"messages": [MESSAGES[0] | {"role": "assistant"}]}, "messages.0", "cannot have an image"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}]}]},
            "messages.0.content",
            "input_audio",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "video_url"}]}]},
            "messages.0.content",
            "video_url",
        ),
        (
            {"messages": MESSAGES, "truncate_prompt_tokens": 26},
            "truncate_prompt_tokens",
            "cut an image",
        ),
        ({"messages": user(*[PICTURE] * 3, "a b " * 40)}, "messages", "maximum context length"),
    ],
)
def test_what_is_refused(server, fields, param, words):
    reply = server.http.post("/v1/chat/completions", json=fields)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)
    assert words in reply.json()["error"]["message"]
