"""The back end for any server that speaks OpenAI's API."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import regex

from splitserve.common import transcript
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
        if call.forked:  # With one tail for all, the branches would not be samples of their own.
            call = replace(call, memory=None)
        with self._errors():
            if isinstance(call.step, Select):
                yield (
                    0,
                    replace(
                        self._select(call.turns, call.step, session.model or self._model),
                        memory=call.memory,
                    ),
                )
            else:
                yield from ((0, each) for each in self._answer(call, call.step, session))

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
                    raise SplitserveError("the program was cancelled")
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
            model=session.model or self._model,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={name: options[name] for name in options.keys() - _STANDARD},
            **{name: options[name] for name in options.keys() & _STANDARD},
            **prompt,
        )

    def _answer(self, call: Call, step: Gen, session: Session) -> Iterator[Progress | Result]:
        """From what an earlier call wrote past its stop, or else by writing past this one's."""
        memory = call.memory
        if session.speculated_tokens and can_speculate(step):
            if memory and (value := memory.reuse(call.turns, step)) is not None:
                yield Result([value], [_STOPPED | {"speculated": True}], memory)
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
        most = max(session.speculated_tokens or 0, step.options["max_tokens"])
        options = {name: own for name, own in step.options.items() if name != "stop"}
        # Few chat servers continue a reply, so it is begun anew in the hope that it begins alike.
        turns = call.turns
        tried = call.memory and call.memory.turns[:-1] == turns[:-1]
        if self._is_chat(turns) and turns[-1].role and not tried:
            turns = (*turns[:-1], turns[-1]._replace(text=""))
        *_, written = self._generate(turns, Gen(None, options | {"max_tokens": most}), session)
        assert isinstance(written, Result)
        text, meta = written.values[0], written.metas[0]
        density = len(text) / max(1, meta.get("completion_tokens", most))
        complete = meta["finish_reason"]["type"] == "stop"
        memory = Speculation(transcript.with_text(turns, text), step, density, complete)
        if (value := memory.reuse(call.turns, step)) is not None:
            return memory, Result([value], [meta | _STOPPED], memory)
        as_asked = turns == call.turns and most == step.options["max_tokens"]  # It met no stop.
        return memory, replace(written, memory=memory) if as_asked else None

    def _select(self, turns: Turns, step: Select, model: str) -> Result:
        if self._is_chat(turns):
            message = "select: a chat API gives no logprobs of a prompt: use a splitserve back end"
            raise InvalidRequestError(message, "choices")
        text = self.render(turns)
        context, *wholes = self._score(model, [text, *(text + choice for choice in step.choices)])
        starts = [shared_length([t[2] for t in context], [t[2] for t in each]) for each in wholes]
        scored = [whole[start:] for whole, start in zip(wholes, starts, strict=True)]
        alone = []
        if step.method.needs_unconditional:
            bare = self._score(model, ["".join(token[2] for token in each) for each in scored])
            alone = [own[-len(each) :] for own, each in zip(bare, scored, strict=True)]
        best, meta = step.method.decide(scored, alone)
        return Result([step.choices[best]], [meta])

    def _score(self, model: str, prompts: list[str]) -> list[list[list[Any]]]:
        reply = self._client.completions.create(
            model=model, prompt=prompts, max_tokens=0, echo=True, logprobs=0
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
    stops = any(map(options.get, ("stop", "stop_regex", "stop_token_ids")))
    whole = meta["finish_reason"]["type"] == "stop" and not stops  # or it may have been cut short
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
