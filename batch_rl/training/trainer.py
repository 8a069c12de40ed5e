"""What the online, offline and frozen trainers share: how a run is set up, and what `loop.py` asks of it."""

import abc
import contextlib
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from batch_rl.agents.learner import Learner
from batch_rl.agents.policy import Policy, Weights
from batch_rl.config.settings import Config
from batch_rl.config.settle import settle
from batch_rl.config.unread import check_reads
from batch_rl.dataset.reader import read_runs
from batch_rl.envs.gym import gym_modules
from batch_rl.envs.pool import count_workers
from batch_rl.play.evaluation import Evaluation
from batch_rl.replay.device import device_budget
from batch_rl.replay.selection import SelectedData
from batch_rl.replay.source import BatchSource
from batch_rl.runs.checkpoints import Checkpoint
from batch_rl.runs.identity import finished_so_far
from batch_rl.runs.policies import SavedPolicy
from batch_rl.runs.saved import named_arrays
from batch_rl.storage.discovery import PathLike, named_folder, refuse_hiding
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import EnvironmentSpec, Manifest
from batch_rl.storage.metrics_file import Metrics
from batch_rl.system.arrays import Array
from batch_rl.system.machine import usable_cores
from batch_rl.system.signals import StopFlag
from batch_rl.training.parents import first_weights, load_first_weights
from batch_rl.usercode.trust import ImportGuard

# Receives the steps taken in this iteration, and a recent return if there is one. It may raise to stop the run.
OnStep = Callable[[int, float | None], None]


@dataclass(frozen=True)
class RunPaths:
    """Where a run is written, and what it reads."""

    folder: RunFolder | None = None  # None for a run that is only checked or timed.
    replay_dirs: Sequence[PathLike] = ()
    init_checkpoint_dir: PathLike | None = None
    trust: bool = False  # Whether code that lies inside `replay_dirs` may run.
    behaviour_policy: SavedPolicy | None = None  # The one that the config names, if the caller has loaded it.

    def __post_init__(self) -> None:
        for data in self.replay_dirs:
            if self.folder:
                refuse_hiding(data, self.folder.root)

    def environment_code(self) -> contextlib.AbstractContextManager[None]:
        """Returns a context that imports the modules which playing the data's Gymnasium environment needs."""
        runs = read_runs(self.replay_dirs) if self.replay_dirs else []
        folders = [*map(named_folder, self.replay_dirs), *(folder.root for folder, _ in runs)]
        return ImportGuard(folders, self.trust).importing(gym_modules(runs[0][1].environment) if runs else [])


class Stopwatch:
    """Charges every moment of a loop to one of its parts, such as "acting"."""

    def __init__(self, parts: Iterable[str]):
        self.seconds = dict.fromkeys(parts, 0.0)
        self._last = time.perf_counter()

    def restart(self) -> None:
        self.seconds = dict.fromkeys(self.seconds, 0.0)
        self._last = time.perf_counter()

    def lap(self, part: str) -> None:
        """Charges the time since the last lap to `part`."""
        now = time.perf_counter()
        self.seconds[part] += now - self._last
        self._last = now


class Trainer(abc.ABC):
    """Builds and checks a run's agent, without starting an emulator or writing a file.

    Call `start` once. For each iteration then call `train`, and save `take_episodes`, `checkpoint` and `weights`.
    """

    activities: tuple[str, ...]  # What an iteration's time is spent on, including "logging" and "evaluating".
    learns = True
    workers = 0  # The processes that step its emulators.
    source: BatchSource  # Of a trainer that learns.

    def __init__(self, config: Config, paths: RunPaths, spec: EnvironmentSpec, data: SelectedData | None):
        """`spec` is the environment that the run plays, and `data` is the fixed data that it learns from."""
        self._begun = begun = finished_so_far(paths.folder) if paths.folder else None
        self._init_dir = paths.init_checkpoint_dir
        config = settle(config, spec, begun, inherits=bool(self._init_dir) and not config.offline)
        self.policy = Policy(config.agent, spec, config.runner.compute())
        self.notes: list[str] = []  # What the user should know before the run starts.
        if self.learns:
            self._learner = Learner(config.agent, config.optimizer, self.policy, config.runner.seed)
            self.notes += self._learner.check()
        self.config = config = check_reads(config, spec)
        self.evaluation = Evaluation.of_run(config, spec)
        self._first, notes = first_weights(self._init_dir, begun, self.policy, config)
        self.notes += notes
        # Lines that say what the run will do.
        self.header = [f"It begins from the weights in {self._first.path}"] if self._first else []
        self.manifest = Manifest(  # As it is before any iteration has finished.
            environment=spec,
            agent=config.agent.name,
            seed=config.runner.seed,
            offline=config.offline,
            settings=config.bindings,
            parents=(*([self._first] if self._first else ()), *(data.parents if data else ())),
            fixed_data=data.record if data else None,
            planned_iterations=config.runner.num_iterations,
        )
        self.watch = Stopwatch(self.activities)
        self._resources = contextlib.ExitStack()

    @property
    def evaluates_meanwhile(self) -> bool:
        """Whether each evaluation runs beside the next iteration. By default it does if there are cores to spare."""
        runner, accelerator = self.config.runner, self.policy.compute.accelerator
        if runner.concurrent_evaluation is not None:
            return runner.concurrent_evaluation
        busy = 2 + count_workers(runner.num_workers, self.policy.spec, runner.num_envs, accelerator)
        return accelerator and usable_cores() >= busy + 2  # On a CPU, updates use every core.

    def start(self, checkpoint: Checkpoint | None, stop: StopFlag) -> None:
        """Starts the learner afresh, or exactly where the checkpoint's iteration ended."""
        if checkpoint:
            self._learner.state = checkpoint.saved.tree("learner", self._learner.state_shapes())
        else:
            weights = load_first_weights(self._first, self._init_dir, self.policy) if self._first else None
            self._learner.initialise(weights)
        runner = self.config.runner
        on_device = self.policy.compute.accelerator and runner.training_steps
        self.source.load(device_budget(runner.device_replay_gb) if on_device else 0, stop)

    @abc.abstractmethod
    def train(self, iteration: int, on_step: OnStep) -> Metrics:
        """Trains one iteration. Its metrics include `train_steps`, `updates`, and the run's `steps` so far."""

    def take_episodes(self) -> list[EpisodeLog]:
        """Hands over the episodes that are the iteration's shard, or none if the run logs no steps."""
        return []

    def checkpoint(self) -> tuple[int, dict[str, Array]]:
        """Returns all that `start` needs to carry on from here: the tick that it has reached, and named arrays."""
        return 0, named_arrays("learner", self._learner.state)

    def weights(self) -> Weights:
        """Returns the acting weights, as a copy that later updates leave alone."""
        return self._learner.snapshot()

    def close(self) -> None:
        """Ends the trainer's threads and processes."""
        self._resources.close()
