"""The CUDA toolkit is found, and the environment is set up for the GPU libraries."""

import os

import pytest

from splitserve.system import cuda


@pytest.fixture(autouse=True)
def a_machine_without_a_toolkit(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path / "nothing")})
    monkeypatch.setattr(cuda, "_USUAL_TOOLKIT", tmp_path / "usual")


def toolkit_in(folder):
    (folder / "bin").mkdir(parents=True)
    (folder / "bin/nvcc").touch(0o755)
    return folder


def test_the_usual_toolkit_comes_before_the_nvcc_on_the_path(tmp_path):
    assert cuda.find_toolkit() is None
    os.environ["PATH"] = str(toolkit_in(tmp_path / "other") / "bin")
    assert cuda.find_toolkit() == tmp_path / "other"
    usual = toolkit_in(tmp_path / "usual")
    assert cuda.find_toolkit() == usual


def test_a_chosen_toolkit_is_the_only_one_tried(tmp_path):
    toolkit_in(tmp_path / "usual")
    os.environ["CUDA_HOME"] = str(tmp_path / "chosen")
    assert cuda.find_toolkit() is None
    chosen = toolkit_in(tmp_path / "chosen")
    assert cuda.find_toolkit() == chosen


def test_the_linker_gets_the_driver_under_its_plain_name(tmp_path, monkeypatch):
    toolkit = toolkit_in(tmp_path / "usual")
    driver = tmp_path / "libcuda.so.580.1"
    driver.touch()
    monkeypatch.setattr(cuda, "_driver_path", lambda: driver)
    for _ in range(2):  # The second worker finds the link there.
        os.environ["LIBRARY_PATH"] = "/own"
        cuda.prepare_to_compile(tmp_path / "links")
    own, added = os.environ["LIBRARY_PATH"].split(os.pathsep)
    assert (own, os.environ["CUDA_HOME"]) == ("/own", str(toolkit))
    assert os.path.samefile(f"{added}/libcuda.so", driver)


@pytest.mark.parametrize("variable", ["PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"])
def test_only_the_allocator_settings_that_stop_transfers_are_dropped(variable, caplog):
    os.environ[variable] = "max_split_size_mb:64, expandable_segments:True"
    cuda.keep_allocations_shareable()
    assert os.environ[variable] == "max_split_size_mb:64"
    assert f"ignoring expandable_segments:True in {variable}" in caplog.text
