"""A whole run's time, memory and disk, projected from what `batch-rl bench` measured."""

from typing import Any

import numpy as np

from batch_rl.config.settings import Config
from batch_rl.jobs.cost import SKILLED_GROWTH, SKILLED_SLOWDOWN, disk_range
from batch_rl.jobs.resources import plan_slots


def project(
    config: Config,
    rates: dict[str, float],
    shares: dict[str, float],
    frame_bytes: float,
    weight_bytes: int,
    memory: int,
    path: str,
) -> dict[str, Any]:
    """Projects the cost of one run and of five. Each figure is a pair: as measured, and with skilled play.

    Skilled play changes more of the screen, so its frames are larger and its sparse updates slower.
    """
    runner = config.runner
    steps = runner.num_iterations * runner.training_steps
    training = steps / rates["end_to_end"]
    evaluating = runner.num_iterations * runner.evaluation_steps / rates.get("evaluation", np.inf)
    slowdown = 1 + (SKILLED_SLOWDOWN - 1) * shares["learning"] * (path == "sparse")
    growths = np.array([1, SKILLED_GROWTH])
    seconds = training * np.array([1, slowdown]) + evaluating
    kept = runner.training_steps if config.agent.uses_rollouts else config.agent.replay_capacity
    ram = memory + min(steps, kept) * frame_bytes * growths
    disk = np.array(disk_range(config, frame_bytes, weight_bytes))
    at_once = plan_slots(5, runner.num_envs, None, gpu=path == "accelerator").parallel
    return {
        "steps": steps,
        "one_run": {"seconds": seconds.tolist(), "memory": ram.tolist(), "disk": disk.tolist()},
        # Five in a row. Launched together they share the same cores, and take no longer.
        "five_seeds": {
            "seconds": (5 * seconds).tolist(),
            "memory": (at_once * ram).tolist(),
            "disk": (5 * disk).tolist(),
        },
    }
