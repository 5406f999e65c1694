"""Runs compiler_cases.py in a process that may still fork."""

from pathlib import Path

from tests.support.nested import assert_passes


def test_the_compiler_in_a_new_process_as_in_a_worker():
    assert_passes(Path(__file__).with_name("compiler_cases.py"))
