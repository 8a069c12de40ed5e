"""Draws the charts in docs/images, from the files beside this script and from the shipped datasets."""

import json
import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

import batch_rl
from batch_rl.report._scales import published_scores
from batch_rl.storage.catalogue import catalogue_names

HERE = Path(__file__).parent
LINES = json.loads((HERE.parents[1] / "benchmarks/lines.json").read_text())
KINDS = {"mixed": "C2", "medium": "C1", "best": "C0", "expert": "C0"}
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


def draw_lines(draw: Any, game: str) -> None:
    draw(published_scores()[game]["random"], color="0.5", linestyle=":", linewidth=1, label="random play")
    draw(LINES[game]["line"], color="0.2", linestyle="--", linewidth=1, label="the 2019 line")


def draw_races(axes: Any, game: str) -> None:
    for name, agent, curve in zip(*(column("races", key) for key in ("game", "agent", "curve")), strict=True):
        if name == game:
            points = ([point[key] for point in curve] for key in ("minutes", "return"))
            axes.plot(*points, color="C1" if agent == "PPO" else "C0", linewidth=1, label=agent)
    draw_lines(axes.axhline, game)
    axes.set(title=game, xlim=0)


def draw_datasets(axes: Any, game: str) -> None:
    """Draws a box from the first to the third quartile of each dataset's returns, with whiskers to the extremes."""
    prefix, own = f"{game.lower()}-", catalogue_names()
    names = [f"{kind}{end}" for end in ("-nosticky", "") for kind in KINDS if f"{prefix}{kind}{end}" in own]
    for place, name in enumerate(names):
        axes.boxplot(
            batch_rl.load(prefix + name).returns,
            positions=[place],
            tick_labels=[name],
            orientation="horizontal",
            whis=(0, 100),
            widths=len(names) / 10,
            patch_artist=True,
            boxprops={"facecolor": KINDS[name.partition("-")[0]]},
            medianprops={"color": "black"},
            showmeans=True,
            meanprops={
                "marker": "o",
                "markerfacecolor": "white",
                "markeredgecolor": "black",
                "markersize": 5,
            },
        )
    draw_lines(axes.axvline, game)
    axes.set(title=game)
    axes.locator_params("x", nbins=4)


def save(figure: Figure, name: str) -> None:
    entries = {}
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        entries |= {label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)}
    figure.legend(entries.values(), entries, frameon=False, loc="outside upper center", ncols=len(entries))
    figure.savefig(HERE.parent / "images" / name, dpi=100)


def by_game(draw: Any, games: list[str], across: str, up: str = "") -> Figure:
    columns = min(len(games), 3)
    rows = math.ceil(len(games) / columns)
    figure = Figure(figsize=(10, 1 + 2 * rows), layout="constrained")
    for place, game in enumerate(games, 1):
        draw(figure.add_subplot(rows, columns, place), game)
    figure.supxlabel(across, fontsize="medium")
    figure.supylabel(up, fontsize="medium")
    return figure


def main() -> None:
    raced = sorted(set(column("races", "game")))
    shipped = [game for game in LINES if f"{game.lower()}-mixed" in catalogue_names()]
    save(by_game(draw_races, raced, "minutes on two cores", "training return"), "expert.png")
    save(
        by_game(
            draw_datasets, shipped, "episodes' returns: lowest, quartiles and highest, with a dot at the mean"
        ),
        "catalogue.png",
    )
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    for axes, optimiser in zip(figure.subplots(1, 2), OURS, strict=True):
        draw_returns(axes, optimiser)
    save(figure, "breakout.png")


if __name__ == "__main__":
    main()
