"""Wall time until an iteration's training return reaches the 2019 agent's final one. Needs the `dopamine` extra.

The peer is Dopamine's Adam DQN: its published steps to that return, at the rate that it makes here just before and
just after our run. Our time runs from the start of the command, and so includes start-up, logging and commits.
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

from common import Peer, start

# The mean of Dopamine's five published DQN runs at their last iteration, with sticky actions.
FINAL_RETURN_2019 = {"Pong": 16.6, "Breakout": 96.2, "Seaquest": 1600.7}
# The steps after which the mean of its published Adam runs first reaches that.
DOPAMINE_STEPS = {"Pong": 6_000_000, "Breakout": 6_000_000}


def dopamine_rates(game: str) -> list[float]:
    with contextlib.closing(Peer("dopamine", game)) as peer:
        return [peer.rate() for _ in range(3)]


def race(folder: Path, game: str, seed: int, flags: argparse.Namespace) -> list[dict[str, float]]:
    """Runs the real command, and returns a point per iteration. It is stopped at the target."""
    arguments = [f"--base_dir={folder}", f"--gin_files={flags.gin_file}", f"--game={game}", f"--seed={seed}"]
    metrics, began = folder / "metrics.jsonl", time.monotonic()
    process = start(["-m", "batch_rl.baselines.train", *arguments, "--sticky_actions"])
    # Its progress lines must be read, or it would block on a full pipe.
    with ThreadPoolExecutor(1) as reader:
        output = reader.submit(process.communicate)
        curve: list[dict[str, float]] = []
        try:
            while True:
                ended = output.done()
                for line in metrics.read_text().split("\n")[len(curve) : -1] if metrics.exists() else ():
                    record, minutes = json.loads(line), round((time.monotonic() - began) / 60, 2)
                    curve.append(
                        {"minutes": minutes, "steps": record["steps"], "return": record["train_return"]}
                    )
                    if record["train_return"] >= FINAL_RETURN_2019[game]:
                        return curve
                if ended and process.returncode:
                    sys.exit(f"The run failed:\n{output.result()[0]}")
                if ended or time.monotonic() - began > 60 * flags.max_minutes:
                    return curve
                time.sleep(1)
        finally:
            process.terminate()


def measure(game: str, seed: int, flags: argparse.Namespace) -> dict[str, Any]:
    folder = flags.root / game / str(seed)
    if folder.exists():
        sys.exit(f"{folder} exists, and the time of a resumed run would be too short. Use another --root.")
    rates = dopamine_rates(game)
    curve = race(folder, game, seed, flags)
    rates += dopamine_rates(game)
    platform = json.loads((folder / "manifest.json").read_text())["platforms"][0]["platform"] if curve else {}
    return {
        "config": Path(flags.gin_file).name,
        "game": game,
        "seed": seed,
        "machine": f"{platform.get('cpu')}, {platform.get('cores')} cores",
        "target": FINAL_RETURN_2019[game],
        "reached": bool(curve) and curve[-1]["return"] >= FINAL_RETURN_2019[game],
        "dopamine_steps_per_second": [round(rate, 1) for rate in rates],
        "curve": curve,
    }


def summary(result: dict[str, Any]) -> str:
    game, rate = result["game"], statistics.median(result["dopamine_steps_per_second"])
    verb = "reached" if result["reached"] else "did not reach"
    text = f"{game}, seed {result['seed']}: {verb} {result['target']}"
    for last in result["curve"][-1:]:
        text += f" in {last['minutes']:.0f} minutes and {last['steps']:,} steps, with {last['return']:.1f}"
        if result["reached"] and game in DOPAMINE_STEPS:
            text += f", {DOPAMINE_STEPS[game] / rate / 60 / last['minutes']:.0f}x sooner than Dopamine"
    return f"{text}. Dopamine makes {rate:.1f} steps/s here."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="where the runs go, as ROOT/GAME/SEED; they are kept")
    parser.add_argument("--games", nargs="+", default=["Pong", "Breakout"], choices=FINAL_RETURN_2019)
    parser.add_argument("--seeds", nargs="+", type=int, default=[1])
    parser.add_argument("--gin_file", default="configs/expert.gin")
    parser.add_argument("--max_minutes", type=float, default=240, help="a run is given up after this long")
    flags = parser.parse_args()
    for game in flags.games:
        for seed in flags.seeds:
            result = measure(game, seed, flags)
            with open(flags.root / "races.jsonl", "a") as file:
                file.write(json.dumps(result) + "\n")
            print(summary(result), flush=True)


if __name__ == "__main__":
    main()
