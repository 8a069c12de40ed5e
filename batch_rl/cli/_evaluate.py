"""Plays a saved policy in the game and settings that it was trained for. Needs no replay files."""

import argparse
import json
import sys

import numpy as np

from batch_rl.experiment._flags import add_policy_flags, positive
from batch_rl.experiment._machine import prepare_jax
from batch_rl.experiment._progress import ProgressBar


def add_flags(parser: argparse.ArgumentParser) -> None:
    add_policy_flags(parser)
    parser.add_argument("--episodes", type=positive, default=30, metavar="N", help="default: 30")
    parser.add_argument("--epsilon", type=float, help="default: the run's Agent.epsilon_eval")
    parser.add_argument("--noop_max", type=int, metavar="N", help="start with 0 to N frames of no action")
    parser.add_argument("--json", action="store_true")


def run(flags: argparse.Namespace) -> None:
    prepare_jax()
    from batch_rl.experiment._evaluation import SAME_TRAJECTORY
    from batch_rl.experiment._saved import load_policy
    from batch_rl.experiment._wording import on_or_off
    from batch_rl.tools._policies import evaluate

    saved = load_policy(flags.path, flags.iteration)
    with ProgressBar() as bar:
        evaluation, scores = evaluate(
            saved,
            episodes=flags.episodes,
            epsilon=flags.epsilon,
            sticky_actions=flags.sticky_actions,
            noop_max=flags.noop_max,
            seed=flags.seed,
            on_step=lambda steps, episodes: bar.show(episodes / flags.episodes, f"{steps:,} steps"),
        )
    returns, spec = np.array(scores.returns), evaluation.spec
    result = {
        "policy": str(saved.saved.path),
        "iteration": saved.iteration,
        "game": spec.game,
        "sticky_actions": spec.sticky_probability > 0,
        "epsilon": evaluation.epsilon,
        "noop_max": evaluation.noop_max,
        "episodes": len(returns),
        "mean_return": returns.mean(),
        "std_return": returns.std(),
        "returns": scores.returns,
        "lengths": scores.lengths,
    }
    if flags.json:
        print(json.dumps(result))
    else:
        print(
            f"{saved.saved.path}: {spec.game}, sticky actions {on_or_off(spec)}, epsilon {evaluation.epsilon:g}"
        )
        print(
            f"Return over {len(returns)} episodes: mean {returns.mean():,.2f}, standard deviation "
            f"{returns.std():,.2f}, min {returns.min():g}, median {np.median(returns):g}, max {returns.max():g}"
        )
    if scores.all_alike:
        print(f"Warning: {SAME_TRAJECTORY}", file=sys.stderr)
