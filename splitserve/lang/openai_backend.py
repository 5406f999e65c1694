"""The back end for any server that speaks OpenAI's API."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from splitserve import transcript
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
from splitserve.transcript import Turns

# OpenAI's own options. The others are sent as vLLM, SGLang and splitserve name them.
_STANDARD = {
    "max_tokens", "n", "stop", "temperature", "top_p", "frequency_penalty", "presence_penalty",
    "seed", "response_format",
}  # fmt: skip
_NEUTRAL = {"top_k": -1, "min_p": 0, "ignore_eos": False, "min_tokens": 0, "return_logprob": False}
_STOPPED: dict[str, Any] = {"finish_reason": {"type": "stop"}}


class OpenAI(Backend):
    """A program with roles uses chat completions, and one without uses completions."""

    def __init__(self, model_name: str, is_chat_model: bool | None = None, **client: Any) -> None:
        """`client` is for `openai.OpenAI`: `base_url`, `api_key` and so on."""
        try:
            import openai
        except ImportError:
            raise ImportError("this back end needs: pip install 'splitserve[openai]'") from None
        self._openai, self._client = openai, openai.OpenAI(**client)
        self._model, self._is_chat_model = model_name, is_chat_model

    def run(self, calls: list[Call], session: Session) -> Iterator[tuple[int, Progress | Result]]:
        (call,) = calls
        with self._errors():
            if isinstance(call.step, Select):
                yield 0, replace(self._select(call.turns, call.step), memory=call.memory)
            elif result := self._speculated(call, call.step, session):
                yield 0, result
            else:
                yield from ((0, each) for each in self._generate(call.turns, call.step, session))

    def render(self, turns: Turns) -> str:
        """The server's own template cannot be seen, so this is a plain one."""
        closed = (f"{role.upper()}:{text}\n" if role else text for role, text in turns[:-1])
        role, text = turns[-1]
        return "".join(closed) + (f"{role.upper()}:{text}" if role else text)

    def _is_chat(self, turns: Turns) -> bool:
        return len(turns) > 1 if self._is_chat_model is None else self._is_chat_model

    def _generate(self, turns: Turns, step: Gen, session: Session) -> Iterator[Progress | Result]:
        options, count = dict(step.options), step.options.get("n", 1)
        texts, metas = [""] * count, [dict[str, Any]() for _ in range(count)]
        with self._stream(turns, options, session) as chunks:
            for chunk in chunks:
                if session.cancelled.is_set():
                    return
                for choice in chunk.choices:
                    piece = choice.delta.content if hasattr(choice, "delta") else choice.text
                    texts[choice.index] += piece or ""
                    if choice.finish_reason:
                        metas[choice.index]["finish_reason"] = {"type": choice.finish_reason}
                    if piece and not choice.index:
                        yield Progress(piece)
                if usage := chunk.usage:
                    counts = {"prompt_tokens", "completion_tokens"}
                    metas = [meta | usage.model_dump(include=counts) for meta in metas]
        for text, meta in zip(texts, metas, strict=True):
            _check(text, meta, options)
        yield Result(texts, metas)

    def _stream(self, turns: Turns, options: dict[str, Any], session: Session) -> Any:
        options = {name: own for name, own in options.items() if _NEUTRAL.get(name) != own}
        if options.get("return_logprob"):
            raise InvalidRequestError(
                "return_logprob: needs a splitserve back end", "return_logprob"
            )
        create: Any = self._client.completions.create
        prompt: dict[str, Any] = {"prompt": self.render(turns)}
        if self._is_chat(turns):
            create, prompt = self._client.chat.completions.create, {"messages": _messages(turns)}
            if turns[-1].role and turns[-1].text:
                options |= {"continue_final_message": True, "add_generation_prompt": False}
            if schema := options.pop("json_schema", None):
                named = {"name": "reply", "schema": json.loads(schema)}
                options["response_format"] = {"type": "json_schema", "json_schema": named}
        if session.cache_salt is not None:
            options["cache_salt"] = session.cache_salt
        return create(
            model=self._model,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={name: options[name] for name in options.keys() - _STANDARD},
            **{name: options[name] for name in options.keys() & _STANDARD},
            **prompt,
        )

    def _speculated(self, call: Call, step: Gen, session: Session) -> Result | None:
        """From what an earlier call wrote past its stop, or else by writing past this one's."""
        if not session.speculated_tokens or not can_speculate(step):
            return None
        if call.memory and (value := call.memory.reuse(call.turns, step)) is not None:
            return Result([value], [_STOPPED | {"speculated": True}], call.memory)
        if not step.options.get("stop"):
            return None
        most = max(session.speculated_tokens, step.options["max_tokens"])
        options = {name: own for name, own in step.options.items() if name != "stop"}
        # Few chat servers continue a reply, so it is begun anew in the hope that it begins alike.
        turns = call.turns
        if self._is_chat(turns) and turns[-1].role and not call.memory:
            turns = (*turns[:-1], turns[-1]._replace(text=""))
        for event in self._generate(turns, Gen(None, options | {"max_tokens": most}), session):
            if isinstance(event, Result):
                text, meta = event.values[0], event.metas[0]
                density = len(text) / max(1, meta.get("completion_tokens", most))
                complete = meta["finish_reason"]["type"] == "stop"
                memory = Speculation(transcript.with_text(turns, text), step, density, complete)
                if (value := memory.reuse(call.turns, step)) is not None:
                    return Result([value], [meta | _STOPPED], memory)
        return None

    def _select(self, turns: Turns, step: Select) -> Result:
        if self._is_chat(turns):
            message = "select: a chat API gives no logprobs of a prompt: use a splitserve back end"
            raise InvalidRequestError(message, "choices")
        text = self.render(turns)
        context, *wholes = self._score([text, *(text + choice for choice in step.choices)])
        starts = [shared_length([t[2] for t in context], [t[2] for t in each]) for each in wholes]
        scored = [whole[start:] for whole, start in zip(wholes, starts, strict=True)]
        alone = []
        if step.method.needs_unconditional:
            bare = self._score(["".join(token[2] for token in each) for each in scored])
            alone = [own[-len(each) :] for own, each in zip(bare, scored, strict=True)]
        best, meta = step.method.decide(scored, alone)
        return Result([step.choices[best]], [meta])

    def _score(self, prompts: list[str]) -> list[list[list[Any]]]:
        reply = self._client.completions.create(
            model=self._model, prompt=prompts, max_tokens=0, echo=True, logprobs=0
        )
        scored = []
        for choice in sorted(reply.choices, key=lambda choice: choice.index):
            if not (own := choice.logprobs) or not own.tokens or not own.token_logprobs:
                raise InvalidRequestError("select: this server gives no logprobs of a prompt")
            pairs = zip(own.token_logprobs, own.tokens, strict=True)
            scored.append([[logprob, None, token] for logprob, token in pairs])
        return scored

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except self._openai.APIStatusError as error:
            raise from_http_status(error.status_code, error.message) from error
        except self._openai.APIConnectionError as error:
            raise UnavailableError(f"cannot reach {self._client.base_url}") from error
        except self._openai.APIError as error:
            raise SplitserveError(error.message) from error


def _messages(turns: Turns) -> list[dict[str, str]]:
    if len(turns) == 1:
        return [{"role": "user", "content": turns[0].text}]
    if turns[-1].role != "assistant" or any(text.strip() for role, text in turns if not role):
        raise InvalidRequestError("a chat API needs all text in roles, and gen in the assistant's")
    return transcript.messages(turns if turns[-1].text else turns[:-1])


def _check(text: str, meta: dict[str, Any], options: dict[str, Any]) -> None:
    """Some servers ignore a field that they do not know."""
    if "finish_reason" not in meta:
        raise UnavailableError("the server's reply broke off")
    if meta["finish_reason"]["type"] != "stop":
        return
    try:
        if "json_schema" in options:
            json.loads(text)
        elif "regex" in options and not re.fullmatch(options["regex"], text):
            raise ValueError
    except ValueError:
        field = "regex" if "regex" in options else "json_schema"
        message = f"{field}: this server does not enforce it, and wrote {text!r:.200}"
        raise InvalidRequestError(message, field) from None
    except re.error:  # The server's dialect may have what Python's lacks.
        return
