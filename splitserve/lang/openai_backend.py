"""The back end that runs programs on any server that speaks OpenAI's API."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import regex

from splitserve.common import transcript
from splitserve.common.image_marks import IMAGE_MARK
from splitserve.common.transcript import Turns
from splitserve.errors import (
    InvalidRequestError,
    SplitserveError,
    UnavailableError,
    from_http_status,
)
from splitserve.lang.backend import Backend, Call, Progress, Result, Session
from splitserve.lang.expressions import Gen, Select
from splitserve.lang.speculation import Speculation, can_speculate
from splitserve.request import shared_length

# OpenAI's own options. The others are sent as vLLM, SGLang and splitserve name them.
_STANDARD = {
    "max_tokens", "n", "stop", "temperature", "top_p", "frequency_penalty", "presence_penalty",
    "seed", "response_format",
}  # fmt: skip
# Options that ask for nothing are not sent, as a server may not know them.
_NEUTRAL = {
    "top_k": -1, "min_p": 0, "repetition_penalty": 1, "ignore_eos": False, "min_tokens": 0,
    "stop": [], "stop_regex": [], "stop_token_ids": [], "return_logprob": False,
    "logprob_start_len": -1, "top_logprobs_num": 0, "return_text_in_logprobs": False,
}  # fmt: skip
_STOPPED: dict[str, Any] = {"finish_reason": {"type": "stop"}}


class OpenAI(Backend):
    """An OpenAI-compatible server.

    A program with roles uses chat completions, and one without uses completions.
    """

    def __init__(self, model_name: str, is_chat_model: bool | None = None, **client: Any) -> None:
        """Make a client. `client` has the keywords of `openai.OpenAI`, such as `base_url`."""
        try:
            import openai
        except ImportError:
            raise ImportError("this back end needs: pip install 'splitserve[openai]'") from None
        self._openai = openai
        self._client = openai.OpenAI(**client)
        self._model = model_name
        self._is_chat_model = is_chat_model

    def run(self, calls: list[Call], session: Session) -> Iterator[tuple[int, Progress | Result]]:
        (call,) = calls
        if call.forked:  # Branches that shared one surplus text would not be separate samples.
            call = replace(call, memory=None)
        with self._errors():
            if session.images_in(call.turns) and not self._is_chat(call.turns):
                raise InvalidRequestError("image: this API takes one only within a user's message")
            if isinstance(call.step, Select):
                result = self._select(call.turns, call.step, session.model or self._model)
                yield 0, replace(result, memory=call.memory)
            else:
                for event in self._generate_or_reuse(call, call.step, session):
                    yield 0, event

    def render(self, turns: Turns) -> str:
        """Render turns with a plain template, since the server's own cannot be seen."""
        closed = (f"{role.upper()}:{text}\n" if role else text for role, text in turns[:-1])
        role, text = turns[-1]
        return "".join(closed) + (f"{role.upper()}:{text}" if role else text)

    def _is_chat(self, turns: Turns) -> bool:
        return len(turns) > 1 if self._is_chat_model is None else self._is_chat_model

    def _generate(self, turns: Turns, step: Gen, session: Session) -> Iterator[Progress | Result]:
        """Run a `gen` as one streamed request."""
        options = dict(step.options)
        count = options.get("n", 1)
        texts = [""] * count
        thoughts = [""] * count
        meta_infos: list[dict[str, Any]] = [{} for _ in range(count)]
        with self._stream(turns, options, session) as chunks:
            for chunk in chunks:
                if session.cancelled.is_set():
                    raise SplitserveError("the program was cancelled")
                for choice in chunk.choices:
                    piece = choice.delta.content if hasattr(choice, "delta") else choice.text
                    texts[choice.index] += piece or ""
                    thoughts[choice.index] += _thought_in(choice)
                    if choice.finish_reason:
                        meta_infos[choice.index]["finish_reason"] = {"type": choice.finish_reason}
                    if piece and choice.index == 0:
                        yield Progress(piece)
                if usage := chunk.usage:
                    counts = {"prompt_tokens", "completion_tokens"}
                    meta_infos = [
                        meta_info | usage.model_dump(include=counts) for meta_info in meta_infos
                    ]
        for text, meta_info in zip(texts, meta_infos, strict=True):
            _check_reply(text, meta_info, options)
        yield Result(texts, meta_infos, thoughts=thoughts)

    def _stream(self, turns: Turns, options: dict[str, Any], session: Session) -> Any:
        """Send a request, and return its stream of chunks."""
        options = {name: value for name, value in options.items() if _NEUTRAL.get(name) != value}
        if options.get("return_logprob"):
            raise InvalidRequestError(
                "return_logprob: needs a splitserve back end", "return_logprob"
            )
        is_chat = self._is_chat(turns)
        prompt: dict[str, Any] = {"prompt": self.render(turns)}
        if is_chat:
            prompt = {"messages": [_with_images(message, session) for message in _messages(turns)]}
            if turns[-1].role and turns[-1].text:
                options |= {"continue_final_message": True, "add_generation_prompt": False}
            if schema := options.pop("json_schema", None):
                named = {"name": "reply", "schema": json.loads(schema)}
                options["response_format"] = {"type": "json_schema", "json_schema": named}
        if session.cache_salt is not None:
            options["cache_salt"] = session.cache_salt
        return self._create(
            is_chat=is_chat,
            model=session.model or self._model,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={name: options[name] for name in options.keys() - _STANDARD},
            **{name: options[name] for name in options.keys() & _STANDARD},
            **prompt,
        )

    def _create(self, *, is_chat: bool, **body: Any) -> Any:
        """Request a completion or a chat completion, from a URL with or without /v1.

        Some servers have their API at the root, so /v1 is added only once that has given a 404.
        """

        def send(client: Any) -> Any:
            return (client.chat.completions if is_chat else client.completions).create(**body)

        client = self._client
        try:
            return send(client)
        except self._openai.NotFoundError:
            if client.base_url.path != "/":
                raise
        client = client.with_options(base_url=client.base_url.join("v1"))
        reply = send(client)
        self._client = client
        return reply

    def _generate_or_reuse(
        self, call: Call, step: Gen, session: Session
    ) -> Iterator[Progress | Result]:
        """Run a `gen`.

        With `num_api_spec_tokens`, first try to take its value from the text that an earlier call
        generated past its stop string.
        """
        memory = call.memory
        if session.num_api_spec_tokens and can_speculate(step) and not step.separates_reasoning:
            value = memory.reuse(call.turns, step) if memory else None
            if value is not None:
                meta_info = _STOPPED | {"speculated": True}
                yield Result(values=[value], meta_infos=[meta_info], memory=memory)
                return
            if step.options.get("stop"):
                memory, result = self._speculate(call, step, session)
                if result:
                    yield result
                    return
        for event in self._generate(call.turns, step, session):
            yield replace(event, memory=memory) if isinstance(event, Result) else event

    def _speculate(
        self, call: Call, step: Gen, session: Session
    ) -> tuple[Speculation, Result | None]:
        """Run a call without its stop strings, so that later calls can reuse the extra text.

        Return that text, and the call's own result if it can be cut from the text, or else None.
        """
        max_tokens = max(session.num_api_spec_tokens or 0, step.options["max_tokens"])
        options = {name: value for name, value in step.options.items() if name != "stop"}
        # Few chat servers can continue a partial reply. So first ask for a whole reply, and hope
        # that it begins with the text that the program has.
        turns = call.turns
        tried_whole_reply = call.memory and call.memory.turns[:-1] == turns[:-1]
        if self._is_chat(turns) and turns[-1].role and not tried_whole_reply:
            turns = (*turns[:-1], turns[-1]._replace(text=""))
        unstopped = Gen(name=None, options=options | {"max_tokens": max_tokens})
        *_, result = self._generate(turns, unstopped, session)
        assert isinstance(result, Result)
        text = result.values[0]
        meta_info = result.meta_infos[0]
        num_tokens = max(1, meta_info.get("completion_tokens", max_tokens))
        memory = Speculation(
            turns=transcript.with_text(turns, text),
            step=step,
            characters_per_token=len(text) / num_tokens,
            complete=meta_info["finish_reason"]["type"] == "stop",
        )
        value = memory.reuse(call.turns, step)
        if value is not None:
            return memory, Result(values=[value], meta_infos=[meta_info | _STOPPED], memory=memory)
        if turns == call.turns and max_tokens == step.options["max_tokens"]:
            # The request was the call's own, except for stop strings that it never met.
            return memory, replace(result, memory=memory)
        return memory, None

    def _select(self, turns: Turns, step: Select, model: str) -> Result:
        """Run a `select` by asking for the logprobs of the text with each choice."""
        if self._is_chat(turns):
            message = "select: a chat API gives no logprobs of a prompt: use a splitserve back end"
            raise InvalidRequestError(message, "choices")
        text = self.render(turns)
        context, *wholes = self._score(model, [text, *(text + choice for choice in step.choices)])
        # A choice's tokens begin where the text with the choice first differs from that without.
        scored = [whole[shared_length(_texts(context), _texts(whole)) :] for whole in wholes]
        alone = []
        if step.method.needs_unconditional:
            bare = self._score(model, ["".join(_texts(tokens)) for tokens in scored])
            for bare_tokens, tokens in zip(bare, scored, strict=True):
                alone.append(bare_tokens[-len(tokens) :])  # A BOS token may come before them.
        best, meta_info = step.method.decide(scored, alone)
        return Result(values=[step.choices[best]], meta_infos=[meta_info])

    def _score(self, model: str, prompts: list[str]) -> list[list[list[Any]]]:
        """Return each prompt's scored tokens, as [logprob, id, text]. The id is always None."""
        reply = self._create(
            is_chat=False, model=model, prompt=prompts, max_tokens=0, echo=True, logprobs=0
        )
        scored = []
        for choice in sorted(reply.choices, key=lambda choice: choice.index):
            logprobs = choice.logprobs
            if not logprobs or not logprobs.tokens or not logprobs.token_logprobs:
                raise InvalidRequestError("select: this server gives no logprobs of a prompt")
            pairs = zip(logprobs.token_logprobs, logprobs.tokens, strict=True)
            scored.append([[logprob, None, token] for logprob, token in pairs])
        return scored

    @contextmanager
    def _errors(self) -> Iterator[None]:
        """Turn the openai package's errors into ours."""
        try:
            yield
        except self._openai.APIStatusError as error:
            raise from_http_status(error.status_code, error.message) from error
        except self._openai.APIConnectionError as error:
            raise UnavailableError(f"cannot reach {self._client.base_url}") from error
        except self._openai.APIError as error:
            raise SplitserveError(error.message) from error


def _thought_in(choice: Any) -> str:
    """Return the reasoning in a streamed choice. Servers have two names for it."""
    delta = getattr(choice, "delta", None)
    return str(getattr(delta, "reasoning_content", "") or getattr(delta, "reasoning", "") or "")


def _texts(tokens: list[list[Any]]) -> list[str]:
    return [text for _, _, text in tokens]


def _messages(turns: Turns) -> list[dict[str, str]]:
    """Convert turns to chat messages. A program with no roles becomes one user message."""
    if len(turns) == 1:
        return [{"role": "user", "content": turns[0].text}]
    if turns[-1].role != "assistant" or any(text.strip() for role, text in turns if not role):
        raise InvalidRequestError("a chat API needs all text in roles, and gen in the assistant's")
    return transcript.messages(turns if turns[-1].text else turns[:-1])


def _with_images(message: dict[str, str], session: Session) -> dict[str, Any]:
    """Return a message with its content as parts, if it has an image."""
    parts = [
        {"type": "image_url", "image_url": {"url": session.image_urls[piece]}}
        if piece in session.image_urls
        else {"type": "text", "text": piece}
        for piece in filter(None, re.split(f"({IMAGE_MARK.pattern})", message["content"]))
    ]
    return {**message, "content": parts} if any("image_url" in part for part in parts) else message


def _check_reply(text: str, meta_info: dict[str, Any], options: dict[str, Any]) -> None:
    """Raise unless a reply is finished and fits its constraint, which some servers ignore."""
    if "finish_reason" not in meta_info:
        raise UnavailableError("the server's reply broke off")
    has_stops = any(options.get(name) for name in ("stop", "stop_regex", "stop_token_ids"))
    # A limit or a stop may have cut the text short, even inside a character.
    whole = meta_info["finish_reason"]["type"] == "stop" and not has_stops
    start = text if whole else text.rstrip("\ufffd")
    try:
        if "json_schema" in options and whole:
            json.loads(text)
        elif "regex" in options and not regex.fullmatch(options["regex"], start, partial=not whole):
            raise ValueError
    except ValueError:
        field = "regex" if "regex" in options else "json_schema"
        message = f"{field}: this server does not enforce it, and wrote {text!r:.200}"
        raise InvalidRequestError(message, field) from None
    except regex.error:  # The server's dialect may have what Python's lacks.
        return
