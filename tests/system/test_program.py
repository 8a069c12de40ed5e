"""Signals and closed streams, against the real command."""

import signal
import subprocess

import pytest
from helpers import TINY, digests, manifest, train_command, wait_for

pytestmark = pytest.mark.slow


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
def test_a_hang_up_stops_a_run_as_sigterm_does(tmp_path):
    with start(tmp_path, "Runner.num_iterations=100000") as process:
        try:
            wait_for((tmp_path / "metrics.jsonl").exists)
            process.send_signal(signal.SIGHUP)
            output = process.communicate(timeout=60)[0]
        finally:
            process.kill()
    assert process.returncode == 129 and "Finished iterations are saved" in output


def test_a_run_under_nohup_ignores_a_hang_up(tmp_path):
    with start(tmp_path, "Runner.num_iterations=40", before=["nohup"]) as process:
        wait_for((tmp_path / "manifest.json").exists)
        process.send_signal(signal.SIGHUP)
        assert manifest(tmp_path)["iterations"] < 40
        process.communicate(timeout=120)
    assert process.returncode == 0 and manifest(tmp_path)["iterations"] == 40


def test_a_closed_output_never_ends_a_run(tmp_path, tiny_run):
    with start(tmp_path) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.wait(120) == 0
    assert digests(tmp_path) == digests(tiny_run)
