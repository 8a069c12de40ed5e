"""What a report says about each run, and the table of all runs."""

import csv
import functools
import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from batch_rl.dataset.layout import RunFolder
from batch_rl.dataset.manifest import EnvironmentSpec, Manifest, is_in_colour, read_manifest
from batch_rl.dataset.shard import Shard, StoredEpisode
from batch_rl.envs.emulator import Emulator, stuck_frames
from batch_rl.envs.gym import gym_modules
from batch_rl.runs.metrics import Record, read_metrics
from batch_rl.system.arrays import Array
from batch_rl.system.wording import plain

_SAMPLED_SHARDS = 12  # Episodes and actions are read from this many shards, spread over the run.
_RANDOM_STEPS = 10_000
_NEVER_CLIPPED = ("Freeway", "IceHockey", "Pong", "Tennis")  # Their only rewards are 1 and -1.


@dataclass(frozen=True)
class RunSummary:
    folder: RunFolder
    manifest: Manifest
    metrics: list[Record]
    returns: Array  # Per sampled episode.
    lengths: Array
    action_counts: Array
    frames: list[Array]  # From early to late.

    @property
    def game(self) -> str:
        return self.manifest.environment.game

    @property
    def source(self) -> dict[str, Any]:
        """Empty for an online run."""
        return self.manifest.source or {}

    @property
    def data_kind(self) -> dict[str, str]:
        """Offline, what tells one kind of dataset from another, whatever its game and seed."""
        runs = self.source.get("runs", ())
        return {
            "data.played by": " and ".join(sorted({run["agent"] for run in runs})),
            "data.shards": str(sum(run["shards"] for run in runs)),
        }

    @property
    def clipped_data(self) -> bool:
        """Offline, whether the data's returns are sums of clipped rewards, and so are no scores."""
        imported = any(run["agent"] == "imported" for run in self.source.get("runs", ()))
        return imported and self.manifest.environment.clip_rewards and self.game not in _NEVER_CLIPPED

    def curve(self, key: str) -> tuple[Array, Array]:
        """Steps and values."""
        points = [(r["steps"], r[key]) for r in self.metrics if r.get(key) is not None]
        if key == "train_return" and not points:  # Imported data, or a user's own, has no metrics.
            shards = self.manifest.shards
            points = list(
                zip(np.cumsum([s.steps for s in shards]), (s.mean_return for s in shards), strict=True)
            )
        steps, values = np.array(points, float).reshape(-1, 2).T
        return steps, values

    def last(self, key: str) -> float | None:
        values = self.curve(key)[1]
        return float(values[-1]) if len(values) else None

    @property
    def data_return(self) -> float | None:
        """The mean return of the episodes that this run logged, or learned from."""
        shards = self.manifest.shards
        if shards:
            return float(np.average([s.mean_return for s in shards], weights=[s.episodes for s in shards]))
        return self.source.get("played_game_return", self.source.get("mean_return"))

    @property
    def playable(self) -> bool:
        """Whether random play can be measured without importing a module that the folder names."""
        spec = self.manifest.environment
        return spec.kind != "custom" and not gym_modules(spec)

    @property
    def normalised_return(self) -> float | None:
        """Offline, of the last policy: 0 is random play, and 1 the data's mean return."""
        score, data = self.last("eval_return"), self.data_return
        if not self.source or score is None or data is None or self.clipped_data or not self.playable:
            return None
        mean, error = random_return(self.manifest.environment)
        # Data no better than random play gives no scale to measure on.
        return (score - mean) / (data - mean) if data - mean > 2 * error else None


@functools.cache
def random_return(spec: EnvironmentSpec) -> tuple[float, float]:
    """The mean return of seeded random play under these settings, and its standard error."""
    emulator, rng = Emulator(spec), np.random.default_rng(0)
    returns: list[float] = []
    steps = 0
    while steps < _RANDOM_STEPS or len(returns) < 3:
        emulator.reset(len(returns))
        returns.append(0.0)
        ended = False
        while not ended:
            stuck = stuck_frames(spec, rng.random(1)).item()
            _, reward, ended, _ = emulator.step(int(rng.integers(spec.num_actions)), stuck)
            returns[-1] += reward
            steps += 1
    return float(np.mean(returns)), float(np.std(returns, ddof=1) / np.sqrt(len(returns)))


def read_run(folder: RunFolder) -> RunSummary:
    manifest = read_manifest(folder)
    spec, count = manifest.environment, len(manifest.shards)
    chosen = np.linspace(0, count - 1, min(count, _SAMPLED_SHARDS)).round().astype(int)
    shards = [Shard(folder, manifest, manifest.shards[i]) for i in chosen]
    action_counts = np.zeros(spec.num_actions, np.int64)
    for shard in shards:
        action_counts += np.bincount(shard.actions, minlength=spec.num_actions)
        action_counts[0] -= shard.info.rows - shard.info.steps  # Padding rows hold action 0.
    frames = []
    if (
        (len(spec.observation_shape) == 2 or is_in_colour(spec))
        and spec.observation_dtype == "uint8"
        and shards
    ):
        for place in np.linspace(0, len(shards), 6, endpoint=False):
            shard = shards[int(place)]
            if shard.frames_path.exists():  # A compact copy has none.
                episode = StoredEpisode(shard, int(place % 1 * shard.info.episodes))
                frames.append(episode.rows(spec.stack_size - 1 + episode.length * 2 // 3, 1)[0])
    return RunSummary(
        folder=folder,
        manifest=manifest,
        metrics=[record for record in read_metrics(folder) if record["iteration"] < manifest.iterations],
        returns=np.concatenate([[], *(shard.table.raw_return for shard in shards)]),
        lengths=np.concatenate([[], *(shard.table.length for shard in shards)]),
        action_counts=action_counts,
        frames=frames,
    )


def data_levels(runs: Sequence[RunSummary]) -> dict[str, float]:
    """The mean return of each kind of data that these offline runs learned from, by a name for it."""
    varied = [key for key in runs[0].data_kind if len({run.data_kind[key] for run in runs}) > 1]
    returns: dict[str, list[float]] = {}
    for run in runs:
        words = [run.source["subset"], *(f"{key.partition('.')[2]} {run.data_kind[key]}" for key in varied)]
        name = ", ".join(words + ["clipped rewards"] * run.clipped_data)
        if run.data_return is not None:
            returns.setdefault(name, []).append(run.data_return)
    return {name: float(np.mean(values)) for name, values in returns.items()}


def table_row(run: RunSummary) -> dict[str, Any]:
    manifest = run.manifest
    evaluated_offline = run.source and run.playable and run.last("eval_return") is not None
    return {
        "agent": manifest.agent,
        "subset": run.source.get("subset"),
        "game": run.game,
        "seed": manifest.seed,
        "mode": "offline" if run.source else "online",
        "sticky_actions": manifest.environment.sticky_probability > 0,
        "iterations": manifest.iterations,
        "data_steps": run.source.get("steps", manifest.num_steps),
        "train_return": run.last("train_return"),
        "eval_return": run.last("eval_return"),
        "data_return": run.data_return,
        "random_return": random_return(manifest.environment)[0] if evaluated_offline else None,
        "normalised_return": run.normalised_return,
        "train_steps_per_second": run.last("train_steps_per_second"),
        "path": str(run.folder.root),
    }


def to_csv(runs: Sequence[RunSummary]) -> str:
    def as_text(value: Any) -> Any:
        if not isinstance(value, str):
            return value
        # A spreadsheet would run a name that starts like a formula, also after blanks or an unquoted separator.
        text = re.sub(r"(?<=;)(?=\s*[=+@-])", "'", plain(value))
        return f"'{text}" if value.lstrip().startswith(("=", "+", "-", "@")) else text

    rows = [{name: as_text(value) for name, value in table_row(run).items()} for run in runs]
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()
