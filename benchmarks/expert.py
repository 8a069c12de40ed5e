"""Trains for a fixed wall time, and scores the last policy over 30 fresh games. Needs the `dopamine` extra.

The time runs from the start of the command, so it includes start-up, logging and commits. The score to reach is the
2019 line. One peer is Dopamine's Adam DQN: its published steps to that line, at the rate that it makes here just before
and after our run. With --ppo, stable-baselines3's PPO runs the same race in place of batch_rl.
"""

import argparse
import contextlib
import json
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import HERE, Peer, finish, start

from batch_rl.system.machine import cpu_name, usable_cores

EPISODES = 30
# The 2019 agent's mean training return over its last ten iterations, and the steps after which the mean of Dopamine's
# published Adam runs first reaches it.
LINES = json.loads((HERE / "lines.json").read_text())


def dopamine_rates(game: str) -> list[float]:
    with contextlib.closing(Peer("dopamine", game)) as peer:
        return [round(peer.rate(), 1) for _ in range(3)]


def train(folder: Path, flags: list[str], minutes: float) -> list[dict[str, float]]:
    """Runs the real command until the time is up, and returns a point per iteration that it finished."""
    metrics, began = folder / "metrics.jsonl", time.monotonic()
    process = start(["-m", "batch_rl.baselines.train", f"--base_dir={folder}", *flags, "--sticky_actions"])
    # Its progress lines must be read, or it would block on a full pipe.
    with ThreadPoolExecutor(1) as reader:
        output = reader.submit(process.communicate)
        curve: list[dict[str, float]] = []
        try:
            while (spent := round((time.monotonic() - began) / 60, 2)) <= minutes:
                ended = output.done()
                for line in metrics.read_text().split("\n")[len(curve) : -1] if metrics.exists() else ():
                    record = json.loads(line)
                    curve.append(
                        {
                            "minutes": spent,
                            "steps": record["steps"],
                            "return": round(record["train_return"], 2),
                        }
                    )
                if ended and process.returncode:
                    sys.exit(f"The run failed:\n{output.result()[0]}")
                if ended:
                    break
                time.sleep(1)
        finally:
            process.terminate()
    return curve


def score(folder: Path, curve: list[dict[str, float]], minutes: float) -> dict[str, Any]:
    """Evaluates the newest policy that the run had finished after so many minutes."""
    finished = [point for point in curve if point["minutes"] <= minutes]
    if not finished:
        sys.exit(f"{folder} finished no iteration in {minutes} minutes.")
    flags = [f"--iteration={len(finished) - 1}", f"--episodes={EPISODES}", "--json"]
    printed = finish(start(["-m", "batch_rl", "evaluate", folder, *flags]))
    result = next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))
    return {"minutes": minutes, "steps": finished[-1]["steps"], "returns": result["returns"]}


def ours(game: str, seed: int, flags: argparse.Namespace) -> dict[str, Any]:
    folder = flags.root / game / str(seed)
    if folder.exists():
        sys.exit(f"{folder} exists, and the time of a resumed run would be too short. Use another root.")
    rates = dopamine_rates(game)
    curve = train(
        folder, [f"--gin_files={flags.gin_file}", f"--game={game}", f"--seed={seed}"], max(flags.minutes)
    )
    return {
        "agent": Path(flags.gin_file).name,
        "dopamine_steps_per_second": rates + dopamine_rates(game),
        "scores": [score(folder, curve, minutes) for minutes in sorted(flags.minutes)],
        "curve": curve,
    }


def ppo(game: str, seed: int, flags: argparse.Namespace) -> dict[str, Any]:
    printed = finish(start([HERE / "ppo.py", game, seed, max(flags.minutes), EPISODES], python=flags.ppo))
    return {"agent": "PPO", **next(json.loads(line) for line in printed.splitlines() if line.startswith("{"))}


def summary(result: dict[str, Any], scored: dict[str, Any]) -> str:
    line, steps = LINES[result["game"]]["line"], LINES[result["game"]]["dopamine_steps"]
    mean, error = statistics.mean(scored["returns"]), statistics.stdev(scored["returns"]) / EPISODES**0.5
    text = (
        f"{result['agent']} on {result['game']}, seed {result['seed']}, after {scored['minutes']:g} minutes and "
        f"{scored['steps']:,} steps: {mean:,.1f} ({error:,.1f}), {'above' if mean >= line else 'BELOW'} {line:,}"
    )
    if mean >= line and (rates := result.get("dopamine_steps_per_second")):
        text += f", {steps / statistics.median(rates) / 60 / scored['minutes']:.0f}x sooner than Dopamine"
    return text


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="where the runs go, as ROOT/GAME/SEED; they are kept")
    parser.add_argument("--games", nargs="+", default=["Pong", "Breakout"], choices=LINES)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--gin_file", default="configs/expert.gin")
    parser.add_argument(
        "--minutes", nargs="+", type=float, default=[30], help="when to score; it stops at the last"
    )
    parser.add_argument("--ppo", metavar="PYTHON", help="a Python with stable-baselines3, ale-py and OpenCV")
    flags = parser.parse_args()
    flags.root.mkdir(parents=True, exist_ok=True)
    for game in flags.games:
        for seed in flags.seeds:
            result = {"game": game, "seed": seed, "machine": f"{cpu_name()}, {usable_cores()} cores"}
            result |= (ppo if flags.ppo else ours)(game, seed, flags)
            with open(flags.root / "races.jsonl", "a") as file:
                file.write(json.dumps(result) + "\n")
            print("\n".join(summary(result, scored) for scored in result["scores"]), flush=True)


if __name__ == "__main__":
    main()
