"""Describes the names in `splitserve.__all__`."""

import ast
import dataclasses
import dis
import importlib
import inspect
import tomllib
import typing

import splitserve

# Only splitserve makes these, so their constructors are not part of the API.
_NOT_CONSTRUCTED = splitserve.ProgramState, splitserve.ProgramStateGroup
_OPERATORS = [
    f"__{name}__"
    for name in (
        *("call", "enter", "exit", "aenter", "aexit", "add", "radd", "iadd"),
        *("getitem", "setitem", "delitem", "contains", "iter", "len"),
    )
]
# `gen` and `Function.run` take these through an untyped `**options`, so each one is tried.
_PROGRAM_OPTIONS = [
    *("max_tokens", "max_new_tokens", "min_tokens", "n", "seed", "ignore_eos"),
    *("stop", "stop_token_ids", "stop_regex", "temperature", "top_p", "top_k", "min_p"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
    *("return_logprob", "logprob_start_len", "top_logprobs_num", "return_text_in_logprobs"),
    *("retention_seconds", "cache_salt", "model"),
]


def describe_names():
    """Describe each exported name, and each public member of a class as `Class.member`."""
    described = {}
    for name in splitserve.__all__:
        value = getattr(splitserve, name)
        if name == "Runtime":
            described[name] = {"is Engine": value is splitserve.Engine}
        elif typing.is_typeddict(value):
            keys = sorted(value.__annotations__)
            described[name] = {"keys": keys, "required": sorted(value.__required_keys__)}
        elif inspect.isclass(value):
            described[name] = _describe_class(value)
            for member, method in _methods(value).items():
                # Python calls an operator by position, so the names of its parameters are free.
                is_operator = member in _OPERATORS and member != "__call__"
                described[f"{name}.{member}"] = {} if is_operator else _describe_callable(method)
        else:
            described[name] = _describe_callable(value) if callable(value) else {}

    program = splitserve.function(lambda s: None)
    backend = splitserve.OpenAI("unused", base_url="http://127.0.0.1", api_key="unused")
    described["gen"]["keywords"] = _accepted_options(splitserve.gen)
    described["Function.run"]["keywords"] = _accepted_options(program.run, backend=backend)
    return described


def defining_modules():
    return sorted({getattr(splitserve, name).__module__ for name in splitserve.__all__})


def describe_imports(module_names):
    """List the exported names that each of these modules gives, leaving out missing modules."""
    described = {}
    for module_name in module_names:
        try:
            module = importlib.import_module(module_name)
        except ModuleNotFoundError:
            continue
        described[module_name] = [
            name
            for name in splitserve.__all__
            if getattr(module, name, None) == getattr(splitserve, name)
        ]
    return described


def describe_scripts(root):
    """List the console scripts of the project in `root` whose entry point can be imported."""
    scripts = tomllib.loads((root / "pyproject.toml").read_text())["project"]["scripts"]
    described = {}
    for name, target in scripts.items():
        module, _, function = target.partition(":")
        if callable(getattr(importlib.import_module(module), function, None)):
            described[name] = target
    return described


def _describe_class(cls):
    described = {}
    bases = [
        base.__name__
        for base in cls.__mro__[1:-1]
        if base.__name__ in (*splitserve.__all__, "Sequence") or base.__module__ == "builtins"
    ]
    if bases:
        described["bases"] = bases
    if cls not in _NOT_CONSTRUCTED and inspect.isfunction(cls.__init__):
        described |= _describe_callable(cls)
    if attributes := _attributes(cls):
        described["attributes"] = attributes
    for name in ("http_status", "grpc_status"):
        if hasattr(cls, name):
            described[name] = getattr(cls, name)
    return described


def _own_classes(cls):
    return [base for base in cls.__mro__ if base.__module__.startswith("splitserve")]


def _members(cls):
    names = {name for base in _own_classes(cls) for name in vars(base)}
    public = [name for name in sorted(names) if not name.startswith("_") or name in _OPERATORS]
    return {name: getattr(cls, name) for name in public}


def _methods(cls):
    return {name: member for name, member in _members(cls).items() if callable(member)}


def _attributes(cls):
    """List the public properties, fields, class variables and attributes set by `__init__`."""
    names = {name for name, member in _members(cls).items() if not callable(member)}
    if dataclasses.is_dataclass(cls):
        names.update(field.name for field in dataclasses.fields(cls))
    for base in _own_classes(cls):
        if inspect.isfunction(base.__init__):
            steps = dis.get_instructions(base.__init__)
            names.update(step.argval for step in steps if step.opname == "STORE_ATTR")
    return sorted(name for name in names if not name.startswith("_"))


def _describe_callable(function):
    signature = inspect.signature(function)
    described = {"signature": _signature_text(signature)}
    if inspect.iscoroutinefunction(function):
        described["awaited"] = True
    for parameter in signature.parameters.values():
        if typing.get_origin(parameter.annotation) is typing.Unpack:
            (options,) = typing.get_args(parameter.annotation)
            described["keywords"] = sorted(options.__annotations__)
    return described


def _signature_text(signature):
    """Write a signature as Python source, without `self` or annotations."""
    parameters = [
        parameter.replace(annotation=parameter.empty, default=_default(parameter))
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    return str(inspect.Signature(parameters))


class _Source(str):
    """Text that a signature shows without quotes."""

    __repr__ = str.__str__


def _default(parameter):
    """Return the default if it is a literal. Otherwise name it, or its type."""
    if parameter.default is parameter.empty:
        return parameter.empty
    for name in splitserve.__all__:
        if parameter.default is getattr(splitserve, name):
            return _Source(name)
    try:
        return ast.literal_eval(repr(parameter.default))
    except (SyntaxError, ValueError):
        return _Source(type(parameter.default).__name__)


def _accepted_options(function, **fixed):
    accepted = []
    for name in _PROGRAM_OPTIONS:
        try:
            function(**fixed, **{name: None})
        except TypeError:
            continue
        accepted.append(name)
    return accepted
