"""A package imports only those before it and none of their private parts. The public surface is as documented."""

import ast
import importlib
import sys

import pytest
from helpers import REPOSITORY, run

LAYERS = [
    "_safe_path",
    "errors",
    "arguments",
    "system",
    "console",
    "frames",
    "storage",
    "usercode",
    "program",
    "sampling",
    "dataset",
    "envs",
    "kernels",
    "agents",
    "config",
    "runs",
    "replay",
    "play",
    "training",
    "baselines",
    "fixed_replay",
    "jobs",
    "tools",
    "publish",
    "interop",
    "report",
    "repair",
    "bench",
    "cli",
    "__main__",
    "__init__",
]
# Module names, with "__init__" spelt out, and their code.
SOURCES = {
    ".".join(path.relative_to(REPOSITORY).with_suffix("").parts): path.read_text()
    for path in sorted((REPOSITORY / "batch_rl").rglob("*.py"))
}
NAMED_TUPLE_API = {"_asdict", "_fields", "_replace"}
DOPAMINES_OWN = {("batch_rl.interop.dopamine", name) for name in ("_game", "_replay")}


def is_private(name):
    return name.startswith("_") and not name.startswith("__")


def layer_of(module):
    return module.split(".")[1]


def imports(sources):
    """Pairs of a module and a dotted name that it imports."""
    for module, code in sources.items():
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Import):
                yield from ((module, alias.name) for alias in node.names)
            elif isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                yield from ((module, f"{node.module}.{alias.name}") for alias in node.names)


def upward_imports(sources):
    return [
        (module, name)
        for module, name in imports(sources)
        if name.startswith("batch_rl.") and LAYERS.index(layer_of(name)) > LAYERS.index(layer_of(module))
    ]


def private_imports(sources):
    """A private module may be imported only inside the package that holds it, and a private name not at all."""
    found = []
    for module, name in imports(sources):
        parts = name.split(".")
        for depth, part in enumerate(parts):
            if parts[0] == "batch_rl" and is_private(part) and module.split(".")[:depth] != parts[:depth]:
                found.append((module, name))
    return found


def private_attributes(sources):
    """Uses of `x._name` in one package, where only others define `_name`."""
    defined, used = {}, []
    for module, code in sources.items():
        for node in ast.walk(ast.parse(code)):
            if isinstance(node, ast.Attribute) and getattr(node.value, "id", None) not in ("self", "cls"):
                used.append((module, node.attr))
            elif isinstance(getattr(node, "ctx", None), ast.Store) or isinstance(
                node, ast.FunctionDef | ast.ClassDef
            ):
                name = getattr(node, "attr", None) or getattr(node, "id", None) or getattr(node, "name", None)
                defined.setdefault(name, set()).add(layer_of(module))
    return [
        (module, name)
        for module, name in used
        if is_private(name)
        and (module, name) not in DOPAMINES_OWN
        and name not in NAMED_TUPLE_API
        and name in defined
        and layer_of(module) not in defined[name]
    ]


@pytest.mark.parametrize("check", [upward_imports, private_imports, private_attributes])
def test_the_source_keeps_the_rule(check):
    assert {layer_of(module) for module in SOURCES} == set(LAYERS)
    assert check(SOURCES) == []


@pytest.mark.parametrize(
    ("check", "code"),
    [
        (upward_imports, "def f():\n    import batch_rl.training.online"),
        (private_imports, "from batch_rl.config._catalog import PARTS"),
        (private_imports, "from batch_rl.envs import _worker"),
        (private_imports, "from batch_rl.config.load import _resolve"),
        (private_attributes, "print(episode._filled)"),
    ],
)
def test_each_rule_catches_a_breach(check, code):
    assert [module for module, _ in check({**SOURCES, "batch_rl.replay.new": code})] == [
        "batch_rl.replay.new"
    ]


def layers_that_import(library):
    return {layer_of(module) for module, name in imports(SOURCES) if name.split(".")[0] == library}


def test_libraries_stay_in_their_layers():
    assert min(layers_that_import("jax") | layers_that_import("flax"), key=LAYERS.index) == "kernels"
    assert layers_that_import("gin") <= {"config", "interop"}
    assert [module for module, name in imports(SOURCES) if name == "deflate"] == [
        "batch_rl.storage.compression"
    ]


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("baselines.train fixed_replay.train cli._launch envs._worker tools.replayer", "jax gin"),
        ("cli._status cli._inspect cli._verify", "jax gin ale_py"),
    ],
)
def test_what_must_start_quickly_loads_no_heavy_library(modules, unwanted):
    code = "".join(f"import batch_rl.{name}; " for name in modules.split())
    result = run([sys.executable, "-c", f"{code}import sys; batch_rl.train; print(*sys.modules)"])
    assert "batch_rl" in result.stdout.split(), result.stderr
    assert not set(unwanted.split()) & set(result.stdout.split())


PUBLIC = {
    "batch_rl": "Batch Dataset DatasetWriter EnvironmentSpec Episode GameBatch GameSequenceBatch Games "
    "SequenceBatch UserError atari_environment collect custom_environment make_env open_dataset open_games "
    "train train_offline",
    "batch_rl.agents": "BCNetwork BCQNetwork CategoricalNetwork DQNNetwork DuelingNetwork FullRainbowNetwork "
    "IQNNetwork ImpalaTorso LossInputs MultiHeadNetwork NatureTorso Network NetworkOutput PQNNetwork "
    "QuantileNetwork advantage_loss bc_loss bcq_loss categorical_cql_loss categorical_loss cql_loss "
    "cql_penalty dqn_loss dr3_loss iqn_loss multi_head_loss munchausen_loss pqn_loss quantile_loss "
    "random_shift select td_error ",
    "batch_rl.tools": "NativeFrame executed_actions resimulate",
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_public_names(name):
    module = importlib.import_module(name)
    assert sorted(module.__all__) == PUBLIC[name].split()
    assert all(callable(getattr(module, attribute)) for attribute in module.__all__)
    documented = (REPOSITORY / "docs/architecture.md").read_text()
    assert [attribute for attribute in module.__all__ if f"`{attribute}`" not in documented] == []


def test_the_shipped_methods_use_only_the_public_names():
    methods = {module: code for module, code in SOURCES.items() if ".agents.methods." in module}
    used = {name.rpartition(".")[2] for _, name in imports(methods) if name.startswith("batch_rl.")}
    assert used - {*PUBLIC["batch_rl.agents"].split()} == {
        "Logged",
        "bindable",
    }  # A type alias, and gin's decorator.
