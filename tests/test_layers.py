"""A package imports only those before it and none of their private parts. The public surface is as documented."""

import ast
import importlib
import re
import sys
import tomllib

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
    "envs",
    "playback",
    "sampling",
    "dataset",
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
        ("baselines.train fixed_replay.train cli._launch envs._worker playback.replayer", "jax gin"),
        ("cli._status cli._inspect cli._verify", "jax gin ale_py"),
        ("cli._export cli._import", "jax gin requests jinja2"),
    ],
)
def test_what_must_start_quickly_loads_no_heavy_library(modules, unwanted):
    code = "".join(f"import batch_rl.{name}; " for name in modules.split())
    result = run([sys.executable, "-c", f"{code}import sys; batch_rl.train; print(*sys.modules)"])
    assert "batch_rl" in result.stdout.split(), result.stderr
    assert not set(unwanted.split()) & set(result.stdout.split())


def documented_names():
    """The manual's table of what is public: each module, and the names in its row."""
    rows = re.findall(
        r"^\| `(batch_rl[\w.]*)` \| (.*) \|$", (REPOSITORY / "docs/architecture.md").read_text(), re.M
    )
    return {module: re.findall(r"`(\w+)`", names) for module, names in rows}


@pytest.mark.parametrize(
    "name", sorted({"batch_rl", "batch_rl.agents", "batch_rl.tools", *documented_names()})
)
def test_the_public_names(name):
    """The manual's row, the module's `__all__` and what the module offers are the same names."""
    module = importlib.import_module(name)
    assert sorted(documented_names().get(name, ())) == sorted(module.__all__)
    assert all(callable(getattr(module, attribute)) for attribute in module.__all__)
    ours = {
        key for key, value in vars(module).items() if getattr(value, "__module__", "").startswith("batch_rl")
    }
    assert {key for key in ours if not key.startswith("_")} <= set(module.__all__)


def test_the_shipped_methods_use_only_the_public_names():
    methods = {module: code for module, code in SOURCES.items() if ".agents.methods." in module}
    used = {name for _, name in imports(methods) if name.startswith("batch_rl.")}
    # Annotations are free, and `bindable` stands for gin's decorator.
    names = {name.rpartition(".")[2] for name in used if not name.startswith("batch_rl.agents.parts.")}
    assert names - set(documented_names()["batch_rl.agents"]) == {"Logged"}


def test_every_file_that_the_code_reads_is_installed():
    patterns = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["tool"]["setuptools"][
        "package-data"
    ]
    package = REPOSITORY / "batch_rl"
    installed = {path for pattern in patterns["*"] for path in package.rglob(pattern)}
    installed |= {path for pattern in patterns["batch_rl"] for path in package.glob(pattern)}
    others = {path for path in package.rglob("*.*") if path.suffix not in (".py", ".pyc", ".so", ".cc", ".h")}
    assert others == installed
