"""The figures that `batch-rl bench` measures, and the JSON file that keeps them."""

import json
from pathlib import Path

import msgspec

from batch_rl.errors import UserError
from batch_rl.storage.files import output_file
from batch_rl.storage.records import parse_record, to_fields


class Rates(msgspec.Struct, omit_defaults=True):
    """Each is per second, or 0 if the run has no such part."""

    emulator: float = 0.0  # Steps, on one core.
    sampling: float = 0.0  # Batches, on one core.
    update: float = 0.0
    acting: float = 0.0  # Actions.
    end_to_end: float = 0.0  # Steps of the real loop.
    evaluation: float = 0.0  # Steps.


class Cost(msgspec.Struct):
    """Each figure is a pair: as measured, and with skilled play."""

    seconds: list[float]
    memory: list[float]  # Bytes.
    disk: list[float]  # Bytes.


class Projection(msgspec.Struct):
    steps: int
    one_run: Cost
    five_seeds: Cost


class Measurement(msgspec.Struct):
    """The rates, and the run and the machine that they were measured on."""

    game: str
    agent: str
    mode: str  # "online" or "offline".
    platform: dict[str, object]  # As `Platform.facts` gives it.
    rates: Rates

    def facts(self) -> dict[str, object]:
        return {**self.platform, "game": self.game, "agent": self.agent, "mode": self.mode}


class Figures(Measurement):
    shares: dict[str, float]  # Of the real loop's time, by part.
    limit: str  # The part that holds the run back.
    advice: str
    projection: Projection


def save_figures(path: Path, figures: Figures) -> None:
    with output_file(path) as temporary:
        temporary.write_text(json.dumps(to_fields(figures), indent=1) + "\n")


def read_measurement(path: Path) -> Measurement:
    try:
        return parse_record(path.read_bytes(), Measurement)
    except (OSError, ValueError) as error:
        raise UserError(
            f"{path} does not hold figures saved by `batch-rl bench --json` ({error})."
        ) from error
