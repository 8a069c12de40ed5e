"""stable-baselines3's PPO with the Atari settings of its zoo, and sticky actions: ppo.py GAME SEED MINUTES EPISODES.

`expert.py` runs it. It needs stable-baselines3, ale-py and OpenCV, and prints its results as one line of JSON.
"""

import json
import sys
import time
from typing import Any

BEGAN = time.monotonic()


def games(game: str, seed: int, count: int) -> Any:
    import gymnasium
    from ale_py.registration import register_v0_v4_envs
    from stable_baselines3.common.env_util import make_atari_env
    from stable_baselines3.common.vec_env import VecFrameStack

    if f"{game}NoFrameskip-v4" not in gymnasium.registry:  # With the Gymnasium that d3rlpy pins.
        register_v0_v4_envs()
    sticky = {"repeat_action_probability": 0.25}
    return VecFrameStack(make_atari_env(f"{game}NoFrameskip-v4", count, seed, env_kwargs=sticky), 4)


def race(game: str, seed: int, minutes: float, episodes: int) -> dict[str, Any]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.evaluation import evaluate_policy

    model = PPO(
        "CnnPolicy", games(game, seed, 8), n_steps=128, n_epochs=4, batch_size=256, vf_coef=0.5, ent_coef=0.01,
        learning_rate=lambda left: 2.5e-4 * left, clip_range=lambda left: 0.1 * left, seed=seed, device="cpu",
    )  # fmt: skip
    curve: list[dict[str, float]] = []

    def goes_on(*_: object) -> bool:
        spent = (time.monotonic() - BEGAN) / 60
        if model.ep_info_buffer and spent >= len(curve) + 1:
            mean = sum(episode["r"] for episode in model.ep_info_buffer) / len(model.ep_info_buffer)
            curve.append({"minutes": round(spent, 2), "steps": model.num_timesteps, "return": round(mean, 2)})
        return spent < minutes

    model.learn(10_000_000, callback=goes_on)
    # Whole games, with sampled actions, as the zoo scores Atari.
    returns, _ = evaluate_policy(
        model, games(game, seed + 1000, 1), episodes, deterministic=False, return_episode_rewards=True
    )
    return {
        "curve": curve,
        "scores": [{"minutes": minutes, "steps": model.num_timesteps, "returns": returns}],
    }


if __name__ == "__main__":
    print(json.dumps(race(sys.argv[1], int(sys.argv[2]), float(sys.argv[3]), int(sys.argv[4]))))
