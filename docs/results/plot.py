"""Draws expert.png and breakout.png in docs/images from the metrics files beside this script."""

import json
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

HERE = Path(__file__).parent
# Training returns by iteration in Dopamine's baselines/atari/data: the lowest and highest of five runs.
PUBLISHED = {
    "Adam": {
        "Dopamine": [(1.7, 1.9), (6.4, 6.6), (14.8, 15.6)],
        "Dopamine's rerun": [(1.6, 1.9), (5.6, 8.1), (13.3, 14.5)],
    },
    "the 2019 RMSProp": {"Dopamine": [(1.6, 1.7), (2.8, 3.3), (3.3, 4.5)]},
}
OURS = {"Adam": "adam", "the 2019 RMSProp": "rmsprop"}


def column(name: str, key: str) -> list[Any]:
    return [json.loads(line)[key] for line in (HERE / f"{name}.jsonl").read_text().splitlines()]


def draw_returns(axes: Any, optimiser: str) -> None:
    for (label, rows), colour in zip(PUBLISHED[optimiser].items(), ("0.2", "0.6"), strict=False):
        style = {"color": colour, "alpha": 0.35, "linewidth": 0, "label": f"{label}, range of 5 runs"}
        axes.fill_between(range(len(rows)), *zip(*rows, strict=True), **style)
    axes.plot(column(OURS[optimiser], "train_return"), "o-", label="batch_rl")
    axes.set(title=f"Breakout, DQN with {optimiser}", xlabel="iteration (250,000 steps)")
    axes.set(ylabel="training return", xticks=range(3), ylim=0)


def draw_races(axes: Any, game: str) -> None:
    for name, seed, curve in zip(*(column("races", key) for key in ("game", "seed", "curve")), strict=True):
        if name == game:
            axes.plot(
                *([point[key] for point in curve] for key in ("minutes", "return")), label=f"seed {seed}"
            )
    target = column("races", "target")[column("races", "game").index(game)]
    axes.axhline(target, color="0.3", linestyle="--", linewidth=1, label="2019 agent's last")
    axes.set(title=game, xlabel="minutes on two cores", ylabel="training return", xlim=0)


def save(figure: Figure, name: str, legend_at: str) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc=legend_at)
    figure.savefig(HERE.parent / "images" / name, dpi=100)


def main() -> None:
    figure = Figure(figsize=(10, 3.3), layout="constrained")
    games = dict.fromkeys(column("races", "game"))
    for axes, game in zip(figure.subplots(1, len(games)), games, strict=True):
        draw_races(axes, game)
    save(figure, "expert.png", "lower right")
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, optimiser in zip(figure.subplots(1, 2), OURS, strict=True):
        draw_returns(axes, optimiser)
    save(figure, "breakout.png", "upper left")


if __name__ == "__main__":
    main()
