"""The gRPC APIs stay compatible with the release's."""

import subprocess

import pytest

from tests.support.programs import require
from tests.support.release import REPOSITORY, export_release


@pytest.fixture(scope="module")
def released_protos(tmp_path_factory):
    require("buf")
    return export_release(tmp_path_factory.mktemp("release")).folder / "proto"


def buf_breaking(protos, released_protos):
    # The release's rules apply, so that an edit to buf.yaml cannot excuse a change.
    rules = released_protos / "buf.yaml"
    command = ["buf", "breaking", ".", "--against", released_protos, "--config", rules]
    return subprocess.run(command, cwd=protos, capture_output=True, text=True)


def test_the_protos_break_nothing_of_the_release(released_protos):
    result = buf_breaking(REPOSITORY / "proto", released_protos)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.parametrize("file", ["v1/inference.proto", "worker/v1/worker.proto"])
def test_a_renamed_field_is_found_in_either_proto(released_protos, tmp_path, file):
    protos = export_release(tmp_path).folder / "proto"
    source = protos / file
    source.write_text(source.read_text().replace(" max_length_tokens =", " renamed ="))
    result = buf_breaking(protos, released_protos)
    assert result.returncode != 0
    assert file in result.stdout
    assert "max_length_tokens" in result.stdout
