"""A package imports only those before it, and the public surface is exactly what the docs promise."""

import ast
import importlib
import sys

import pytest
from helpers import REPOSITORY, run

LAYERS = [
    "errors",
    "dataset",
    "envs",
    "kernels",
    "agents",
    "experiment",
    "baselines",
    "fixed_replay",
    "jobs",
    "interop",
    "tools",
    "cli",
    "__main__",
]
SOURCES = sorted(
    path for path in (REPOSITORY / "batch_rl").rglob("*.py") if path != REPOSITORY / "batch_rl/__init__.py"
)


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def layer_of(path):
    return path.relative_to(REPOSITORY).parts[1].removesuffix(".py")


def test_imports_follow_the_layers():
    upward = [
        (path.name, name)
        for path in SOURCES
        for name in imported(path)
        if name.startswith("batch_rl.") and LAYERS.index(name.split(".")[1]) > LAYERS.index(layer_of(path))
    ]
    assert len(SOURCES) > 50 and not upward


@pytest.mark.parametrize(
    ("library", "first_layer"), [("jax", "kernels"), ("flax", "kernels"), ("gin", "experiment")]
)
def test_low_layers_stay_light(library, first_layer):
    users = {
        layer_of(path) for path in SOURCES if any(name.split(".")[0] == library for name in imported(path))
    }
    assert min(users, key=LAYERS.index) == first_layer


def test_entry_points_and_workers_import_without_jax():
    modules = ", ".join(
        f"batch_rl.{name}"
        for name in (
            "baselines.train",
            "fixed_replay.train",
            "cli._status",
            "envs._worker",
            "tools._replayer",
        )
    )
    result = run([sys.executable, "-c", f"import sys, {modules}; print('jax' in sys.modules)"])
    assert result.stdout == "False\n", result.stderr


PUBLIC = {
    "batch_rl": "Batch Dataset DatasetWriter EnvironmentSpec Episode SequenceBatch UserError "
    "atari_environment custom_environment make_env open_dataset",
    "batch_rl.agents": "LossInputs NatureTorso NetworkOutput dqn_loss quantile_loss select",
    "batch_rl.tools": "NativeFrame executed_actions resimulate",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(callable(getattr(module, attribute)) for attribute in module.__all__)
