"""Against the Slurm that scripts/slurm.sh starts. Never against a cluster that happens to be on the PATH."""

import os
import shlex
import shutil
import time
from types import SimpleNamespace

import psutil
import pytest
from helpers import as_flags, cli, digests, run, wait_for
from pretend import given, needs_mps, pretend_gpus

from batch_rl import UserError
from batch_rl.jobs._frozen import FrozenFiles
from batch_rl.jobs._job import Job, read_record
from batch_rl.jobs.slurm._task import Task
from batch_rl.jobs.slurm.commands import clean_environment, queued_jobs
from batch_rl.jobs.slurm.options import SlurmOptions, parse_minutes
from batch_rl.jobs.slurm.submission import Submission
from batch_rl.jobs.status import read_state, read_states
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.lock import is_alive, read_status
from batch_rl.system.gpus import Gpus
from batch_rl.system.machine import CORES_PER_RUN

needs_slurm = pytest.mark.skipif(
    not os.environ.get("BATCH_RL_TEST_SLURM"), reason="needs the Slurm of scripts/slurm.sh"
)


@pytest.mark.parametrize(
    ("text", "minutes"),
    [("90", 90), ("1:30", 2), ("12:00:00", 720), ("2-0", 2880), ("1-01:30", 1530), ("12h", 720)],
)
def test_time_limits(text, minutes):
    assert parse_minutes(text) == minutes


@pytest.mark.parametrize(
    "options",
    [
        {"time": "soon"},
        {"mem": "lots"},
        {"partition": "a\nrm -rf ~"},
        {"sbatch": ["comment=a\nb"]},
        {"sbatch": ["a b=c"]},
        {"sbatch": ["array=1"]},
        {"sbatch": ["parsable"]},
    ],
)
def test_bad_options_never_reach_a_job_script(options):
    with pytest.raises(UserError):
        SlurmOptions(**options)


@pytest.mark.parametrize(
    ("given", "passed"),
    [
        ("NONE", None),
        ("PATH,HOME", None),
        ("ALL,A=1", "ALL,A=1"),
        ("A=1,B", "ALL,A=1,B"),
        ("NONE,A=1", "ALL,A=1"),
    ],
)
def test_sbatch_export_can_only_add_variables(monkeypatch, given, passed):
    monkeypatch.setenv("SBATCH_EXPORT", given)
    assert clean_environment().get("SBATCH_EXPORT") == passed


def test_the_script_quotes_all_text_but_the_setup_lines(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("PATH", "")  # So that no cluster is asked for its limits.
    monkeypatch.setenv("PYTHONPATH", "/a b/$c")
    options = SlurmOptions(sbatch=["comment={{ 1 }}; $a", "export=NONE", "hold"], setup=["echo $A && ls"])
    jobs = [Job(name, name, (), 1, 1) for name in "ab"]
    root = tmp_path / "my $data"
    Submission(root, jobs, FrozenFiles(root), options, 1, SimpleNamespace(mps=False, max_retries=0)).dry_run()
    lines = capsys.readouterr().out.splitlines()
    assert {"#SBATCH --comment='{{ 1 }}; $a'", "#SBATCH --hold", "#SBATCH --array=0-1%2", "echo $A && ls"} < {
        *lines
    }
    assert any(line.startswith("export PYTHONPATH='") and line.endswith("/a b/$c'") for line in lines)
    assert shlex.split(lines[-3])[-1].startswith(f"{root}/.launches/tasks.")


@pytest.mark.parametrize(("restarts", "is_run"), [("", True), ("1", False)])
def test_a_task_skips_a_run_that_looks_finished_only_once_it_is_requeued(
    tiny_run, tmp_path, monkeypatch, restarts, is_run
):
    monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    job = Job("", str(shutil.copytree(tiny_run, tmp_path / "run")), ("true",), 5, 40)
    assert read_state(job.folder, "").state == "finished"
    Task([job], gpus=0, max_retries=0, usable_seconds=60)._supervise(Gpus())
    assert job.log.exists() == is_run


def launch(root, *flags, steps=400, iterations=4):
    bindings = (
        f"Runner.num_iterations={iterations}",
        f"Runner.training_steps={steps}",
        "Runner.evaluation_steps=0",
    )
    assert (
        cli("launch", f"--root={root}", "--gin_files=configs/cartpole.gin", *as_flags(bindings), *flags) == 0
    )
    return RunFolder(root / "CartPole-v1/1")


def slurm(root, *flags, **options):
    return launch(root, "--executor=slurm", "--seeds=1", "--cpus=1", "--mem=1G", *flags, **options)


def wait_until_gone(folder, warnings=0):
    """Meanwhile sends the job's first incarnations, once they train, the signal that precedes a time limit."""
    job, warned = read_record(folder).slurm_job, set()

    def gone():
        time.sleep(0.3)
        status = read_status(folder)
        if (
            status
            and is_alive(status)
            and status.steps_per_second
            and len(warned) < warnings
            and status.pid not in warned
        ):
            warned.add(status.pid)
            run(["scancel", "--signal=USR2", job])
        return job not in queued_jobs()

    try:
        wait_for(gone, seconds=240)
    finally:
        print(run(["scontrol", "show", "job", job]).stdout, run(["sinfo", "--list-reasons"]).stdout)
    return read_state(folder, "")


@needs_slurm
@pytest.mark.slow
def test_an_array_with_options_is_not_submitted_twice(tmp_path, capsys):
    root = tmp_path / "my data"
    flags = (
        "--seeds=1-3",
        "--runs_per_gpu=2",
        "--max_parallel=1",
        "--partition=test",
        "--account=lab",
        "--time=10",
        "--sbatch=comment=a; touch $HOME/b # it's\\",
        "--sbatch=ntasks-per-node=2",
        f"--setup=echo ready >> {tmp_path}/setup",
    )
    folder = slurm(root, *flags, iterations=1)
    shown = run(["scontrol", "show", "job", read_record(folder).slurm_job]).stdout
    for expected in (
        "Account=lab",
        "TimeLimit=00:10:00",
        "ArrayTaskThrottle=1",
        "Comment=a; touch $HOME/b # it's\\",
        "MinMemoryNode=1G",
    ):
        assert expected in shown
    slurm(root, *flags, iterations=1)
    assert "3 already queued or running, 0 to run" in capsys.readouterr().out
    assert [wait_until_gone(RunFolder(root / f"CartPole-v1/{seed}")).state for seed in (1, 2, 3)] == [
        "finished"
    ] * 3
    assert (tmp_path / "setup").read_text() == "ready\nready\n"
    assert (folder.root / "log.txt").read_text().count("$ ") == 1


@needs_slurm
@pytest.mark.slow
def test_a_requeued_job_ends_in_the_same_bytes(tmp_path, monkeypatch):
    # It is the second task of an array, whose first never starts.
    folder = slurm(tmp_path / "slurm", "--time=30", "--seeds=2,1", "--sbatch=hold", steps=600, iterations=6)
    run(["scancel", read_record(RunFolder(folder.root.with_name("2"))).slurm_job])
    run(["scontrol", "release", read_record(folder).slurm_job])
    wait_for(lambda: read_state(folder, "").iteration)
    process = psutil.Process(read_status(folder).pid)
    process.suspend()  # Or so short a run might finish before Slurm's warning arrives.
    try:
        run(["scancel", "--signal=USR2", read_record(folder).slurm_job])
        (log,) = tmp_path.glob("slurm/.slurm/*_log.out")
        wait_for(lambda: "Slurm warns of the end" in log.read_text())
    finally:
        process.resume()
    assert wait_until_gone(folder).state == "finished"
    assert "Resuming at iteration" in (folder.root / "log.txt").read_text()
    assert read_status(folder).slurm_restarts == "1"
    monkeypatch.setenv(CORES_PER_RUN, "1")  # As the job had.
    unbroken = launch(tmp_path / "local", "--seeds=1", steps=600, iterations=6)
    assert digests(folder.root) == digests(unbroken.root)


@needs_slurm
@pytest.mark.slow
def test_two_time_outs_with_no_new_shard_fail_and_name_the_time(tmp_path):
    folder = slurm(tmp_path, "--time=1", steps=10**8)
    state = wait_until_gone(folder, warnings=2)
    assert (
        state.state == "failed" and "2 times with no new shard. An iteration needs at least" in state.detail
    )


@needs_slurm
@pytest.mark.slow
def test_a_job_that_finds_no_gpu_fails_at_once_and_a_refusal_is_reported(tmp_path):
    (tmp_path / "jax_plugins").mkdir()
    (tmp_path / "jax_plugins/cuda.py").write_text("def initialize(): raise RuntimeError('No cuDNN.')")
    # The job starts with no variables, and the plugin is found only if srun keeps those that the script sets.
    setup = f"--setup=export PYTHONPATH=$PYTHONPATH:{tmp_path}"
    state = wait_until_gone(slurm(tmp_path, "--gpus=1", "--sbatch=export=NONE", setup))
    assert (state.state, state.iteration) == ("failed", 0)
    assert "asked for a GPU" in state.detail and "JAX says: RuntimeError: No cuDNN." in state.detail
    with pytest.raises(UserError, match=r"sbatch refused.*partition"):
        slurm(tmp_path, "--partition=nowhere")


@needs_slurm
@pytest.mark.slow
def test_status_says_what_to_do_once_slurm_has_cancelled_a_job(tmp_path, capsys):
    job = read_record(slurm(tmp_path, "--sbatch=begin=now+1hour")).slurm_job
    assert read_states(tmp_path)[0].detail == f"in the queue as Slurm job {job}"
    run(["scancel", job])
    wait_for(lambda: job not in queued_jobs())
    assert "cancelled or preempted. Launch again" in read_states(tmp_path)[0].detail
    capsys.readouterr()
    slurm(tmp_path, "--dry_run")
    assert "1 to run" in capsys.readouterr().out


@needs_slurm
@needs_mps
@pytest.mark.slow
def test_a_job_runs_an_mps_daemon_for_the_runs_that_share_its_gpu(tmp_path, monkeypatch):
    pretend_gpus(tmp_path / "gpus", monkeypatch)
    flags = "--gpus=1", "--runs_per_gpu=2", "--seeds=1-2", "--mps", "--setup=export CUDA_VISIBLE_DEVICES=0"
    folder = launch(
        tmp_path / "runs", "--executor=slurm", "--cpus=1", "--mem=2G", *flags, steps=20, iterations=1
    )
    assert wait_until_gone(folder).state == "finished"
    first, second = map(given, folder.root.parent.iterdir())
    assert first == second and first[:2] == ["GPU-a", "True"] and not os.path.exists(first[2])


def shown(folder):
    return run(["scontrol", "--all", "show", "job", read_record(folder).slurm_job]).stdout


@needs_slurm
@pytest.mark.slow
def test_a_launch_from_inside_an_allocation_onto_a_node_with_a_gpu(tmp_path, monkeypatch):
    inherited = {
        "SLURM_MEM_PER_CPU": "100",
        "SLURM_JOB_ID": "999999",
        "SLURM_JOB_GPUS": "0",
        "SLURM_NTASKS": "3",
        "SBATCH_ACCOUNT": "theirs",
        "SBATCH_PARTITION": "nowhere",
        "SBATCH_TIMELIMIT": "5",
        "SBATCH_EXPORT": "NONE",
    }
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif any('--base_dir' in word for word in sys.orig_argv):\n"
        "    print(*(f'{name}={value}' for name, value in os.environ.items()), sep='\\n')\n"
        "    print('cores', sorted(os.sched_getaffinity(0)))"
    )
    with monkeypatch.context() as patch:
        patch.delenv("JAX_PLATFORMS", raising=False)
        for name, value in {**inherited, "PYTHONPATH": str(tmp_path)}.items():
            patch.setenv(name, value)
        folder = slurm(tmp_path, "--partition=test", "--account=ours", "--time=UNLIMITED", iterations=1)
    assert all(field in shown(folder) for field in ("Partition=test", "Account=ours", "TimeLimit=UNLIMITED"))
    assert wait_until_gone(folder).state == "finished"
    seen = set((folder.root / "log.txt").read_text().splitlines())
    assert {"JAX_PLATFORMS=cpu", f"SLURM_CONF={os.environ['SLURM_CONF']}"} <= seen
    # This Slurm has no cgroups and pins nothing. The job keeps to its one core, but claims no particular one.
    assert {"BATCH_RL_CORES_PER_RUN=1", f"cores {sorted(os.sched_getaffinity(0))}"} <= seen
    assert not seen & {f"{name}={value}" for name, value in inherited.items()}


@needs_slurm
@pytest.mark.slow
def test_more_jobs_than_an_array_holds_in_a_hidden_partition(tmp_path, capsys):
    flags = ("--seeds=1-1003", "--partition=hidden", "--sbatch=begin=now+1hour", "--sbatch=comment=many")
    slurm(tmp_path, *flags)
    jobs = [read_record(RunFolder(folder)).slurm_job for folder in tmp_path.glob("CartPole-v1/*")]
    arrays = {job.partition("_")[0] for job in jobs}
    try:
        assert len(arrays) == 2 and len(set(jobs) & queued_jobs()) == 1003
        slurm(tmp_path, *flags)
        assert "1003 already queued or running, 0 to run" in capsys.readouterr().out
    finally:
        run(["scancel", *arrays])


@needs_slurm
@pytest.mark.slow
def test_a_dry_run_prints_the_script_and_refuses_what_sbatch_would(tmp_path, capsys):
    slurm(tmp_path, "--dry_run", "--partition=test", "--setup=module load mine")
    output = capsys.readouterr().out
    assert all(
        line in output for line in ("#SBATCH --partition=test", "module load mine", "sbatch accepts it.")
    )
    for flag in ("--partition=nowhere", "--mem=900G"):
        with pytest.raises(UserError, match="sbatch refused"):
            slurm(tmp_path, "--dry_run", flag)
    with pytest.raises(UserError, match="Slurm cannot log under"):
        slurm(tmp_path / "100%", "--dry_run")
    assert not list(tmp_path.iterdir())
