"""The GPU's code, compiled with no GPU by scripts/compile_for_gpu.py."""

import json
import sys

import pytest
from helpers import REPOSITORY, run

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (REPOSITORY / ".venv/gpu_compiler").exists(), reason="scripts/test.sh installs the compiler"
    ),
]
SCRIPTS = REPOSITORY / "scripts"

# Breaks the product's own functions, one way at a time.
BREAKAGES = """
from compile_for_gpu import *
import jax.numpy as jnp
from batch_rl.agents import update

def learning(name):
    yield name, dict(programs_of(load_config(["configs/dqn.gin"], ["Agent.torso=None"])))["learning"]

def broken(name, owner, attribute, wrap):
    original = getattr(owner, attribute)
    setattr(owner, attribute, wrap(original))
    yield from learning(name)
    setattr(owner, attribute, original)

def after(change):
    return lambda function: lambda *arguments: change(function(*arguments))

def programs():
    undonated = lambda jit: lambda self, function, donate_argnums=(), **more: jit(self, function, **more)
    yield from broken("undonated", Compute, "jit", undonated)
    copying = lambda take: lambda tiles, numbers, ids: take(jax.lax.optimization_barrier(tiles[::-1]), numbers, ids)
    yield from broken("copying", device, "_taker", after(copying))
    yield from broken("printing", update, "td_error", after(lambda error: jax.debug.print("{}", error) or error))
    yield from broken("convolving", update, "td_error", after(lambda error: jnp.convolve(error, error, "same")))

(whole,) = check(learning("whole"), None).values()
results = check(programs(), dict.fromkeys(["undonated", "copying", "printing", "convolving"], whole.launches))
print(json.dumps({"whole": whole.problems} | {name: found.problems for name, found in results.items()}))
"""


def test_every_shipped_config_compiles_and_passes_the_checks():
    result = run([sys.executable, SCRIPTS / "compile_for_gpu.py"])
    assert result.returncode == 0, result.stdout + result.stderr
    compiled = {line.split(":")[0] for line in result.stdout.splitlines()}
    shipped = {str(path.relative_to(REPOSITORY / "configs")) for path in REPOSITORY.glob("configs/**/*.gin")}
    assert shipped - compiled == {"random.gin"}  # It has no network.


def test_each_check_fails_when_its_rule_is_broken():
    paths = f"import sys; sys.path += {[str(SCRIPTS)]}"
    result = run([sys.executable, "-c", paths + BREAKAGES])
    assert result.returncode == 0, result.stderr
    problems = {name: " ".join(found) for name, found in json.loads(result.stdout.splitlines()[-1]).items()}
    assert problems["whole"] == ""
    assert "overwrites only 0 of its" in problems["undonated"]
    assert "copies the replay" in problems["copying"]
    assert "calls back to the host" in problems["printing"]
    assert problems["convolving"].startswith("its launches have grown")
