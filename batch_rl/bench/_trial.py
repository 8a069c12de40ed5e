"""A trial: a process that runs a config's real loop, and times it when it is told to.

It answers once it has warmed up, and again once it has been timed. It ends when its input closes. So several can be
timed over the same seconds, and none outlives its parent.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Mapping, Sequence
from typing import TypeVar

import msgspec
import psutil

from batch_rl.errors import UserError
from batch_rl.program import run_program
from batch_rl.system.gpus import gpu_utilisation
from batch_rl.usercode.modules import same_batch_rl

_Answer = TypeVar("_Answer")
_SECONDS_TO_END = 10


class Setup(msgspec.Struct):
    """What a trial's config and machine came to."""

    title: str
    device: str
    on_gpu: bool
    path: str
    precision: str
    deterministic: bool
    command_buffers: bool
    cores: int
    threads: int
    num_envs: int  # 0 offline.
    workers: int
    eval_workers: int  # 0 if it does not evaluate.
    evaluates_meanwhile: bool


class Timing(msgspec.Struct):
    rate: float  # Steps per second.
    host_bytes: int
    device_bytes: int | None
    utilisation: float | None  # The share of time in which the GPU ran any kernel, by its driver.


class Trial:
    """The parent's end. `flags` are those of `batch-rl bench`, and the `bindings` come after theirs."""

    def __init__(self, flags: argparse.Namespace, bindings: Sequence[str], variables: Mapping[str, str]):
        fields = {name: value for name, value in vars(flags).items() if not callable(value)}
        fields["gin_bindings"] = [*flags.gin_bindings, *bindings]
        answers, theirs = os.pipe()  # Not its output, since a user's network may print.
        self._answers, self._log = os.fdopen(answers, "rb"), tempfile.TemporaryFile("w+", errors="replace")  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "batch_rl.bench._trial", str(theirs), json.dumps(fields)],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=self._log,
            pass_fds=(theirs,),
            env={**os.environ, **same_batch_rl(), **variables},
        )
        os.close(theirs)

    def answer(self, kind: type[_Answer]) -> _Answer:
        if line := self._answers.readline():
            return msgspec.json.decode(line, type=kind)
        status = self._process.wait()
        self._log.seek(0)
        if status < 0:
            raise UserError(f"A trial was ended by {signal.Signals(-status).name}.")
        said = self._log.read().strip()
        _, found, message = f"\n{said}".partition("\nError: ")
        last_line = said.rpartition("\n")[2]
        raise UserError(message if found else last_line or f"A trial ended with status {status}.")

    def time(self, seconds: float) -> None:
        assert self._process.stdin
        with contextlib.suppress(ConnectionError):  # `answer` then says why it ended.
            os.write(self._process.stdin.fileno(), f"{seconds}\n".encode())

    def close(self) -> None:
        try:
            self._process.communicate(timeout=_SECONDS_TO_END)
        except subprocess.TimeoutExpired:  # It is still starting, or it hangs.
            self._process.kill()
            self._process.wait()
        self._answers.close()
        self._log.close()


def _serve() -> None:
    import jax

    from batch_rl.bench.timing import endless, warm_up_steps
    from batch_rl.config.flags import config_from_flags
    from batch_rl.system.machine import usable_cores
    from batch_rl.system.signals import StopFlag
    from batch_rl.training.trainer import RunPaths

    flags, steps, is_warm, is_over = argparse.Namespace(**json.loads(sys.argv[2])), 0, False, False
    config = config_from_flags(flags, offline=bool(flags.replay_dir) and not flags.online)

    def say(answer: Setup | Timing) -> None:
        os.write(int(sys.argv[1]), msgspec.json.encode(answer) + b"\n")

    def listen() -> None:
        nonlocal is_over
        try:
            for seconds in sys.stdin:
                began, before = time.perf_counter(), steps
                time.sleep(float(seconds))
                rate = (steps - before) / (time.perf_counter() - began)
                host = sum(p.memory_info().rss for p in (psutil.Process(), *psutil.Process().children()))
                device = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use")
                say(Timing(rate, host, device, gpu_utilisation() if jax.default_backend() == "gpu" else None))
        finally:
            is_over = True

    def on_step(taken: int, _: object) -> None:
        nonlocal steps, is_warm
        if is_over:
            sys.exit()
        if not is_warm and taken >= warm_up_steps(config):
            is_warm, compute = True, trainer.policy.compute
            evaluates = config.runner.evaluation_steps > 0
            setup = Setup(
                title=f"{config.agent.name} on {trainer.policy.spec.game}",
                device=jax.devices()[0].device_kind,
                on_gpu=jax.default_backend() == "gpu",
                path=compute.path,
                precision=compute.precision,
                deterministic=compute.deterministic,
                command_buffers=compute.command_buffers,
                cores=usable_cores(),
                threads=compute.threads or usable_cores(),
                num_envs=0 if config.offline else config.runner.num_envs,
                workers=trainer.workers,
                eval_workers=trainer.evaluation.workers(compute.accelerator) if evaluates else 0,
                evaluates_meanwhile=evaluates and trainer.evaluates_meanwhile,
            )
            say(setup)
        steps = taken

    paths = RunPaths(None, flags.replay_dir or (), flags.init_checkpoint_dir, flags.trust)
    threading.Thread(target=listen, daemon=True).start()
    with endless(config, paths) as trainer, contextlib.closing(trainer):
        trainer.start(None, StopFlag())
        trainer.train(0, on_step)


if __name__ == "__main__":
    run_program(_serve)
