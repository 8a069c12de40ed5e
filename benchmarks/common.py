"""What the benchmarks share. Each side of a comparison runs in a process of its own."""

import contextlib
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from batch_rl.system.machine import usable_cores

HERE = Path(__file__).absolute().parent
WARM_UP_STEPS = 2_000  # Of random play, before anything is timed.
EPISODE_STEPS = 1_000  # An untrained agent can wait for ever to serve, so both sides' episodes are capped.
_TURN_SECONDS = 0.5
_side = threading.local()  # In `take_turns`, its `started` lists the processes of this thread's side.


def start(
    arguments: Sequence[object],
    *,
    python: str = sys.executable,
    cores: str | None = None,
    source: Path = HERE.parent,
    variables: Mapping[str, str] = {},
) -> subprocess.Popen[str]:
    """Starts Python with the batch_rl that is in `source`. -P keeps the working directory's from shadowing it."""
    paths = os.pathsep.join([str(HERE), str(source)])
    command = [*(["taskset", "-c", cores] if cores else []), python, "-P", *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": paths, "TF_CPP_MIN_LOG_LEVEL": "3", **variables}
    started = getattr(_side, "started", None)
    process = subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=environment,
        process_group=None if started is None else 0,
    )
    if started is not None:
        started.append(process)
    return process


def finish(process: subprocess.Popen[str]) -> str:
    output, _ = process.communicate()
    if process.returncode:
        sys.exit(f"{process.args!r} failed:\n{output}")
    return output


def peak_bytes(process: subprocess.Popen[str], kind: str = "rss") -> int:
    """Returns the largest sum of the memory of a process and its children. "pss" counts shared pages only once."""
    peak, read = 0, psutil.Process.memory_info if kind == "rss" else psutil.Process.memory_full_info
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):  # One of them has just ended.
            parent = psutil.Process(process.pid)
            peak = max(
                peak, sum(getattr(read(one), kind) for one in (parent, *parent.children(recursive=True)))
            )
        time.sleep(0.05)
    finish(process)
    return peak


def bindings(*settings: str) -> list[str]:
    return [f"--gin_bindings={setting}" for setting in settings]


NEAR_FREE = bindings("import near_free", "Agent.network=@NearFree", "Runner.compute_path='accelerator'")


def last_metrics(folder: Path) -> dict[str, Any]:
    return json.loads((folder / "metrics.jsonl").read_text().splitlines()[-1])


def train(folder: Path, *flags: str, offline: bool = False, **options: Any) -> dict[str, Any]:
    """Runs the real entry point, and returns its last iteration's metrics. `options` are those of `start`."""
    module = f"batch_rl.{'fixed_replay' if offline else 'baselines'}.train"
    finish(start(["-m", module, f"--base_dir={folder}", "--seed=0", *flags], **options))
    return last_metrics(folder)


def learning_flags(game: str, steps: int, config: str | Path = "dqn_adam.gin") -> list[str]:
    """Two iterations. The first warms up and compiles; the second learns at epsilon 0.01, logs and commits."""
    return [
        f"--gin_files={Path('configs', config)}",
        f"--game={game}",
        *bindings(
            "Runner.num_iterations=2",
            f"Runner.training_steps={steps}",
            "Runner.evaluation_steps=0",
            f"Runner.max_steps_per_episode={EPISODE_STEPS}",
            f"Agent.min_replay_history={WARM_UP_STEPS}",
            "Agent.epsilon_decay_period=0",
        ),
    ]


class Peer:
    """A function of peers.py, set up once in its own process and then timed on request."""

    def __init__(self, name: str, *arguments: object, python: str = sys.executable, cores: str | None = None):
        read, self._requests = os.pipe()
        paths = os.pathsep.join([str(HERE), str(HERE.parent)])
        self._process = subprocess.Popen(
            [
                *(["taskset", "-c", cores] if cores else []),
                python,
                HERE / "peers.py",
                name,
                *map(str, arguments),
            ],
            stdin=read,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env={**os.environ, "PYTHONPATH": paths, "TF_CPP_MIN_LOG_LEVEL": "3"},
        )
        os.close(read)
        self._answer()  # Its set-up must not overlap anyone's timing.

    def _answer(self) -> float:
        assert self._process.stdout
        lines = []
        for line in self._process.stdout:
            if "RATE " in line:
                return float(line.rpartition("RATE ")[2])
            lines.append(line)
        sys.exit(f"{self._process.args!r} failed:\n{''.join(lines)}")

    def rate(self, what: str = "run") -> float:
        os.write(self._requests, f"{what}\n".encode())
        return self._answer()

    def close(self) -> None:
        os.close(self._requests)
        self._process.communicate()


@contextlib.contextmanager
def bare_emulation(game: str) -> Iterator[tuple[Callable[[], float], Callable[[], float]]]:
    """Yields two functions that time ALE and the preprocessing alone: on one core, and on all."""
    with contextlib.ExitStack() as stack:
        peers = [
            stack.enter_context(contextlib.closing(Peer("bare_emulator", game)))
            for _ in range(usable_cores())
        ]
        threads = stack.enter_context(ThreadPoolExecutor(len(peers)))
        yield peers[0].rate, lambda: sum(threads.map(Peer.rate, peers))


def take_turns(sides: Mapping[str, Callable[[], float]]) -> dict[str, float]:
    """Measures rates at the same time, while each side's processes have the whole machine for half a second in turn.

    A shared machine's speed can drift by 20% in a minute, and this way all sides meet the same drift. A side that has
    ended keeps its turns, so each gets the same share of the wall time, which `compare` allows for.
    """
    started: dict[str, list[subprocess.Popen[str]]] = {name: [] for name in sides}

    def measure(name: str) -> float:
        _side.started = started[name]
        return sides[name]()

    def send(names: Iterable[str], number: int) -> None:
        for process in (process for name in names for process in started[name] if process.returncode is None):
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, number)

    with ThreadPoolExecutor(len(sides)) as pool:
        rates = {name: pool.submit(measure, name) for name in sides}
        try:
            for turn in itertools.takewhile(
                lambda _: not all(r.done() for r in rates.values()), itertools.cycle(sides)
            ):
                send(sides.keys() - {turn}, signal.SIGSTOP)
                send([turn], signal.SIGCONT)
                time.sleep(_TURN_SECONDS)
        finally:
            send(sides, signal.SIGKILL)
    return {name: rate.result() for name, rate in rates.items()}


def compare(
    title: str,
    unit: str,
    sides: Mapping[str, Callable[[], float]],
    repeats: int,
    *,
    in_turns: bool = False,
    by_wall_time: bool = True,
) -> None:
    """Times the sides one after another, or `in_turns`. Prints medians, and each side's ratio to the first."""
    rounds = [
        take_turns(sides) if in_turns else {name: measure() for name, measure in sides.items()}
        for _ in range(repeats)
    ]
    base, scale = next(iter(sides)), len(sides) if in_turns and by_wall_time else 1
    print(title)
    for name in sides:
        ratios = [entry[name] / entry[base] for entry in rounds]
        spread = (
            f"{statistics.median(ratios):5.2f}x ({min(ratios):.2f}-{max(ratios):.2f})" if name != base else ""
        )
        print(
            f"  {name:42}{scale * statistics.median(entry[name] for entry in rounds):9,.1f} {unit}  {spread}",
            flush=True,
        )
