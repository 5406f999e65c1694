"""Runs a Jinja chat template as transformers would, but within the request's budget.

`apply_chat_template` can be neither interrupted nor measured, and some real templates take time
that grows with the square of the messages. So we compile the template ourselves, in a sandbox with
the filters and functions of transformers, and put a checkpoint in each of its loops.
"""

import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cache
from itertools import chain
from typing import Any

import jinja2
from jinja2 import nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer
from transformers.utils.chat_template_utils import _compile_jinja_template

from splitserve.gateway.budget import checkpoint, holding
from splitserve.gateway.chat.tool_format import Turn
from splitserve.gateway.schema.base import invalid

MAX_PROMPT_CHARACTERS = 8 << 20
# Marks and placeholders make a rendering a little longer than its prompt, which is checked later.
_MAX_RENDERED_CHARACTERS = 2 * MAX_PROMPT_CHARACTERS
_BATCH_BYTES = 1 << 16  # of output, for one charge
# This is put after a message that is to be continued, to find where the template writes its end.
_END_OF_CONTENT = "CONTINUE_FINAL_MESSAGE_TAG"
# The methods of `str` that look for their first argument, and do not write it.
_SEARCHES = {
    "count", "endswith", "find", "index", "lstrip", "partition", "removeprefix", "removesuffix",
    "replace", "rfind", "rindex", "rpartition", "rsplit", "rstrip", "split", "startswith", "strip",
}  # fmt: skip
_CHANGING_METHODS = {"append", "extend", "insert", "pop", "remove", "setdefault", "update"}


class JinjaTemplate:
    """A compiled chat template. Each string that it may write has been passed through `mark`."""

    def __init__(self, source: str, mark: Callable[[str], str]) -> None:
        tree = _environment().parse(source)
        _mark_literals(tree, mark)
        _OwnLiterals().visit(tree)
        for loop in list(tree.find_all(nodes.For)):
            call = nodes.Filter(nodes.Const(None), "checkpoint", [], [], None, None)
            loop.body.insert(0, nodes.ExprStmt(call).set_lineno(loop.lineno))
        tree.set_environment(_environment())
        self._template = _environment().from_string(tree)

    def render(
        self,
        turns: list[Turn],
        variables: Mapping[str, Any],
        in_form: Callable[[list[Turn]], list[Turn]] = list,
    ) -> str:
        """Return the text for these turns, which the template gets as `in_form` returns them.

        With the variable `continue_final_message`, it stops at the end of the last turn's content.
        """
        variables = {"tools": None, "documents": None, "add_generation_prompt": False, **variables}
        messages = list(map(_with_thinking, turns))
        if not variables.pop("continue_final_message", False):
            return self._write(variables | {"messages": in_form(messages)})
        content = messages[-1]["content"]
        messages[-1] = messages[-1] | {"content": f"{content}{_END_OF_CONTENT} "}
        text = self._write(variables | {"messages": in_form(messages)})
        before, end, after = text.rpartition(_END_OF_CONTENT)
        if not end or content.strip() not in text:
            raise ValueError("it leaves out a part of the final message, which is to be continued")
        # A template that trims messages has dropped the space, and would drop the content's too.
        return before if after.startswith(" ") else before.rstrip()

    def _write(self, variables: dict[str, Any]) -> str:
        parts = []
        num_characters = 0
        unheld_bytes = 0
        with ExitStack() as held:
            for part in self._template.generate(variables):
                parts.append(part)
                num_characters += len(part)
                if num_characters > _MAX_RENDERED_CHARACTERS:
                    raise invalid("messages", f"has more than {MAX_PROMPT_CHARACTERS} characters")
                unheld_bytes += sys.getsizeof(part) + 4 * len(part)  # It is copied when joined.
                if unheld_bytes > _BATCH_BYTES:
                    held.enter_context(holding(unheld_bytes, "its rendered messages"))
                    unheld_bytes = 0
            return "".join(parts)


def _with_thinking(turn: Turn) -> Turn:
    """Give a turn's reasoning a second name, by which the templates of gpt-oss read it."""
    return {"thinking": turn["reasoning_content"], **turn} if "reasoning_content" in turn else turn


def _mark_literals(tree: nodes.Template, mark: Callable[[str], str]) -> None:
    """Mark a template's strings, except for those that it only looks for in other text."""
    searched: list[nodes.Node] = list(tree.find_all((nodes.Compare, nodes.Test)))
    for call in tree.find_all(nodes.Call):
        if isinstance(call.node, nodes.Getattr) and call.node.attr in _SEARCHES:
            searched += call.args[:1]
    for filter_call in tree.find_all(nodes.Filter):
        if filter_call.name == "replace":
            searched += filter_call.args[:1]
    exempt = {id(part) for node in searched for part in chain([node], node.find_all(nodes.Const))}
    for data in tree.find_all(nodes.TemplateData):
        data.data = mark(data.data)
    for constant in tree.find_all(nodes.Const):
        if isinstance(constant.value, str) and id(constant) not in exempt:
            constant.value = mark(constant.value)


class _OwnList(list[Any]):
    """A list that a template has made itself, and so may change."""


class _OwnDict(dict[Any, Any]):
    """A dict that a template has made itself, and so may change."""


class _OwnLiterals(NodeTransformer):
    """Makes each list and dict in a template's source an `_OwnList` or an `_OwnDict`."""

    def visit_List(self, node: nodes.List | nodes.Dict) -> nodes.Node:
        literal = self.generic_visit(node)
        return nodes.Filter(literal, "own", [], [], None, None).set_lineno(node.lineno)

    visit_Dict = visit_List


class _Sandbox(ImmutableSandboxedEnvironment):
    """The sandbox of transformers, except that a template may change what it has made itself."""

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if isinstance(obj, _OwnList | _OwnDict) and attr in _CHANGING_METHODS:
            return True
        return super().is_safe_attribute(obj, attr, value)


def _own(value: list[Any] | dict[Any, Any]) -> _OwnList | _OwnDict:
    return _OwnList(value) if isinstance(value, list) else _OwnDict(value)


@cache
def _environment() -> _Sandbox:
    original = _compile_jinja_template("").environment
    environment = _Sandbox(
        trim_blocks=original.trim_blocks,
        lstrip_blocks=original.lstrip_blocks,
        extensions=[type(extension) for extension in original.extensions.values()],
    )
    environment.globals = original.globals
    environment.filters = original.filters | {
        # Jinja would call a filter of a constant only once, unless the filter takes the context.
        "checkpoint": jinja2.pass_context(lambda context, value: checkpoint()),
        "own": jinja2.pass_context(lambda context, value: _own(value)),
        # Jinja's own `safe` makes HTML of any text that is added to its result, so that a quote
        # becomes &#34;.
        "safe": str,
    }
    return environment
