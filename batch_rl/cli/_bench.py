"""Measures a training config on this machine, says what limits it, and projects a whole run. Writes no run."""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any

from batch_rl.dataset._discovery import full_path
from batch_rl.dataset._files import output_file
from batch_rl.errors import UserError
from batch_rl.experiment import _flags
from batch_rl.experiment._progress import ProgressBar
from batch_rl.experiment._wording import format_bytes, format_duration

_RATES = {
    "emulator": ("Emulator, one core", "steps/s"),
    "acting": ("Acting", "actions/s"),
    "sampling": ("Sampling, one core", "batches/s"),
    "update": ("Update", "updates/s"),
    "end_to_end": ("Training, end to end", "steps/s"),
    "evaluation": ("Evaluation", "steps/s"),
}
_SLOWER = 0.85  # Run-to-run noise is smaller than this on an idle machine.


def add_flags(parser: argparse.ArgumentParser) -> None:
    _flags.add_run_flags(parser)
    _flags.add_data_flags(parser, required=False)
    parser.add_argument("--base_dir", help="ignored, so that a training command's flags can be pasted")
    parser.add_argument("--init_checkpoint_dir", metavar="PATH", help="offline: start from this policy")
    parser.add_argument(
        "--seconds", type=_flags.positive, default=60, help="about how long to take; default: 60"
    )
    parser.add_argument("--json", nargs="?", const="bench.json", metavar="FILE", help="save the figures")
    parser.add_argument("--compare", metavar="FILE", help="show the figures beside those saved by --json")


def run(flags: argparse.Namespace) -> None:
    earlier = _read_saved(full_path(flags.compare)) if flags.compare else None
    if flags.json and not (folder := full_path(flags.json).parent).is_dir():
        raise UserError(f"--json names a file in {folder}, which is not a folder.")
    planned = _flags.config_from_flags(flags, offline=bool(flags.replay_dir))
    from batch_rl.baselines._trainer import OnlineTrainer
    from batch_rl.experiment._run import print_header
    from batch_rl.fixed_replay._trainer import OfflineTrainer
    from batch_rl.tools._bench import WARM_UP_STEPS, measure

    config = dataclasses.replace(
        planned,
        runner=dataclasses.replace(planned.runner, training_steps=10**8),
        agent=dataclasses.replace(planned.agent, min_replay_history=WARM_UP_STEPS, epsilon_decay_period=0),
    )
    trainer = (
        OfflineTrainer(config, flags.replay_dir, None, flags.init_checkpoint_dir)
        if flags.replay_dir
        else OnlineTrainer(config)
    )
    print_header(trainer, [])
    with ProgressBar() as bar:
        figures = measure(
            trainer, planned, flags.seconds, lambda share, part: bar.show(share, f"timing {part}")
        )
    print("\n".join(["", *_rate_lines(figures, earlier), "", *_verdict_lines(figures)]))
    if flags.json:
        with output_file(full_path(flags.json)) as temporary:
            temporary.write_text(json.dumps(figures, indent=1) + "\n")
        print(f"Saved the figures in {flags.json}")


def _read_saved(path: Path) -> dict[str, Any]:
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


def _rate_lines(figures: dict[str, Any], earlier: dict[str, Any] | None) -> list[str]:
    lines = []
    for name, (label, unit) in _RATES.items():
        if rate := figures["rates"].get(name):
            line = f"{label:22}{rate:10,.0f} {unit:10}"
            if earlier and (before := earlier["rates"].get(name)):
                line += f" was {before:8,.0f}  {rate / before:5.2f}x{'  SLOWER' if rate < _SLOWER * before else ''}"
            lines.append(line.rstrip())
    if earlier:
        now = {**figures["platform"], **figures}
        lines += [
            f"{key} was {value}, and is {now.get(key)}"
            for key, value in earlier["facts"].items()
            if value != now.get(key)
        ]
    return lines


def _verdict_lines(figures: dict[str, Any]) -> list[str]:
    shares = ", ".join(f"{part} {share:.0%}" for part, share in figures["shares"].items()).replace("_", " ")
    projection = figures["projection"]
    lines = [
        f"Time in the loop: {shares}",
        f"The limit is {figures['limit'].replace('_', ' ')}. {figures['advice']}",
        "",
        f"Estimates for {projection['steps']:,} steps, from early play to skilled play:",
    ]
    for name, label in (("one_run", "One run"), ("five_seeds", "Five seeds")):
        time, memory, disk = (
            " to ".join(dict.fromkeys(map(form, projection[name][key])))
            for key, form in (("seconds", format_duration), ("memory", format_bytes), ("disk", format_bytes))
        )
        lines.append(f"  {label:11} time {time}, memory {memory}, disk {disk}")
    return lines
