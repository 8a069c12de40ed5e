"""`batch_rl.train` and `batch_rl.train_offline`."""

import logging
import os
import re
import signal
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gin
import numpy as np
import psutil
import pytest
from helpers import BRIEF, SMALL_ATARI, as_flags, cli, digests, manifest, metrics

import batch_rl
from batch_rl import UserError
from batch_rl.agents import dqn_loss

ALL_BUT_TIMINGS = ("replay_logs/*", "meta/*", "policies/*", "config.gin", "manifest.json")
TINY = [
    "Runner.num_iterations=2",
    "Runner.training_steps=60",
    "Runner.evaluation_steps=0",
    "Agent.min_replay_history=20",
]


@gin.configurable
def marked_loss(inputs, mark=0.0):
    return dqn_loss(inputs), {"mark": np.float32(mark)}


def tiny(folder, *bindings, **options):
    return batch_rl.train(
        folder, gin_files=["configs/cartpole.gin"], gin_bindings=[*TINY, *bindings], **options
    )


def marked(folder, mark, **options):
    bindings = ["Agent.loss=@marked_loss", *([f"marked_loss.mark={mark}"] if mark else [])]
    return [line["mark"] for line in tiny(folder, *bindings, **options)]


def test_it_writes_the_commands_bytes_and_reports_each_iteration(atari_run, tmp_path):
    seen = []
    result = batch_rl.train(
        tmp_path,
        gin_files=["configs/dqn_adam.gin"],
        gin_bindings=[*SMALL_ATARI[2:], "Runner.policy_period=1"],
        game="Breakout",
        seed=1,
        on_iteration=lambda line: seen.append((line, manifest(tmp_path)["iterations"])),
    )
    assert digests(tmp_path, *ALL_BUT_TIMINGS) == digests(atari_run, *ALL_BUT_TIMINGS)
    assert result == metrics(tmp_path)
    assert seen == list(zip(result, [1, 2, 3], strict=True))


@pytest.mark.slow
def test_offline_it_writes_the_commands_bytes(tiny_run, tmp_path):
    flags = (f"--replay_dir={tiny_run}", "--gin_files=configs/offline/bc.gin", "--subset=50%", "--seed=3")
    cli("train-offline", f"--base_dir={tmp_path}/command", *flags, *as_flags(BRIEF))
    seen = []
    result = batch_rl.train_offline(
        tmp_path / "call",
        replay_dir=tiny_run,
        gin_files=["configs/offline/bc.gin"],
        gin_bindings=BRIEF,
        subset="50%",
        seed=3,
        on_iteration=seen.append,
    )
    assert digests(tmp_path / "call", *ALL_BUT_TIMINGS) == digests(tmp_path / "command", *ALL_BUT_TIMINGS)
    assert [line["loss"] for line in result] == [line["loss"] for line in metrics(tmp_path / "command")]
    assert seen == result


def test_arguments_as_a_sweep_passes_them(tmp_path):
    batch_rl.train(
        str(tmp_path),
        gin_files=Path("configs/random.gin"),
        gin_bindings="Runner.num_iterations=1\nRunner.training_steps=1\nRunner.max_steps_per_episode=5",
        game=np.str_("Qbert"),
        seed=np.int64(7),
        sticky_actions=np.False_,
    )
    found = manifest(tmp_path)
    assert (found["environment"]["game"], found["seed"], found["environment"]["sticky_probability"]) == (
        "Qbert",
        7,
        0,
    )


@pytest.mark.parametrize("concurrent", [False, True])
@pytest.mark.slow
def test_a_callback_that_raises_stops_a_run_that_can_resume(tmp_path, concurrent):
    def prune(line):
        line.clear()
        raise TimeoutError

    options = (
        "Runner.num_iterations=3",
        "Runner.evaluation_steps=20",
        f"Runner.concurrent_evaluation={concurrent}",
    )
    with pytest.raises(TimeoutError):
        tiny(tmp_path / "parts", *options, on_iteration=prune)
    seen = []
    resumed = tiny(tmp_path / "parts", *options, on_iteration=lambda line: seen.append(line.pop("iteration")))
    assert seen == [1, 2] and [line["iteration"] for line in resumed] == [0, 1, 2]
    whole = tiny(tmp_path / "whole", *options)
    assert [line["eval_return"] for line in resumed] == [line["eval_return"] for line in whole]
    assert tiny(tmp_path / "whole", *options, on_iteration=prune) == whole  # Nothing is left to do.


def process_state():
    return {
        "environment": dict(os.environ),
        "path": list(sys.path),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM, signal.SIGUSR2)],
        "threads": set(threading.enumerate()),
        "children": psutil.Process().children(),
        "open files": sorted(file.path for file in psutil.Process().open_files()),
        "gin": (gin.config_str(), gin.config_is_locked()),
        "hooks": (warnings.formatwarning, sys.stdout, sys.excepthook, list(logging.root.handlers)),
    }


@pytest.mark.slow
def test_calls_leave_nothing_behind_and_ignore_the_callers_gin(tmp_path, monkeypatch, request):
    monkeypatch.delenv("XLA_FLAGS", raising=False)
    request.addfinalizer(gin.clear_config)
    gin.parse_config("marked_loss.mark = 9")
    gin.finalize()
    before = process_state()
    during = []
    assert marked(tmp_path / "a", 2, on_iteration=lambda _: during.append(process_state()["signals"])) == [
        2,
        2,
    ]
    assert marked(tmp_path / "b", None) == [0, 0]
    threaded = (
        "Runner.num_workers=1",
        "Runner.compute_path='accelerator'",
        "Runner.concurrent_evaluation=True",
    )
    with pytest.raises(ZeroDivisionError):
        tiny(
            tmp_path / "c",
            "import json",
            *threaded,
            "Runner.evaluation_steps=9",
            on_iteration=lambda _: 1 / 0,
        )
    assert process_state() == before and during == [before["signals"]] * 2


@pytest.mark.slow
def test_runs_on_threads_keep_their_own_settings(tmp_path):
    both_running = threading.Barrier(2, timeout=120)
    with ThreadPoolExecutor(4) as pool:
        own = [pool.submit(marked, tmp_path / f"own{mark}", mark) for mark in (1, 2)]
        plain = [
            pool.submit(tiny, tmp_path / f"{seed}", seed=seed, on_iteration=lambda _: both_running.wait())
            for seed in (1, 2)
        ]
    assert [future.result() for future in own] == [[1, 1], [2, 2]]
    for seed, future in zip((1, 2), plain, strict=True):
        alone = tiny(tmp_path / f"alone{seed}", seed=seed)
        assert [line["loss"] for line in future.result()] == [line["loss"] for line in alone]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"game": "Brekout"}, "Did you mean Breakout?"),
        ({"seed": -1}, "Runner.seed must be between 0"),
        ({"sticky_actions": "maybe"}, "must be True or False"),
        ({"gin_bindings": {"Agent.gamma": 0.5}}, "gin_bindings must be a list of strings"),
        ({"gin_files": [3]}, "gin_files must be a list of strings"),
        ({"gin_files": ["nowhere.gin"]}, "There is no gin file"),
        ({"on_iteration": []}, "on_iteration must be a function"),
        ({"base_dir": None}, "base_dir must name the run's folder"),
    ],
)
def test_mistakes_raise_and_write_nothing(tmp_path, arguments, message):
    with pytest.raises(UserError, match=re.escape(message)):
        batch_rl.train(**{"base_dir": tmp_path, "game": "Pong", **arguments})
    assert not list(tmp_path.iterdir())


def test_offline_needs_data(tmp_path):
    with pytest.raises(UserError, match="replay_dir is empty"):
        batch_rl.train_offline(tmp_path, replay_dir=[])
