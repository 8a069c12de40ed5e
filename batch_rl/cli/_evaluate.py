"""Plays a saved policy in the game and settings that it was trained for, and keeps the result for `report`."""

import argparse
import dataclasses
import json
import statistics

from batch_rl.config.flags import add_policy_flags
from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.console.wording import on_or_off
from batch_rl.errors import UserError


def add_flags(parser: Parser) -> None:
    add_policy_flags(parser)
    parser.count("--episodes=N", "how many games to play", default=30)
    parser.option(
        "--epsilon", "the chance of a random action; default: the run's Agent.epsilon_eval", type=float
    )
    parser.option(
        "--noop_max=N",
        "start each game with 0 to N frames of no action; default: the run's Runner.eval_noop_max",
        type=int,
    )
    parser.switch("--json", "print the result as JSON, with each game's return")


def run(flags: argparse.Namespace) -> None:
    from batch_rl.play.saved_policy import evaluate, open_policy
    from batch_rl.runs.evaluations import keep_evaluation

    policy, guard = open_policy(flags.path, flags.iteration, flags.trust)
    result, warnings = evaluate(
        policy,
        guard,
        episodes=flags.episodes,
        epsilon=flags.epsilon,
        sticky_actions=flags.sticky_actions,
        noop_max=flags.noop_max,
        seed=flags.seed or 0,
    )
    try:  # Before printing, since the reader of a pipe may have gone.
        keep_evaluation(
            policy,
            epsilon=result.epsilon,
            sticky_actions=result.sticky_actions,
            noop_max=result.noop_max,
            seed=flags.seed or 0,
            returns=result.returns,
        )
    except UserError as error:
        say(f"Note: The result is not kept for reports. {error}", error=True)
    if flags.json:
        print(json.dumps(dataclasses.asdict(result)))
    else:
        returns = result.returns
        noops = f", up to {result.noop_max} no-ops" if result.noop_max else ""
        say(
            f"{result.policy}: {result.game}, sticky actions {on_or_off(result.sticky_actions)}, "
            f"epsilon {result.epsilon:g}{noops}\n"
            f"Return over {len(returns)} episodes: mean {result.mean_return:,.2f}, standard deviation "
            f"{result.std_return:,.2f}, min {min(returns):g}, median {statistics.median(returns):g}, "
            f"max {max(returns):g}"
        )
    for warning in warnings:
        say(f"Warning: {warning}", error=True)
