"""Makes the catalogue's datasets that are missing: trains each game's agent, and logs the play of its saved policies.

A dataset that exists is never made again, since a name's bytes must not change. Run it again to resume. On another
kind of CPU, or with another number of cores, the agents learn other policies.
"""

import argparse
import json
import multiprocessing
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from batch_rl.agents.exploration import linear_epsilon
from batch_rl.agents.policy import Policy
from batch_rl.config.load import load_config
from batch_rl.envs.atari import POWER_ON
from batch_rl.envs.options import evaluation_noops, with_noops, with_sticky_actions
from batch_rl.envs.pool import Pool
from batch_rl.play.driver import Driver, Quota
from batch_rl.play.network_player import NetworkPlayer
from batch_rl.play.randomness import random_numbers, reset_seeds
from batch_rl.play.recorder import Recorder
from batch_rl.report._scales import published_scores
from batch_rl.runs.platform import describe_platform
from batch_rl.runs.policies import load_policy
from batch_rl.storage.appender import Appender
from batch_rl.storage.catalogue import CATALOGUE, RECIPE
from batch_rl.storage.episode import EpisodeLog
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import Manifest, read_manifest
from batch_rl.storage.metrics_file import read_metrics
from batch_rl.storage.provenance import Player
from batch_rl.storage.records import to_fields
from batch_rl.storage.shard import Shard
from batch_rl.storage.staged_folder import staged_folder
from batch_rl.system.machine import usable_cores

ROOT = Path(__file__).absolute().parents[1]
# The 2019 agent's mean training return over its last ten iterations. An expert must reach it.
LINES = {game: own["line"] for game, own in json.loads((ROOT / "benchmarks/lines.json").read_text()).items()}
ITERATIONS = {  # Of training.
    "Asterix": 105,
    "BattleZone": 76,
    "Breakout": 40,
    "DoubleDunk": 170,
    "NameThisGame": 79,
    "Phoenix": 151,
    "Pong": 46,
    "Qbert": 100,
    "Seaquest": 101,
}
ALSO_WITHOUT_STICKY = ("Asterix", "Breakout", "Pong", "Qbert", "Seaquest")
TRAINING_SEED = 101
EPSILON = 0.01  # As in the 2019 data, once its agent had stopped exploring.
SHARDS, STAGES, TRIALS = 5, 20, 5
KINDS = ("expert", "medium", "mixed")


class Stage(NamedTuple):
    iteration: int | None  # Of the saved policy. None plays at random.
    epsilon: float


Played = list[tuple[Stage, EpisodeLog]]


def mean_return(played: Played) -> float:
    return statistics.mean(episode.raw_return for _, episode in played)


def stalls(rewards: ArrayLike) -> bool:
    """Says whether over a third of the steps lie in stretches of more than 1,000 without a reward."""
    stretches = np.diff(np.flatnonzero(rewards), prepend=0, append=np.size(rewards))
    return bool(stretches[stretches > 1000].sum() > np.size(rewards) / 3)


def merit(played: Played) -> tuple[bool, float]:
    """Ranks play by its return, but below all others if it stalls: hiding until time is up teaches little."""
    return not stalls(np.concatenate([episode.raw_rewards for _, episode in played])), mean_return(played)


class Maker:
    """Makes one game's datasets, with or without sticky actions, from the `run` that trained its agent."""

    def __init__(self, run: RunFolder, sticky: bool, steps: int, catalogue: Path):
        self._run, self._trained, self._steps, self._catalogue = run, read_manifest(run), steps, catalogue
        self._metrics, self._sticky = read_metrics(run), sticky
        spec = with_sticky_actions(self._trained.environment, sticky)
        self._spec = with_noops(spec, evaluation_noops(spec))
        self._config = load_config(text=load_policy(run.root).config_text)
        self._policy = Policy(self._config.agent, self._spec, self._config.runner.compute())

    def _folder(self, kind: str) -> Path:
        return self._catalogue / f"{self._spec.game.lower()}-{kind}{'' if self._sticky else '-nosticky'}"

    def _episodes(self, stage: Stage, rng: np.random.Generator) -> Iterator[EpisodeLog]:
        """Plays without end. Each episode begins on a fresh console, so that any ale-py can play it again alone."""
        saved = None if stage.iteration is None else load_policy(self._run.root, stage.iteration)
        player = NetworkPlayer(self._policy, saved and saved.weights(self._policy), stage.epsilon)
        with self._config.activated(), Pool(self._spec, 1, logs=True) as pool:
            recorder = Recorder(self._spec)
            driver, randomness = Driver(pool, player, recorder), random_numbers(self._spec, 1, rng)
            while True:
                driver.reset(reset_seeds(rng.random(1)), {0: POWER_ON})
                for _ in driver.play(randomness, Quota(1, 0).must_rest):
                    pass
                yield from recorder.take_finished()

    def _play(self, stages: Sequence[Stage], steps: int, seed: int) -> Played:
        """Gives each stage an equal share of the steps, in whole episodes and with at least one.

        Without sticky actions, a short game may repeat an earlier one move for move. It is then left out.
        """
        rng, played, total, seen = np.random.default_rng(seed), [], 0, set()
        for number, stage in enumerate(stages, 1):
            for episode in self._episodes(stage, rng):
                if (moves := episode.actions.tobytes()) in seen:
                    continue
                seen.add(moves)
                played.append((stage, episode))
                total += episode.length
                if total >= steps * number / len(stages):
                    break
        return played

    def _seed(self, kind: str) -> int:
        return 1 + KINDS.index(kind) + len(KINDS) * (not self._sticky)

    def _play_for(self, kind: str, stages: Sequence[Stage]) -> Played:
        return self._play(stages, self._steps, self._seed(kind))

    def _trial(self, iteration: int, tenths: int = 1) -> Played:
        """Plays games that go into no dataset, for this many tenths of a dataset's steps."""
        return self._play([Stage(iteration, EPSILON)], self._steps * tenths // 10, seed=0)

    def _expert(self) -> Played:
        """Tries the policies whose iterations, with the two before them, scored highest in training.

        Where the winner's play stalls or misses the line, more policies get a trial, and the best of them a longer one.
        """
        returns = np.convolve([line["train_return"] for line in self._metrics], np.ones(3), "valid")
        rising = (np.argsort(returns) + 2).tolist()
        first = max(rising[-3:], key=lambda iteration: merit(self._trial(iteration)))
        played = self._play_for("expert", [Stage(first, EPSILON)])
        if merit(played) >= (True, LINES[self._spec.game]):
            return played
        lively = [not stalls(Shard(self._run, self._trained, info).rewards) for info in self._trained.shards]
        others = sorted((other for other in rising if other != first), key=lively.__getitem__)[-12:]
        finalists = sorted(others, key=lambda iteration: merit(self._trial(iteration)))[-4:]
        second = max(finalists, key=lambda iteration: merit(self._trial(iteration, tenths=4)))
        return max(played, self._play_for("expert", [Stage(second, EPSILON)]), key=merit)

    def _near(self, target: float, margin: float) -> int:
        """Searches for a policy whose trial's return is within `margin` of the `target`, or else for the nearest."""
        curve = np.array([line["train_return"] for line in self._metrics])
        tried: dict[int, float] = {}
        low, high = -1, len(curve)  # The policies that are known to lie below and above the target.
        while len(tried) < TRIALS and high - low > 1:
            by_curve = low + 1 + int(np.argmin(np.abs(curve[low + 1 : high] - target)))
            iteration = by_curve if not tried else (low + high) // 2
            tried[iteration] = mean_return(self._trial(iteration))
            if abs(tried[iteration] - target) < margin:
                break
            low, high = (iteration, high) if tried[iteration] < target else (low, iteration)
        return min(tried, key=lambda iteration: abs(tried[iteration] - target))

    def _medium(self, expert: float) -> Played:
        """Returns play whose return is 40% to 60% of the way from random play to the `expert`'s.

        A trial is short and can mislead. So where the whole play misses, the nearest policy's neighbours play too.
        """
        random = published_scores()[self._spec.game]["random"]
        target, margin = (random + expert) / 2, (expert - random) / 10
        waiting = [self._near(target, margin / 2)]
        tried: dict[int, Played] = {}
        while waiting and len(tried) < TRIALS:
            tried[waiting[0]] = self._play_for("medium", [Stage(waiting[0], EPSILON)])
            nearest = min(tried, key=lambda iteration: abs(mean_return(tried[iteration]) - target))
            if abs(miss := mean_return(tried[nearest]) - target) <= margin:
                return tried[nearest]
            neighbours = sorted((nearest - 1, nearest + 1), reverse=miss < 0)
            waiting = [
                other for other in neighbours if other not in tried and 0 <= other < len(self._metrics)
            ]
        found = {iteration: round(mean_return(played), 1) for iteration, played in tried.items()}
        raise SystemExit(
            f"No policy scores within {margin:.1f} of {target:.1f}. By iteration, they score {found}."
        )

    def _all_stages(self) -> list[Stage]:
        """Returns random play, and then policies that lie closer together early on, where most is learned."""
        agent, last, stages = self._config.agent, len(self._metrics) - 1, [Stage(None, 1.0)]
        for number in range(STAGES - 1):
            iteration = min(last, max(number, round(last * (number / (STAGES - 2)) ** 2)))
            line = self._metrics[iteration]
            steps = range(line["steps"] - line["train_steps"], line["steps"], 100)
            schedule = agent.min_replay_history, agent.epsilon_decay_period, agent.epsilon_train
            epsilon = statistics.mean(linear_epsilon(step, *schedule) for step in steps)
            stages.append(Stage(iteration, max(EPSILON, round(epsilon, 2))))
        return stages

    def make(self, kind: str) -> None:
        """Makes the dataset of this kind, unless it exists. `medium` needs `expert` first."""
        best = next(filter(Path.exists, map(self._folder, ("expert", "best"))), None)
        if kind == "expert" and not best:
            self._write(kind, self._expert())
        elif kind == "medium" and best and not self._folder(kind).exists():
            expert = json.loads((best / RECIPE).read_text())["played"][0]["mean_return"]
            self._write(kind, self._medium(expert))
        elif kind == "mixed" and not self._folder(kind).exists():
            self._write(kind, self._play_for(kind, self._all_stages()))

    def _write(self, kind: str, played: Played) -> None:
        episodes, mean = [episode for _, episode in played], mean_return(played)
        stages = dict.fromkeys(stage for stage, _ in played)
        folder = self._folder("best" if kind == "expert" and mean < LINES[self._spec.game] else kind)
        saved = (load_policy(self._run.root, s.iteration) for s in stages if s.iteration is not None)
        manifest = Manifest(
            environment=self._spec,
            agent=self._trained.agent,
            seed=self._seed(kind),
            protocol="not the 2019 protocol: saved policies of expert.gin played",
            parents=tuple(Player(checksum=policy.checksum, iteration=policy.iteration) for policy in saved),
        )
        lengths = np.array([episode.length for episode in episodes])
        shard_of = (lengths.cumsum() - lengths) * SHARDS // lengths.sum()
        with staged_folder(folder, []) as staging:
            appender = Appender(run := RunFolder(staging), None, manifest, spare=False)
            for shard in np.unique(shard_of):
                own = [episodes[number] for number in np.flatnonzero(shard_of == shard)]
                appender.commit(appender.write(own, describe_platform(self._policy.compute, {})))
                run.shard_file("observation", appender.manifest.shards[-1].index).unlink()
            shutil.rmtree(run.staging)
            (staging / RECIPE).write_text(json.dumps(self._recipe(played), indent=1) + "\n")
        print(
            f"{folder.name}: {lengths.sum():,} steps, {len(episodes):,} episodes, mean return {mean:,.1f}",
            flush=True,
        )

    def _recipe(self, played: Played) -> dict[str, object]:
        stages = []
        for stage in dict.fromkeys(stage for stage, _ in played):
            own = [(other, episode) for other, episode in played if other == stage]
            stages.append(
                {
                    **stage._asdict(),
                    "steps_trained": 0
                    if stage.iteration is None
                    else self._metrics[stage.iteration]["steps"],
                    "episodes": len(own),
                    "steps": sum(episode.length for _, episode in own),
                    "mean_return": mean_return(own),
                }
            )
        trained = {
            "steps": self._metrics[-1]["steps"],
            "minutes": round(sum(line["seconds"] for line in self._metrics) / 60),
            "platforms": [to_fields(change) for change in self._trained.platforms],
            "settings": self._trained.settings,
        }
        return {"made_by": "scripts/make_catalogue.py", "trained": trained, "played": stages}


def train(work: Path, game: str) -> RunFolder:
    run = RunFolder(work / game / str(TRAINING_SEED))
    flags = [
        f"--base_dir={run.root}",
        "--gin_files=configs/expert.gin",
        f"--game={game}",
        f"--seed={TRAINING_SEED}",
    ]
    length = f"--gin_bindings=Runner.num_iterations={ITERATIONS[game]}"
    subprocess.run([sys.executable, "-m", "batch_rl", "train", *flags, length], check=True)
    return run


def make(run: RunFolder, sticky: bool, kinds: Sequence[str], catalogue: Path) -> None:
    maker = Maker(run, sticky, 500_000, catalogue)
    for kind in kinds:
        maker.make(kind)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work", type=Path, help="a folder for the training runs, which take several GB each")
    parser.add_argument("--games", nargs="+", default=list(LINES), choices=LINES)
    parser.add_argument("--catalogue", type=Path, default=CATALOGUE, help="where the datasets go")
    flags = parser.parse_args()
    jobs = []
    for game in flags.games:
        stickiness = (True, False) if game in ALSO_WITHOUT_STICKY else (True,)
        if len(list(flags.catalogue.glob(f"{game.lower()}-*"))) < len(stickiness) * len(KINDS):
            run = train(flags.work, game)
            jobs += [(run, sticky, kinds) for kinds in (KINDS[:2], KINDS[2:]) for sticky in stickiness]
    with ProcessPoolExecutor(usable_cores(), multiprocessing.get_context("spawn")) as workers:
        for job in [workers.submit(make, *job, flags.catalogue) for job in jobs]:
            job.result()


if __name__ == "__main__":
    main()
