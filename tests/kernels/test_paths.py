"""Choosing a path, and falling back."""

import functools
import importlib.machinery
import re
from pathlib import Path

import jax
import pytest

from batch_rl.agents.compute import choose_compute
from batch_rl.errors import UserError
from batch_rl.kernels import native
from batch_rl.kernels.calls import on_sparse_path, use_path


def resolve_path(requested):
    compute = choose_compute(requested)
    return compute.path, compute.note


@pytest.fixture
def reload_library(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(native, "load", functools.cache(native.load.__wrapped__))


def assert_falls_back(cause: str) -> None:
    path, note = resolve_path("auto")
    assert path == "xla"
    assert note is not None and re.search(cause, note) and "reinstall" in note and "\n" not in note
    assert resolve_path("xla") == ("xla", None)
    with pytest.raises(UserError, match=cause):
        resolve_path("sparse")


def test_auto_picks_the_kernels(library: native.Library, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(jax, "default_backend", lambda: "cpu")
    assert resolve_path("auto") == resolve_path("sparse") == ("sparse", None)
    assert library.instruction_set in library.instruction_sets


def test_a_gpu_takes_its_own_path_without_a_note(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    assert resolve_path("auto") == ("accelerator", None)
    with pytest.raises(UserError, match="JAX_PLATFORMS=cpu"):
        resolve_path("sparse")


def test_use_path_nests_and_restores() -> None:
    with use_path("sparse"):
        with use_path("xla"):
            assert not on_sparse_path()
        assert on_sparse_path()
    assert not on_sparse_path()


@pytest.mark.usefixtures("reload_library")
def test_missing_library(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(native, "_FOLDER", tmp_path)
    assert_falls_back("not built.*in place: pip install -v -e")
    monkeypatch.setattr("batch_rl.frames.native._ROOT", tmp_path)  # As in site-packages.
    assert_falls_back("not built.*from its source")


@pytest.mark.usefixtures("reload_library")
def test_damaged_library(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / f"native{importlib.machinery.EXTENSION_SUFFIXES[0]}").write_text("not a library")
    monkeypatch.setattr(native, "_FOLDER", tmp_path)
    assert_falls_back("do not load")


@pytest.mark.usefixtures("library", "reload_library")
def test_handler_that_jaxlib_refuses(monkeypatch: pytest.MonkeyPatch) -> None:
    def refuse(*args: object, **kwargs: object) -> None:
        raise jax.errors.JaxRuntimeError("incompatible\nAPI version")

    monkeypatch.setattr(jax.ffi, "register_ffi_target", refuse)
    assert_falls_back("incompatible API version")


@pytest.mark.usefixtures("library", "reload_library")
def test_unknown_instruction_set(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setenv(native.INSTRUCTION_SET_VARIABLE, "mmx")
    with pytest.raises(UserError, match="portable"):
        resolve_path("auto")
