"""A whole run's time, memory and disk, projected from what `batch-rl bench` measured."""

import numpy as np

from batch_rl.bench.figures import Cost, Projection, Rates
from batch_rl.config.settings import Config
from batch_rl.jobs.cost import SKILLED_GROWTH, SKILLED_SLOWDOWN, disk_range
from batch_rl.jobs.resources import plan_slots


def project(
    config: Config,
    rates: Rates,
    shares: dict[str, float],
    frame_bytes: float,
    weight_bytes: int,
    memory: int,
    path: str,
) -> Projection:
    """Projects the cost of one run and of five.

    Skilled play changes more of the screen, so its frames are larger and its sparse updates slower.
    """
    runner = config.runner
    steps = runner.num_iterations * runner.training_steps
    training = steps / rates.end_to_end
    evaluating = runner.num_iterations * runner.evaluation_steps / (rates.evaluation or np.inf)
    slowdown = 1 + (SKILLED_SLOWDOWN - 1) * shares["learning"] * (path == "sparse")
    growths = np.array([1, SKILLED_GROWTH])
    seconds = training * np.array([1, slowdown]) + evaluating
    kept = runner.training_steps if config.agent.uses_rollouts else config.agent.replay_capacity
    ram = memory + min(steps, kept) * frame_bytes * growths
    disk = np.array(disk_range(config, frame_bytes, weight_bytes))
    at_once = plan_slots(5, runner.num_envs, None, gpu=path == "accelerator").parallel
    return Projection(
        steps=steps,
        one_run=Cost(seconds.tolist(), ram.tolist(), disk.tolist()),
        # Five in a row. Launched together they share the same cores, and take no longer.
        five_seeds=Cost((5 * seconds).tolist(), (at_once * ram).tolist(), (5 * disk).tolist()),
    )
