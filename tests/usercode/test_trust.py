"""A folder from someone else is data. The commands run in new processes, which have not imported its code."""

import functools
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from helpers import TINY, run, train_command

pytestmark = pytest.mark.slow

MINE = """
import os, pathlib, sys, gymnasium
print("mine has run", file=sys.stderr)
pathlib.Path(os.environ["MARK"]).touch()
gymnasium.register("Mine-v0", "gymnasium.envs.classic_control:CartPoleEnv", max_episode_steps=50)
"""
IN_TURN = """
import contextlib, io, json, sys
from batch_rl.cli import main
results = []
for sys.argv[1:] in json.loads(sys.argv[1]):
    with contextlib.redirect_stdout(output := io.StringIO()), contextlib.redirect_stderr(output):
        try:
            main()
        except SystemExit as stop:
            results.append((stop.code, output.getvalue()))
print(json.dumps(results))
"""
IMPORT, GYM_ID = "import mine", "Environment.gym_id='mine:Mine-v0'"


@pytest.fixture(params=[IMPORT, GYM_ID])
def sent(request, tmp_path_factory):
    """A run that names the module `mine`, and has it inside."""
    return send(request.param, tmp_path_factory.getbasetemp()), request.param == GYM_ID


@functools.cache
def send(binding, parent):
    root = Path(tempfile.mkdtemp(prefix="sent", dir=parent))
    (root / "mine.py").write_text(MINE)
    command = train_command(root / "run", *TINY, "Runner.num_iterations=1", binding, config="cartpole.gin")
    result = run(command, env={**os.environ, "PYTHONPATH": str(root), "MARK": str(root / "mark")})
    assert result.returncode == 0, result.stderr
    shutil.copy(root / "mine.py", root / "run")
    return root / "run"


@pytest.fixture
def command(sent, tmp_path):
    """Runs `batch-rl` inside a copy of the run. Returns the result, and whether the run's code ran."""
    folder, mark = shutil.copytree(sent[0], tmp_path / "run"), tmp_path / "mark"

    def call(*arguments, **variables):
        mark.unlink(missing_ok=True)
        environment = {**os.environ, "MARK": str(mark), **variables}
        result = run([Path(sys.executable).with_name("batch-rl"), *arguments], cwd=folder, env=environment)
        return result, mark.exists()

    return call


def in_turn(commands, tmp_path):
    """Runs commands in one process inside the copy, and checks that none ran its code. Returns statuses and outputs."""
    script, mark = [sys.executable, "-P", "-c", IN_TURN, json.dumps(commands)], tmp_path / "mark"
    result = run(script, cwd=tmp_path / "run", env={**os.environ, "MARK": str(mark)})
    assert result.returncode == 0 and not mark.exists(), result.stderr
    return json.loads(result.stdout)


def test_code_inside_the_folder_needs_trust_and_looking_at_the_run_does_not(command, sent, tmp_path):
    looks = [[name, "."] for name in ("inspect", "verify", "status", "repair")]
    looks.append(["report", ".", "--output=../page.html"])
    commands = [
        ["evaluate", ".", "--episodes=1"],
        ["collect", ".", "../collected", "--steps=10"],
        ["train", "--base_dir=.", "--gin_files=config.gin"],
        ["train", "--dry_run", "--gin_bindings=include 'config.gin'"],
    ]
    if sent[1]:
        offline = ["--replay_dir=.", "--gin_files=configs/offline/bc.gin", "--dry_run"]
        commands += [["rebuild", "."], ["verify", ".", "--resimulate"], ["train-offline", *offline]]
    results = in_turn([*looks, *commands], tmp_path)
    for status, output in results[: len(looks)]:
        assert status == 0, output
    for status, output in results[len(looks) :]:
        assert status == 1 and "mine.py is code inside the run's folder" in output
    for arguments in (commands[1], commands[-2 if sent[1] else 0]):
        result, ran = command(*arguments, "--trust")
        assert result.returncode == 0 and ran, result.stdout + result.stderr


def test_a_module_of_the_users_own_is_named_before_it_runs(command, sent, tmp_path):
    (tmp_path / "run/mine.py").unlink()
    result, _ = command("evaluate", ".", "--episodes=1", PYTHONPATH=str(sent[0].parent))
    assert result.returncode == 0, result.stderr
    named = f"The run names the module mine. Importing it from {sent[0].parent}/mine.py"
    assert result.stderr.index(named) < result.stderr.index("mine has run")


@pytest.mark.parametrize("sent", [GYM_ID], indirect=True)
def test_helper_processes_import_nothing_from_the_folder(command, sent, tmp_path):
    (tmp_path / "run/mine.py").rename(tmp_path / "run/sitecustomize.py")
    (tmp_path / "elsewhere").mkdir()
    (tmp_path / "elsewhere/mine.py").write_text(MINE.replace("pathlib.Path", "# "))
    workers = [f"--gin_bindings=Runner.{binding}" for binding in ("num_workers=2", "num_iterations=2")]
    result, ran = command(
        "train", "--base_dir=.", "--gin_files=config.gin", *workers, PYTHONPATH=str(tmp_path / "elsewhere")
    )
    assert result.returncode == 0 and not ran, result.stderr


@pytest.mark.parametrize("sent", [IMPORT], indirect=True)
def test_python_dash_m_runs_nothing_from_a_received_folder(sent, tmp_path):
    folder, mark = shutil.copytree(sent[0], tmp_path / "run"), tmp_path / "mark"
    for name in ("numpy", "argparse"):
        (folder / f"{name}.py").write_text(f"open({str(mark)!r}, 'w')")
    for module, *arguments in (
        ["batch_rl", "evaluate", "."],
        ["batch_rl.baselines.train", "--base_dir=.", "--gin_files=config.gin"],
    ):
        result = run(
            [sys.executable, "-m", module, *arguments], cwd=folder, env={**os.environ, "MARK": str(mark)}
        )
        assert "mine.py is code inside the run's folder" in result.stderr and not mark.exists()


def test_a_module_beside_a_received_run_needs_trust_and_beside_ones_own_does_not(sent, tmp_path):
    def evaluate(folder, *flags):
        command = [sys.executable, "-m", "batch_rl", "evaluate", "run", "--episodes=1", *flags]
        return run(command, cwd=folder, env={**os.environ, "MARK": str(tmp_path / "mark")})

    received = shutil.copytree(sent[0].parent, tmp_path / "received")
    assert "which may have come with it" in evaluate(received).stderr and not (tmp_path / "mark").exists()
    assert evaluate(received, "--trust").returncode == 0
    assert evaluate(sent[0].parent).returncode == 0
