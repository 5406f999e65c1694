"""Every command and flag has help that stands alone, and that states the true default."""

import argparse
import re

import pytest

from splitserve.cli import flags, settings
from splitserve.config import GPU_DEFAULTS

(_SUBPARSERS,) = flags.build_parser()._subparsers._group_actions
COMMANDS = _SUBPARSERS.choices
SENTENCES = r"[A-Z]\S*( \S+){3,}\."
# The role resolves these from other flags, so they have no one value to compare with.
DERIVED = "grpc_port", "memory_share", "device"


def visible_flags(command):
    return [
        action
        for action in COMMANDS[command]._actions
        if action.help != argparse.SUPPRESS and action.dest != "help"
    ]


def stated_default(action):
    return re.search(r" Default: (.+)\.$", action.help)[1]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_has_a_sentence_and_its_default(command):
    for action in visible_flags(command):
        is_required = action.required and action.default in (None, [])
        ending = r" (It|This flag) is required\." if is_required else r" Default: \S.*\."
        assert re.fullmatch(SENTENCES + ending, action.help or ""), action.dest


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_a_description_and_its_help_can_be_printed(command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert re.match(SENTENCES, COMMANDS[command].description)
    text = COMMANDS[command].format_help()
    assert not re.search(r"\w-\n", text), "a flag's name is split between two lines"
    for action in visible_flags(command):
        assert all(spelling in text for spelling in action.option_strings)


@pytest.mark.parametrize("command", ["serve", "gateway", "prefill", "decode"])
def test_a_stated_default_is_the_value_that_the_role_gets(command):
    required = ["--decode-workers=a:1"] if command == "gateway" else ["--device=cpu"]
    args = flags.build_parser().parse_args([command, *required])
    values = vars(args).copy()
    if command != "gateway":
        values |= vars(settings.worker_config(args))
    if command in ("serve", "gateway"):
        values |= vars(settings.gateway_config(args))
    num_compared = 0
    for action in visible_flags(command):
        value = values[action.dest]
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            continue
        if action.dest not in DERIVED:
            text = f"{value:g}" if isinstance(value, float) else str(value)
            assert re.split(r"[ ,]", stated_default(action))[0] == text, action.dest
            num_compared += 1
    assert num_compared >= 9


def test_a_gpus_defaults_are_stated_where_they_differ():
    actions = {action.dest: action for action in visible_flags("serve")}
    for field, value in GPU_DEFAULTS.items():
        assert stated_default(actions[field]).endswith(f"{value} on a GPU")


def test_the_flags_of_serve_are_in_titled_groups_with_the_common_ones_first():
    groups = {
        group.title: [action.dest for action in group._group_actions]
        for group in COMMANDS["serve"]._action_groups
        if group._group_actions
    }
    assert groups.pop("options") == ["help"]
    assert list(groups)[:3] == ["Model", "Addresses", "Workers"]
