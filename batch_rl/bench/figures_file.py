"""The file in which `batch-rl bench` saves its figures."""

import json
from pathlib import Path
from typing import Any

from batch_rl.errors import UserError
from batch_rl.storage.files import output_file


def save_figures(path: Path, figures: dict[str, Any]) -> None:
    with output_file(path) as temporary:
        temporary.write_text(json.dumps(figures, indent=1) + "\n")


def read_figures(path: Path) -> dict[str, Any]:
    """Returns the saved `rates`, and the `facts` of the run and the machine that they were measured on."""
    try:
        saved = json.loads(path.read_bytes())
        facts = {**saved["platform"], **{key: saved[key] for key in ("game", "agent", "mode")}}
        return {
            "rates": {name: float(rate) for name, rate in saved["rates"].items() if rate > 0},
            "facts": facts,
        }
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"{path} does not hold figures saved by `batch-rl bench --json` ({error})."
        ) from error
