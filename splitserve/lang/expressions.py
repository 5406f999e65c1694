"""The expressions that a program adds to its state: text, roles, and calls of the model."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias, TypedDict

from splitserve.client.images import Image, image_url
from splitserve.common.image_marks import image_mark
from splitserve.lang.choices import ChoiceMethod, token_length_normalized

# A number ends with the space or the newline that the model would write after it.
_PATTERNS = {
    "int": r"[-+]?[0-9]+[ \n]*",
    "float": r"[-+]?[0-9]*\.?[0-9]+[ \n]*",
    "bool": "(True|False)",
    "str": r'"[^"\\\n]*"',
}


class SamplingOptions(TypedDict, total=False):
    """The options of one `gen`, or of a whole run. None means that an option is absent."""

    max_tokens: int | None
    max_new_tokens: int | None  # another name for max_tokens
    min_tokens: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    stop_regex: str | Sequence[str] | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    frequency_penalty: float | None
    presence_penalty: float | None
    repetition_penalty: float | None
    ignore_eos: bool | None
    seed: int | None
    return_logprob: bool | None
    logprob_start_len: int | None
    top_logprobs_num: int | None
    return_text_in_logprobs: bool | None


@dataclass(frozen=True)
class Gen:
    """A call that generates text, and stores it in the variable `name`."""

    name: str | None
    options: Mapping[str, Any]  # sampling options, and perhaps `regex` or `json_schema`
    dtype: str | None = None
    separates_reasoning: bool = False

    @property
    def thought_name(self) -> str | None:
        """The variable that takes the model's reasoning, if there is one."""
        if self.name is None or not self.separates_reasoning:
            return None
        return f"{self.name}_reasoning_content"


@dataclass(frozen=True)
class Select:
    """A call that picks one of some strings, and stores it in the variable `name`."""

    name: str | None
    choices: tuple[str, ...]
    method: ChoiceMethod


@dataclass(frozen=True)
class RoleEdge:
    """The beginning or the end of a chat message."""

    role: str
    begins: bool


@dataclass(frozen=True)
class Picture:
    """An image, and the text that stands for it in the program."""

    mark: str
    url: str = field(repr=False)


Part: TypeAlias = str | Picture | RoleEdge | Gen | Select


@dataclass(frozen=True)
class Expr:
    """A sequence of parts, which `+` joins with text or with other expressions."""

    parts: tuple[Part, ...] = ()

    def __add__(self, other: "Expr | str") -> "Expr":
        return Expr(self.parts + parts_of(other))

    def __radd__(self, other: str) -> "Expr":
        return Expr(parts_of(other) + self.parts)

    def __format__(self, spec: str) -> NoReturn:
        raise TypeError("an expression cannot go into an f-string: join it to the text with +")


def parts_of(value: object) -> tuple[Part, ...]:
    """Return the parts of an expression, or text as a single part."""
    if isinstance(value, Expr):
        return value.parts
    if isinstance(value, str):
        return (value,)
    raise TypeError(f"a program takes text and expressions, not {type(value).__name__}")


def normalize_options(raw: Mapping[str, Any]) -> dict[str, Any]:
    """Return the sampling options that are not None, and refuse unknown ones.

    `max_new_tokens` becomes `max_tokens`, and `stop` and `stop_regex` become lists.
    """
    for name in raw:
        if name not in SamplingOptions.__annotations__:
            raise TypeError(f"{name!r} is not a sampling option")
    options = {name: value for name, value in raw.items() if value is not None}
    if "max_new_tokens" in options:
        options.setdefault("max_tokens", options.pop("max_new_tokens"))
    for name in options.keys() & {"stop", "stop_regex"}:
        options[name] = [options[name]] if isinstance(options[name], str) else list(options[name])
    return options


def gen(
    name: str | None = None,
    max_tokens: int | None = None,
    *,
    regex: str | None = None,
    json_schema: Any = None,
    schema: Any = None,
    dtype: type | str | None = None,
    choices: Sequence[str] | None = None,
    choices_method: ChoiceMethod | None = None,
    **options: Any,
) -> Expr:
    """Generate text, and store it in the variable `name`.

    At most one of `regex`, `json_schema`, `schema`, `dtype` and `choices` constrains the text. A
    schema is a dict, its JSON, or a pydantic model. `options` are `SamplingOptions`.
    """
    constraints = {
        "regex": regex,
        "json_schema": json_schema,
        "schema": schema,
        "dtype": dtype,
        "choices": choices,
    }
    used = [keyword for keyword, value in constraints.items() if value is not None]
    if len(used) > 1:
        raise ValueError(f"gen: {used[0]} cannot be combined with {used[1]}")
    sampling = normalize_options({"max_tokens": max_tokens, **options})
    if choices is not None:
        return select(
            name,
            choices,
            temperature=sampling.get("temperature", 0),
            choices_method=choices_method or token_length_normalized,
        )
    if dtype is not None:
        return _typed(name, getattr(dtype, "__name__", dtype), sampling)
    if regex is not None:
        sampling["regex"] = regex
    elif used:
        sampling["json_schema"] = _schema_text(constraints[used[0]])
    return Expr((Gen(name, sampling),))


def gen_int(name: str | None = None, max_tokens: int | None = None, **options: Any) -> Expr:
    """Generate an integer. The value is its text."""
    return gen(name, max_tokens, dtype=int, **options)


def gen_string(name: str | None = None, max_tokens: int | None = None, **options: Any) -> Expr:
    """Generate a string in double quotes. The value keeps the quotes."""
    return gen(name, max_tokens, dtype=str, **options)


def select(
    name: str | None = None,
    choices: Sequence[str] | None = None,
    temperature: float = 0.0,
    choices_method: ChoiceMethod = token_length_normalized,
) -> Expr:
    """Add whichever of `choices` the model finds likeliest, and store it in the variable `name`."""
    listed = () if choices is None or isinstance(choices, str) else tuple(choices)
    if not listed or not all(isinstance(choice, str) and choice for choice in listed):
        raise ValueError("select: choices must be a list of strings, none of them empty")
    if temperature > 1e-5:
        raise ValueError("select: temperature must be 0, as it takes the likeliest choice")
    if not isinstance(choices_method, ChoiceMethod):
        raise TypeError("select: choices_method must be one of splitserve's three")
    return Expr((Select(name, listed, choices_method),))


def separate_reasoning(expr: Expr, model_type: str | None = None) -> Expr:
    """Take the model's reasoning out of each `gen` in an expression.

    The text and the variable NAME get only the answer, and NAME_reasoning_content gets the thought.
    `model_type` is SGLang's name for the format. It is not needed, since a thought's tags show it.
    """
    parts = parts_of(expr)
    if not any(isinstance(part, Gen) for part in parts):
        raise ValueError("separate_reasoning: the expression has no gen that could think")
    marked = (
        replace(part, separates_reasoning=True) if isinstance(part, Gen) else part for part in parts
    )
    return Expr(tuple(marked))


@dataclass(frozen=True)
class Role:
    """A chat role. Calling it wraps content in a message."""

    name: str

    def __call__(self, content: Expr | str = "") -> Expr:
        return self.begin() + content + self.end()

    def begin(self) -> Expr:
        """Open a message of this role."""
        return Expr((RoleEdge(self.name, begins=True),))

    def end(self) -> Expr:
        """Close the message of this role."""
        return Expr((RoleEdge(self.name, begins=False),))


system = Role("system")
user = Role("user")
assistant = Role("assistant")
system_begin = system.begin
system_end = system.end
user_begin = user.begin
user_end = user.end
assistant_begin = assistant.begin
assistant_end = assistant.end


def image(*images: Image) -> Expr:
    """Add images. Each is a path, a URL, a file's bytes or base64, or a Pillow image."""
    pictures = []
    for url in map(image_url, images):
        mark = image_mark(hashlib.sha256(url.encode()).digest()[:16])
        pictures.append(Picture(mark, url))
    return Expr(tuple(pictures))


def video(*source: object) -> NoReturn:
    """Refuse a video."""
    raise NotImplementedError("video: splitserve's input is text and images")


def _typed(name: str | None, dtype: object, options: dict[str, Any]) -> Expr:
    """Return a `gen` whose text must be a literal of `dtype`: int, float, bool or str."""
    if not isinstance(dtype, str) or dtype not in _PATTERNS:
        raise ValueError(f"gen: dtype must be one of {', '.join(_PATTERNS)}")
    stops = [" ", "\n"] if dtype in ("int", "float") else []
    constraint = {"regex": _PATTERNS[dtype], "stop": options.get("stop", []) + stops}
    return Expr((Gen(name, options | constraint, dtype),))


def _schema_text(schema: Any) -> str:
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, str | dict):
        raise TypeError("gen: a schema is a dict, its JSON, or a pydantic model")
    return schema if isinstance(schema, str) else json.dumps(schema)
