"""The parts of the release's surface that need no server. See `surface/__init__.py`."""

import pytest

from tests.release.surface import commands, python_api, schemas
from tests.release.surface.compare import assert_keeps_release, breaks, recorded
from tests.support.release import REPOSITORY


def test_python_names_keep_their_parameters_and_members():
    assert_keeps_release("names", python_api.describe_names())


def test_python_names_keep_their_import_paths():
    assert_keeps_release("imports", python_api.describe_imports(recorded("imports")))


def test_the_console_script_keeps_its_entry_point():
    assert_keeps_release("scripts", python_api.describe_scripts(REPOSITORY))


def test_commands_keep_their_flags():
    assert_keeps_release("flags", commands.describe_flags())


def test_the_chart_keeps_its_values():
    assert_keeps_release("helm", schemas.describe_chart(REPOSITORY))


RELEASED = {
    "signature": "(a, b=1, *, c=2, **options)",
    "choices": ["x", "y"],
    "default": [1],
    "required": ["a"],
    "maximum": 5,
    "field": {"values": 1},
}


@pytest.mark.parametrize(
    "change",
    [
        {"signature": "(a=0, b=1, c=2, d=3, *, e=4, **renamed)"},
        {"choices": ["z", "y", "x"]},
        {"required": []},
        {"maximum": 6},
        {"field": {"values": 1, "new": 2}},
    ],
)
def test_an_addition_is_no_break(change):
    assert list(breaks(RELEASED, RELEASED | change, "it")) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"signature": "(a, z=1, *, c=2, **options)"}, "it: parameter b is gone"),
        ({"signature": "(a, z=0, b=1, *, c=2, **options)"}, "it: parameter b has moved"),
        ({"signature": "(a, *, b=1, c=2, **options)"}, "it: parameter b has become keyword-only"),
        ({"signature": "(a, b=3, *, c=2, **options)"}, "it: the default of b was 1, is 3"),
        ({"signature": "(a, b=1, *, c, **options)"}, "it: the default of c was 2, is gone"),
        ({"signature": "(a, b=1, *, c=2, d, **options)"}, "it: the new parameter d has no default"),
        ({"signature": "(a, b=1, *, c=2)"}, "it: parameter **kwargs is gone"),
        ({"choices": ["x"]}, "it > choices: 'y' is gone"),
        ({"default": [1, 2]}, "it: the default was [1], is [1, 2]"),
        ({"required": ["a", "b"]}, "it: b has become required"),
        ({"maximum": 4}, "it: maximum has fallen to 4"),
        ({"minimum": 0}, "it: minimum has risen to 0"),
        ({"field": {}}, "it > field: values is gone"),
        ({"field": {"values": 0}}, "it > field > values: was 1, is 0"),
    ],
)
def test_a_break_is_named(change, message):
    assert list(breaks(RELEASED, RELEASED | change, "it")) == [message]
