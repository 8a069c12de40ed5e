"""Signals, closed streams and narrow encodings, against the real command."""

import os
import signal
import subprocess
import sys

import pytest
from helpers import TINY, digests, manifest, run, toy_episode, train_command, wait_for, write_toy


def start(folder, *bindings, before=()):
    command = [*before, *train_command(folder, *TINY, *bindings, config="cartpole.gin")]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


@pytest.fixture
def heeded_hang_ups():
    """Children would ignore SIGHUP if the tests themselves ran under `nohup`."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


@pytest.mark.usefixtures("heeded_hang_ups")
@pytest.mark.slow
def test_a_hang_up_stops_a_run_as_sigterm_does(tmp_path):
    with start(tmp_path, "Runner.num_iterations=100000") as process:
        try:
            wait_for((tmp_path / "metrics.jsonl").exists)
            process.send_signal(signal.SIGHUP)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 129 and "Finished iterations are saved" in output


@pytest.mark.slow
def test_a_run_under_nohup_ignores_a_hang_up(tmp_path):
    with start(tmp_path, "Runner.num_iterations=40", before=["nohup"]) as process:
        wait_for((tmp_path / "manifest.json").exists)
        process.send_signal(signal.SIGHUP)
        assert manifest(tmp_path)["iterations"] < 40
        process.communicate(timeout=120)
    assert process.returncode == 0 and manifest(tmp_path)["iterations"] == 40


@pytest.mark.slow
def test_a_closed_output_never_ends_a_run(tmp_path, tiny_run):
    with start(tmp_path) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(120) == 0
    assert digests(tmp_path) == digests(tiny_run)


# How a command may meet a signal: plainly, in a library that raises its own error, and where Python drops errors.
WAITS = {
    "plain": "stop()",
    "converted": "try: stop()\n        except KeyboardInterrupt: raise ImportError",
    "dropped": "type('Garbage', (), {'__del__': stop})(); time.sleep(60)",
}


@pytest.mark.usefixtures("heeded_hang_ups")
@pytest.mark.parametrize(
    ("number", "wait"),
    [(signal.SIGHUP, "plain"), (signal.SIGUSR2, "plain"), *((signal.SIGTERM, wait) for wait in WAITS)],
)
def test_any_command_cleans_up_and_exits_with_its_signal(number, wait):
    script = f"""
import os, time
from batch_rl.program import run_program
def stop(*_): os.kill(os.getpid(), {number}); time.sleep(60)
def body():
    try:
        {WAITS[wait]}
    finally:
        print("cleaned up")
run_program(body)"""
    result = run([sys.executable, "-c", script])
    assert (result.returncode, result.stdout, result.stderr) == (128 + number, "cleaned up\n", "Stopped.\n")


def test_a_job_whose_copy_of_the_code_is_gone_gets_a_short_error(tmp_path):
    environment = {**os.environ, "BATCH_RL_FROZEN_CODE": str(tmp_path / "gone.json")}
    result = run([sys.executable, "-m", "batch_rl", "status", tmp_path], env=environment)
    assert result.returncode == 1 and result.stderr.startswith("Error: The launch's copy of your code")


def test_what_the_output_cannot_encode_is_escaped(tmp_path):
    write_toy(tmp_path / "café", [toy_episode(0, 9)])
    environment = {**os.environ, "PYTHONIOENCODING": "ascii"}
    for command, folder, status in (("status", "café", 0), ("verify", "café", 0), ("status", "café/no", 1)):
        result = run([sys.executable, "-m", "batch_rl", command, tmp_path / folder], env=environment)
        assert result.returncode == status and r"caf\xe9" in (result.stderr if status else result.stdout)


def test_the_garbage_collector_skips_only_what_a_command_loads_first():
    script = """
import gc, sys
from batch_rl.program import loading_libraries
for _ in range(2):
    with loading_libraries():
        print(gc.isenabled())
        sys.modules["jax"] = sys
    print(gc.isenabled(), gc.get_freeze_count() > 0)
    gc.unfreeze()
"""
    assert run([sys.executable, "-c", script]).stdout.splitlines() == [
        "False",
        "True True",
        "True",
        "True False",
    ]
