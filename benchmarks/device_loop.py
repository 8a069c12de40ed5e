"""For accelerator.py: runs a config's real loop, and prints its rate, the device's busy share and the memory."""

import argparse
import contextlib
import json
import os
import shutil
import subprocess
import time

import jax
import numpy as np
import psutil
from common import WARM_UP_STEPS

from batch_rl.config.load import load_config
from batch_rl.runs.platform import describe_platform
from batch_rl.system.gpus import jax_environment
from batch_rl.system.signals import StopFlag
from batch_rl.training.run import build_trainer
from batch_rl.training.trainer import RunPaths

SECONDS = 15


class TimeUp(Exception):
    pass


class Timer:
    """Stands in for `Learner.learn`. It times the loop a second at a time, and then ends it."""

    def __init__(self, learner):
        self.learner, self.learn = learner, learner.learn
        self.marks, self.updates, self.monitor = [], 0, None

    def __call__(self, *arguments):
        self.arguments = arguments
        losses = self.learn(*arguments)
        self.updates += len(arguments[1])
        if not self.marks or time.perf_counter() - self.marks[-1][0] > 1:
            self.learner.wait()
            self.marks.append((time.perf_counter(), self.updates))
            self.monitor = self.monitor or watch_gpu()
            if len(self.marks) > 3 and self.marks[-1][0] - self.marks[0][0] > SECONDS:
                raise TimeUp
        return losses

    @property
    def rate(self):
        """Updates per second. The median leaves out the seconds in which something was compiled."""
        seconds, updates = np.diff(self.marks, axis=0).T
        return np.median(updates / seconds)

    def rate_alone(self):
        """Updates per second if the last round is repeated, and the host has nothing else to do."""
        batches, due, *rest = self.arguments
        began, updates = time.perf_counter(), 0
        while time.perf_counter() - began < SECONDS / 3:
            self.learn(batches, [4] * len(due), *rest)  # At step 4 no target is synced.
            updates += len(due)
        self.learner.wait()
        return updates / (time.perf_counter() - began)


def watch_gpu():
    if jax.default_backend() != "gpu" or not shutil.which("nvidia-smi"):
        return None
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    query = ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits", "--loop=1", f"--id={gpu}"]
    return subprocess.Popen(["nvidia-smi", *query], stdout=subprocess.PIPE, text=True)


def utilisation(monitor):
    """The share of time in which any kernel ran, or None if the driver does not say, as on a MIG slice."""
    if not monitor:
        return None
    monitor.terminate()
    # The first reading covers the time before the loop.
    readings = [int(line) for line in monitor.communicate()[0].split() if line.isdigit()][1:]
    return np.median(readings) / 100 if readings else None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config")
    parser.add_argument("--gin_bindings", action="append", default=[])
    parser.add_argument("--replay_dir", action="append")
    flags = parser.parse_args()
    plan = ["Runner.training_steps=100000000", "Runner.evaluation_steps=0"]
    if not flags.replay_dir:
        plan += [f"Agent.min_replay_history={WARM_UP_STEPS}", "Agent.epsilon_decay_period=0"]
    config = load_config([flags.config], [*plan, *flags.gin_bindings], offline=bool(flags.replay_dir))
    with jax_environment(), config.activated():
        trainer = build_trainer(config, RunPaths(replay_dirs=flags.replay_dir or ()))
        timer = trainer._learner.learn = Timer(trainer._learner)
        with contextlib.closing(trainer):
            trainer.start(None, StopFlag())
            try:
                with contextlib.suppress(TimeUp):
                    trainer.train(0, lambda *_: None)
            finally:
                used = utilisation(timer.monitor)
            figures = {
                "updates": timer.rate,
                "steps": timer.rate * config.agent.update_period,
                "busy": timer.rate / timer.rate_alone(),
                "utilisation": used,
                "device_bytes": (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use"),
                "host_bytes": sum(
                    p.memory_info().rss for p in (psutil.Process(), *psutil.Process().children())
                ),
                "platform": describe_platform(trainer.policy.compute, {}).facts(),
            }
    print("FIGURES", json.dumps(figures))


if __name__ == "__main__":
    main()
