"""Draws docs/images/breakout.png from the metrics files beside this script."""

import json
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent
RUNS = {"adam": "batch_rl, 1 emulator", "adam_16_emulators": "batch_rl, 16 emulators"}
# Training returns of five runs of Dopamine's JAX DQN with Adam (its baselines/atari/data): mean, min, max.
PUBLISHED = [(1.8, 1.7, 1.9), (6.5, 6.4, 6.6), (15.2, 14.8, 15.6)]
PUBLISHED_RERUN = [(1.8, 1.6, 1.9), (7.1, 5.6, 8.1), (14.2, 13.3, 14.5)]


def main() -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes = figure.subplots()
    for label, rows, colour in (("Dopamine", PUBLISHED, "0.2"), ("Dopamine's rerun", PUBLISHED_RERUN, "0.6")):
        _, low, high = zip(*rows, strict=True)
        axes.fill_between(
            range(len(rows)),
            low,
            high,
            color=colour,
            alpha=0.35,
            linewidth=0,
            label=f"{label}, range of 5 runs",
        )
    for name, label in RUNS.items():
        records = [json.loads(line) for line in (HERE / f"{name}.jsonl").read_text().splitlines()]
        axes.plot([r["iteration"] for r in records], [r["train_return"] for r in records], "o-", label=label)
    axes.set(
        title="Breakout, DQN with Adam",
        xlabel="iteration (250,000 steps)",
        ylabel="training return",
        xticks=range(3),
        ylim=0,
    )
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    figure.savefig(HERE.parent / "images/breakout.png", dpi=110)


if __name__ == "__main__":
    main()
