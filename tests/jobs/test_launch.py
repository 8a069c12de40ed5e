import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import time

import psutil
import pytest
from helpers import BRIEF, as_flags, cli, digests, flip_byte, manifest, run, train_offline, wait_for

from batch_rl import UserError
from batch_rl.jobs import resources
from batch_rl.jobs._job import Job
from batch_rl.jobs._supervisor import Supervisor
from batch_rl.jobs.request import parse_seeds
from batch_rl.jobs.resources import Slots, plan_slots
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import read_status
from batch_rl.system.gpus import Gpus
from batch_rl.system.machine import core_ids

TINY = [
    "--gin_files=configs/cartpole.gin",
    *as_flags(["Runner.num_iterations=2", "Runner.training_steps=300", "Runner.evaluation_steps=0"]),
]


def states(root, capsys):
    capsys.readouterr()
    cli("status", root, "--json")
    return {run["name"]: run["state"] for run in json.loads(capsys.readouterr().out)}


def test_seeds():
    assert parse_seeds("0, 3-5,4") == [0, 3, 4, 5]
    for text in ("5-1", "one", "", "1-99999999", "1-1000000000"):
        with pytest.raises(UserError, match="--seeds"):
            parse_seeds(text)


@pytest.mark.parametrize(
    ("cores", "gigabytes", "num_envs", "max_parallel", "expected"),
    [
        (2, 24, 1, None, (2, 1)),
        (4, 24, 1, None, (5, 1)),
        (20, 64, 1, None, (5, 4)),
        (20, 4, 1, None, (2, 10)),
        (16, 64, 16, None, (3, 5)),
        (2, 1, 16, None, (1, 2)),
        (2, 24, 1, 5, (5, 1)),
    ],
)
def test_how_five_jobs_share_a_machine(monkeypatch, cores, gigabytes, num_envs, max_parallel, expected):
    monkeypatch.setattr(resources, "usable_cores", lambda: cores)
    monkeypatch.setattr(resources, "usable_memory", lambda: gigabytes * 10**9)
    assert plan_slots(5, num_envs, max_parallel, gpu=False) == expected


def test_jobs_on_accelerators_are_limited_by_their_room(monkeypatch):
    monkeypatch.setattr(resources, "usable_cores", lambda: 64)
    monkeypatch.setattr(resources, "usable_memory", lambda: 256 * 10**9)
    assert plan_slots(300, 1, None, gpu=True, room=(7,)) == (7, 9)
    assert plan_slots(300, 1, None, gpu=True, room=(40, 40)) == (32, 2)


@pytest.mark.parametrize(
    ("cores", "num_envs", "room", "expected"),
    [
        (8, 1, (40,), (5, 2)),
        (9, 1, (40,), (5, 2)),
        (6, 1, (), (5, 2)),
        (24, 16, (40,), (5, 6)),
        (4, 1, (40,), (3, 2)),
        (8, 1, (4,), (4, 2)),
        (1, 1, (40,), (1, 1)),
    ],
)
def test_five_seeds_on_a_gpu_leave_no_straggler(monkeypatch, cores, num_envs, room, expected):
    monkeypatch.setattr(resources, "usable_cores", lambda: cores)
    monkeypatch.setattr(resources, "usable_memory", lambda: 64 * 10**9)
    assert plan_slots(5, num_envs, None, gpu=True, room=room) == expected


@pytest.mark.parametrize(("jobs", "at_once"), [(3, 3), (7, 7), (8, 4), (10, 5), (15, 5), (17, 4), (300, 4)])
def test_a_short_last_round_joins_the_others(monkeypatch, jobs, at_once):
    monkeypatch.setattr(resources, "usable_cores", lambda: 8)
    monkeypatch.setattr(resources, "usable_memory", lambda: 64 * 10**9)
    assert plan_slots(jobs, 1, None, gpu=True, room=(40,)).parallel == at_once


def test_jobs_on_a_gpu_all_start_though_they_share_cores(tmp_path):
    # Each waits until all five have started.
    script = (
        "import glob, time\nfor _ in range(1200):\n"
        f"    if len(glob.glob('{tmp_path}/*/log.txt')) == 5: exit()\n    time.sleep(0.05)\nexit(1)"
    )
    jobs = [script_job(tmp_path / str(i), script) for i in range(5)]
    supervisor = Supervisor(jobs, Slots(5, 2), Gpus(True, ("0",)), 0)
    supervisor.run()
    assert not supervisor.failed


@pytest.mark.skipif(sys.platform != "linux" or len(core_ids()) < 2, reason="needs cores to pin")
def test_jobs_are_pinned_only_to_cores_that_are_known_to_be_ours(tmp_path, monkeypatch):
    script = "import os; print(sorted(os.sched_getaffinity(0)), os.environ['BATCH_RL_CORES_PER_RUN'])"

    def seen(count):
        jobs = [script_job(tmp_path / str(i), script) for i in range(count)]
        Supervisor(jobs, Slots(count, 1), Gpus(), 0).run()
        return [job.log.read_text().splitlines()[-1] for job in jobs]

    monkeypatch.setattr("batch_rl.system.machine._cgroup_values", lambda *_: [])
    assert seen(2) == [f"[{core}] 1" for core in core_ids()[:2]]
    monkeypatch.setenv("SLURM_CPUS_PER_TASK", "1")
    assert seen(1) == [f"{core_ids()} 1"]


def test_a_dry_run_and_refusals_write_nothing(tmp_path, capsys):
    root = f"--root={tmp_path}/my data"
    cli(
        "launch",
        root,
        "--games=breakout,Pong",
        "--gin_files=configs/dqn.gin",
        "--nosticky_actions",
        "--dry_run",
    )
    lines = capsys.readouterr().out.splitlines()
    assert lines[-2] == "It will hold no GPU."
    assert len(lines) == 13 and "of disk, in 14,300 files" in lines[-1]
    assert shlex.split(lines[10])[2:] == [
        "-m",
        "batch_rl.baselines.train",
        f"--base_dir={tmp_path}/my data/Pong/5",
        "--gin_files=configs/dqn.gin",
        "--game=Pong",
        "--seed=5",
        "--nosticky_actions",
    ]
    for flag, message in [
        ("--games=Pong,Brekout", "Did you mean Breakout"),
        ("--gin_bindings=Agent.gama=1", "Did you mean Agent.gamma"),
        ("--partition=gpu", "only to Slurm"),
    ]:
        with pytest.raises(UserError, match=message):
            cli("launch", root, "--gin_files=configs/dqn.gin", flag)
    assert not list(tmp_path.iterdir())


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux pins cores")
@pytest.mark.slow
def test_launch_relaunch_and_offline(tmp_path, capsys):
    data, game = tmp_path / "data", tmp_path / "data/CartPole-v1"
    assert cli("launch", f"--root={data}", "--seeds=1-2", *TINY, f"--max_parallel={len(core_ids())}") == 0
    assert states(data, capsys) == {"CartPole-v1/1": "finished", "CartPole-v1/2": "finished"}
    cores = manifest(game / "2")["platforms"][0]["platform"]["cores"]
    assert cores == max(1, len(core_ids()) // 2)

    # One job now has the machine to itself, and still keeps its core count.
    longer, before = "--gin_bindings=Runner.num_iterations=3", digests(game / "1", "**/*")
    assert cli("launch", f"--root={data}", "--seeds=2", *TINY, longer) == 0
    assert cli("launch", f"--root={data}", "--seeds=1-2", *TINY) == 0
    assert digests(game / "1", "**/*") == before
    assert [change["platform"]["cores"] for change in manifest(game / "2")["platforms"]] == [cores]
    assert manifest(game / "2")["iterations"] == 3
    pinned = ["taskset", "-c", ",".join(map(str, core_ids()[:cores]))]
    run(
        [
            *pinned,
            sys.executable,
            "-m",
            "batch_rl.baselines.train",
            f"--base_dir={tmp_path}/by_hand",
            "--seed=2",
            *TINY,
            longer,
        ]
    )
    assert digests(tmp_path / "by_hand") == digests(game / "2")
    with pytest.raises(UserError, match="other settings"):
        cli("launch", f"--root={data}", *TINY, "--gin_bindings=Agent.gamma=0.5")

    offline = (
        f"--root={tmp_path}/runs",
        f"--replay_root={data}",
        "--gin_files=configs/offline/bc.gin",
        *TINY[1:],
        "--subset=50%",
    )
    with pytest.raises(UserError, match=r"CartPole-v1/3 does not exist.*--seeds"):
        cli("launch", *offline)
    assert cli("launch", *offline, "--seeds=1-2") == 0
    for seed in (1, 2):
        record = manifest(tmp_path / f"runs/CartPole-v1/{seed}")
        assert (record["seed"], record["parents"][0]["path"]) == (seed, str(game / str(seed)))

    for iteration in (0, 1):
        flip_byte(game / f"1/checkpoints/checkpoint.{iteration}.npz")
    capsys.readouterr()
    assert cli("launch", f"--root={data}", "--seeds=1,3", *TINY, longer, "--max_retries=1") == 1
    assert (
        f"CartPole-v1/1 failed: {game}/1/checkpoints/checkpoint.1.npz is damaged" in capsys.readouterr().err
    )
    assert list(states(data, capsys).values()) == ["failed", "finished", "finished"]


def test_a_run_that_began_with_a_misnamed_subset_is_launched_again(tiny_run, tmp_path, monkeypatch, capsys):
    data = shutil.copytree(tiny_run, tmp_path / "data/CartPole-v1/1")
    flags = ("--subset=paper:1%", *BRIEF)
    with monkeypatch.context() as patch:  # As version 0.2.0 began it.
        patch.setattr("batch_rl.dataset.reader.check_share", lambda *_: None)
        train_offline(tmp_path / "runs/CartPole-v1/1", data, "--seed=1", *flags, config="bc.gin")
    command = (
        "launch",
        f"--root={tmp_path}/runs",
        f"--replay_root={tmp_path}/data",
        "--seeds=1",
        "--dry_run",
    )
    cli(*command, "--gin_files=configs/offline/bc.gin", *as_flags([*flags, "Runner.num_iterations=3"]))
    assert "1 to run" in capsys.readouterr().out


def test_a_run_that_lacks_its_last_evaluation_is_launched_again(cartpole_run, tmp_path, capsys):
    run = shutil.copytree(cartpole_run, tmp_path / "CartPole-v1/1")
    command = ("launch", f"--root={tmp_path}", "--seeds=1", f"--gin_files={run}/config.gin", "--dry_run")
    cli(*command)
    assert "1 finished" in capsys.readouterr().out
    (run / "metrics.jsonl").write_bytes((run / "metrics.jsonl").read_bytes()[:-50])
    cli(*command)
    assert "1 to run" in capsys.readouterr().out


def script_job(folder, script):
    return Job(folder.name, str(folder), (sys.executable, "-c", script), 1, 1)


def test_gpus_are_shared_out_in_turn(tmp_path):
    script = (
        "import os; print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['XLA_PYTHON_CLIENT_PREALLOCATE'])"
    )
    jobs = [script_job(tmp_path / str(i), script) for i in range(3)]
    Supervisor(jobs, Slots(len(core_ids()) + 3, 1), Gpus(True, ("3", "5")), 0).run()
    assert [job.log.read_text().splitlines()[-1] for job in jobs] == ["3 false", "5 false", "3 false"]


def test_a_larger_gpu_gets_more_jobs(tmp_path):
    jobs = [
        script_job(tmp_path / str(i), "import os; print(os.environ['CUDA_VISIBLE_DEVICES'])")
        for i in range(4)
    ]
    Supervisor(jobs, Slots(len(core_ids()) + 4, 1), Gpus(True, ("a", "b"), room=(1, 3)), 0).run()
    assert [job.log.read_text().splitlines()[-1] for job in jobs] == ["a", "b", "b", "b"]


def test_a_crashed_job_is_resumed_a_bounded_number_of_times(tmp_path):
    job = script_job(tmp_path, "import os; os.kill(os.getpid(), 9)")
    supervisor = Supervisor([job], Slots(1, 1), Gpus(), max_retries=2)
    supervisor.run()
    assert job.log.read_text().count("$ ") == 3
    assert "out of memory" in supervisor.failed[job]


@pytest.mark.parametrize(("error", "tries"), [("UserError", 1), ("Crash", 2), ("ValueError", 2)])
def test_a_job_is_tried_again_unless_it_was_refused(tmp_path, error, tries):
    script = (
        "from batch_rl.errors import *; from batch_rl.program import run_program\n"
        f"def body(): raise {error}('Mend it.')\nrun_program(body)"
    )
    supervisor = Supervisor([job := script_job(tmp_path, script)], Slots(1, 1), Gpus(), max_retries=1)
    supervisor.run()
    assert job.log.read_text().count("$ ") == tries and supervisor.failed[job].endswith("Mend it.")


def test_a_launch_that_cannot_use_wandb_starts_no_job(tmp_path, monkeypatch):
    def refuse(project):
        raise UserError("Log in first.")

    monkeypatch.setattr("batch_rl.jobs.launch.import_wandb", refuse)
    for executor in ("local", "slurm"):
        with pytest.raises(UserError, match="Log in first"):
            cli("launch", f"--root={tmp_path}", f"--executor={executor}", "--wandb", *TINY)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
@pytest.mark.slow
def test_a_launcher_that_ends_leaves_no_jobs(tmp_path, capsys, number):
    command = [
        sys.executable,
        "-m",
        "batch_rl",
        "launch",
        f"--root={tmp_path}",
        "--seeds=1-2",
        "--max_parallel=1",
        *TINY,
        "--gin_bindings=Runner.num_iterations=10000",
    ]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        try:
            folder = RunFolder(tmp_path / "CartPole-v1/1")
            wait_for(lambda: folder.checkpoints.exists())
            assert list(states(tmp_path, capsys).values()) == ["running", "not started"]
            job = psutil.Process(read_status(folder).pid)
            launcher.send_signal(number)
            assert launcher.wait(60) == (143 if number == signal.SIGTERM else -9)
        finally:
            launcher.kill()
    wait_for(lambda: not job.is_running() or job.status() == psutil.STATUS_ZOMBIE)
    assert list(states(tmp_path, capsys).values()) == ["stalled", "not started"]


def test_status_of_a_run_on_another_node(tmp_path, capsys):
    (tmp_path / ".job.json").write_text("{}")
    claim = tmp_path / ".lock/0.json"
    claim.parent.mkdir()
    for progress_age, heartbeat_age, expected in [
        (0, 0, "running"),
        (5000, 0, "stalled"),
        (0, 5000, "stalled"),
    ]:
        writer = {"machine": "far", "host": "far", "pid": 7}
        claim.write_text(json.dumps({**writer, "progress_time": time.time() - progress_age}))
        os.utime(claim, (time.time() - heartbeat_age,) * 2)
        assert list(states(tmp_path, capsys).values()) == [expected]
