"""`batch-rl bench --tune`. No rate here is a real one that a test depends on."""

import re
import sys

import msgspec
import pytest
from helpers import cli
from pretend import needs_mps, pretend_gpus
from torsos import STRIDED

from batch_rl import UserError
from batch_rl.bench import _checks, tuning
from batch_rl.bench._checks import Check, check_accelerator
from batch_rl.bench._trial import Setup, Timing

H100 = Setup("dqn on Pong", "H100", True, "accelerator", "float32", True, False, 16, 16, 16, 8, 4, True)
GAINS = {
    "Runner.num_workers=16": 1.2,
    "Runner.num_workers=15": 1.1,
    "Runner.num_workers=4": 1.04,
    "Runner.command_buffers=True": 1.5,
    "Runner.precision=tensorfloat32": 2,
}


class Scripted:
    """A trial on a GPU whose rate is 1,000 steps a second, times the `GAINS`, and times 1.5 under MPS."""

    def __init__(self, flags, bindings, variables):
        self.bindings, self.rate = bindings, 1500 if "CUDA_MPS_PIPE_DIRECTORY" in variables else 1000
        for binding in bindings:
            self.rate *= GAINS.get(binding, 1)

    def answer(self, kind):
        if "Runner.precision=bfloat16" in self.bindings:
            raise UserError("Out of memory.")
        return H100 if kind is Setup else Timing(self.rate, 10**9, 2 * 10**9, 0.37)

    def time(self, seconds): ...
    def close(self): ...


@needs_mps
@pytest.mark.parametrize("passes", [True, False])
def test_the_advice_follows_the_rates_and_keeps_apart_what_changes_numbers(
    tmp_path, monkeypatch, capsys, passes
):
    pretend_gpus(tmp_path / "gpus", monkeypatch)
    monkeypatch.setattr(tuning, "Trial", Scripted)
    monkeypatch.setattr(
        tuning, "check_accelerator", lambda *settings: [Check("Check", passes, f"with {settings}")]
    )
    assert cli("bench", "--tune", "--gin_files=configs/dqn_fast.gin") == (not passes)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    workers, buffers, precision = (
        f"--gin_bindings={binding}" for binding in GAINS if "15" not in binding and "=4" not in binding
    )
    meanwhile = "--gin_bindings=Runner.concurrent_evaluation=True"
    assert {
        "As configured 1,000 steps/s 1.00x 1 GB on the host, 2 GB on the device, the GPU 37% busy",
        "Runner.num_workers=4 1,040 steps/s 1.04x same numbers",
        "Runner.deterministic=False 1,000 steps/s 1.00x changes the numbers from one run to the next",
        "Runner.precision=bfloat16 failed: Out of memory.",
        "Five runs, taking turns 7,500 steps/s 7.50x all together; same numbers",
        "Five runs, under MPS 11,250 steps/s 11.25x all together; same numbers",
        f"Check: {'ok' if passes else 'FAILED'}, with ('float32', True, True)",
        f"Faster, with the same numbers: {workers} {buffers} {meanwhile}",
        f"Fastest, with other numbers: {workers} {buffers} {precision} {meanwhile}",
        "For five seeds on one GPU, with one named in CUDA_VISIBLE_DEVICES, give `batch-rl launch`: "
        f"--max_parallel=5 --mps {buffers}",
    } <= set(lines)


@needs_mps
def test_what_failed_earns_no_advice_and_loses_none(tmp_path, monkeypatch, capsys):
    class Failing(Scripted):
        def answer(self, kind):
            if self.rate == 1500 * 1.5 or len(self.bindings) == 3:  # Under MPS, and all the best together.
                raise UserError("Out of memory.")
            return super().answer(kind)

    def crash(*_):
        raise UserError("It crashed.")

    pretend_gpus(tmp_path / "gpus", monkeypatch)
    monkeypatch.setitem(GAINS, "Runner.precision=tensorfloat32", 1.6)  # Less than the safe two's 1.8.
    monkeypatch.setattr(tuning, "Trial", Failing)
    monkeypatch.setattr(tuning, "check_accelerator", crash)
    assert cli("bench", "--tune", "--gin_files=configs/dqn_fast.gin") == 1
    output = capsys.readouterr().out
    assert "FAILED, since they could not run. It crashed." in output and "Faster, with the same" in output
    assert "there is no advice on it" in output and "Fastest" not in output


@pytest.mark.parametrize(
    ("envs", "workers", "eval_workers", "expected"),
    [(16, 8, 0, [0, 4, 15, 16]), (16, 8, 8, [15, 16]), (1, 0, 8, [8]), (1, 1, 8, []), (1, 1, 0, [0])],
)
def test_no_choice_takes_workers_from_evaluation(envs, workers, eval_workers, expected):
    setup = msgspec.structs.replace(H100, num_envs=envs, workers=workers, eval_workers=eval_workers)
    assert [c.value for c in tuning.choices(setup) if c.setting == "num_workers"] == expected


@pytest.mark.slow
def test_a_failed_trial_gives_its_whole_error(tmp_path, monkeypatch):
    (tmp_path / "lacking.py").write_text(
        "import gin\n@gin.configurable\ndef loss(inputs):\n    return {}['x']\n"
    )
    monkeypatch.chdir(tmp_path)
    flags = (
        "--gin_files=configs/cartpole.gin",
        "--gin_bindings=import lacking",
        "--gin_bindings=Agent.loss=@loss",
    )
    with pytest.raises(UserError, match=r"(?s)^Agent.loss failed.*lacking.py.*KeyError: 'x'"):
        cli("bench", "--tune", *flags)


@pytest.mark.slow
def test_real_trials_run_with_each_choice(monkeypatch, capsys):
    monkeypatch.setattr(tuning, "choices", lambda setup: [tuning.Choice("num_workers", setup.workers - 1)])
    assert cli("bench", "--tune", "--gin_files=configs/cartpole.gin", "--seconds=6") == 0
    output = capsys.readouterr().out
    assert "Tuning dqn on CartPole-v1: cpu" in output
    assert len(re.findall(r"As configured.* [1-9][\d,]* steps/s", output)) == 2
    assert re.search(r"num_workers=-1 +failed: .*num_workers", output)


@pytest.mark.slow
def test_the_checks_pass_on_the_stand_in_and_fail_where_it_computes_something_else(monkeypatch):
    train = _checks._train
    monkeypatch.setenv("PYTHONPATH", ":".join(sys.path))
    runs = {}

    def remembered(run, flags, bindings, **options):
        runs[run.name] = train(run, flags, bindings, **options)
        return runs[run.name]

    monkeypatch.setattr(_checks, "_train", remembered)
    small = ["import torsos", *STRIDED, "Environment.screen_size=24"]
    assert [check.passed for check in check_accelerator("float32", True, True, small)] == [True, True]
    for name in ("device", "resumed"):
        runs[name] = {key: values * 1.01 for key, values in runs[name].items()}
    monkeypatch.setattr(_checks, "_train", lambda run, *_, **__: runs[run.name])
    monkeypatch.setattr(_checks, "read_metrics", lambda _: [{"loss": 1.0}])
    assert [check.passed for check in check_accelerator("float32", True, True)] == [False, False]
    assert [check.passed for check in check_accelerator("bfloat16", False, True)] == [True, True]
