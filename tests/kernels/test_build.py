"""What a build that fails does to CI, to an install, and to the runs that follow."""

import functools
import importlib.machinery
import os
import shutil
import sys

import pytest
from helpers import REPOSITORY, cli, run

from batch_rl.agents.compute import choose_compute
from batch_rl.frames import native as frames
from batch_rl.kernels import native as kernels

LIBRARY = f"native{importlib.machinery.EXTENSION_SUFFIXES[1]}"


@pytest.mark.skipif(
    os.environ.get("BATCH_RL_REQUIRE_KERNELS", "0") in ("", "0"), reason="the C++ is optional here"
)
def test_where_the_libraries_are_required_this_trees_own_load():
    """Without them, the other tests of the C++ would only be skipped."""
    assert frames.library() and kernels.load().instruction_sets
    assert all(module._FOLDER.is_relative_to(REPOSITORY) for module in (frames, kernels))


@pytest.mark.parametrize("required", ["0", "1"])
def test_a_failed_build_leaves_no_old_library_and_fails_where_it_is_required(tmp_path, required):
    shutil.copy(REPOSITORY / "setup.py", tmp_path)
    sources = tmp_path / "batch_rl/frames/csrc"
    sources.mkdir(parents=True)
    (sources / "broken.cc").write_text("#error broken\n")
    (sources / LIBRARY).write_text("an earlier build")
    environment = {**os.environ, "BATCH_RL_REQUIRE_KERNELS": required, "BATCH_RL_NO_KERNELS": "0"}
    result = run([sys.executable, "setup.py", "build_ext", "--inplace"], cwd=tmp_path, env=environment)
    assert result.returncode == int(required), result.stderr
    assert not (sources / LIBRARY).exists()


@pytest.mark.parametrize("damaged", [False, True])
@pytest.mark.parametrize("path", ["auto", "xla", "accelerator"])
def test_every_path_says_what_a_missing_library_costs_and_the_fix(tmp_path, monkeypatch, path, damaged):
    if damaged:
        (tmp_path / LIBRARY).write_text("not a library")
    for module, loader in ((frames, "library"), (kernels, "load")):
        monkeypatch.setattr(module, "_FOLDER", tmp_path)
        monkeypatch.setattr(module, loader, functools.cache(getattr(module, loader).__wrapped__))
    note = choose_compute(path).note
    assert "times as long" in note and "pip install -v -e" in note


def test_evaluate_says_so_too(tiny_run, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(kernels, "_FOLDER", tmp_path)
    monkeypatch.setattr(kernels, "load", kernels.load.__wrapped__)
    cli("evaluate", shutil.copytree(tiny_run, tmp_path / "run"), "--episodes=1")
    assert "five times as long" in capsys.readouterr().err
