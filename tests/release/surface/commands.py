"""Describes the commands, their flags, and the flags' effective defaults."""

import argparse
from pathlib import Path

import psutil

from splitserve.cli.flags import build_parser

_ROLES = "gateway", "decode", "prefill"
# A flag's converter hides its range and its other spellings, so these values are tried on it.
_NUMBERS = "-1", "0", "0.5", "1", "64", "65535"
_WORKLOADS = "single,batch,docqa,chat,extract,mixed,copy,json"
_WORDS = "bf16", "fp16", "half", "fp32", "ngram", "INFO", "host:1", "name=path", _WORKLOADS
# These defaults follow from the machine, the role or another flag.
_DERIVED_DEFAULTS = {
    *("--threads", "--memory-share", "--grpc-port", "--served-model-name", "--schedule-policy"),
    *("--prefill-workers", "--decode-workers"),
}


def describe_flags():
    """Describe each command's flags under each of their spellings, and its positional arguments."""
    parsers = {"splitserve": build_parser(), **_command_parsers()}
    described = {}
    for command, parser in parsers.items():
        actions = _actions(parser)
        described[command] = {name: _describe_action(name, actions[name]) for name in actions}
        described[command]["required"] = [name for name in actions if actions[name].required]
    return described


def describe_defaults(serve_pid):
    """Give the default of each flag that takes a value.

    Where argparse has none, a role fills one in later. `serve` spells those out on its children's
    command lines, so they are read from a running `serve` that was given no such flags.
    """
    parsers = _command_parsers()
    running = _running_roles(serve_pid)
    described = {}
    for command, parser in parsers.items():
        roles = [role for role in _ROLES if command in (role, "serve")]
        described[command] = {}
        for name, action in _actions(parser).items():
            if action.nargs == 0 or name in _DERIVED_DEFAULTS:
                continue
            values = [action.default, *(running[role].get(name) for role in roles)]
            default = next((value for value in values if value is not None), None)
            if roles or default is not None:
                described[command][name] = default
    return described


def _command_parsers():
    actions = build_parser()._actions
    (commands,) = (item for item in actions if isinstance(item, argparse._SubParsersAction))
    return commands.choices


def _actions(parser):
    """Map each spelling to its action. Hidden flags pass between our own processes only."""
    actions = {}
    for action in parser._actions:
        if action.help != argparse.SUPPRESS:
            actions |= dict.fromkeys(action.option_strings, action)
    for number, action in enumerate(parser._get_positional_actions(), start=1):
        actions[f"argument {number}"] = action
    return actions


def _describe_action(name, action):
    described = {"values": 1 if action.nargs is None else action.nargs}
    if aliases := [alias for alias in action.option_strings if alias != name]:
        described["aliases"] = aliases
    if isinstance(action, argparse._AppendAction):
        described["repeats"] = True
    if action.choices:
        described["choices"] = list(action.choices)
    if action.type not in (None, str, Path):
        described["accepts"] = [text for text in (*_NUMBERS, *_WORDS) if _accepts(action, text)]
    return described


def _accepts(action, text):
    try:
        value = action.type(text)
    except (argparse.ArgumentTypeError, ValueError):
        return False
    return not action.choices or value in action.choices


def _running_roles(serve_pid):
    """Map each role that `serve` has started to the value of each of its flags."""
    parsers = _command_parsers()
    running = {}
    num_prefill_workers = 0
    for child in psutil.Process(serve_pid).children():
        words = child.cmdline()
        for role in set(_ROLES) & set(words):
            args = parsers[role].parse_args(words[words.index(role) + 1 :])
            actions = _actions(parsers[role])
            running[role] = {name: getattr(args, actions[name].dest, None) for name in actions}
            if role == "prefill":
                num_prefill_workers += 1
    running["prefill"]["--prefill"] = num_prefill_workers  # `serve` keeps this flag to itself.
    return running
