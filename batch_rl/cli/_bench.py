"""Measures a training config on this machine, says what limits it, and projects a whole run. Writes no run."""

import argparse

from batch_rl.bench.figures import Figures, Measurement, read_measurement, save_figures
from batch_rl.config.flags import add_data_flags, add_init_flag, add_run_flags, config_from_flags
from batch_rl.console.output import say
from batch_rl.console.parser import Parser
from batch_rl.console.table import table_lines
from batch_rl.console.wording import format_bytes, format_duration, format_range
from batch_rl.errors import UserError
from batch_rl.storage.discovery import full_path
from batch_rl.storage.files import check_output

_RATES = {
    "emulator": ("Emulator, one core", "steps/s"),
    "acting": ("Acting", "actions/s"),
    "sampling": ("Sampling, one core", "batches/s"),
    "update": ("Update", "updates/s"),
    "end_to_end": ("Training, end to end", "steps/s"),
    "evaluation": ("Evaluation", "steps/s"),
}
_SLOWER = 0.85  # Run-to-run noise is smaller than this on an idle machine.


def add_flags(parser: Parser) -> None:
    add_run_flags(parser)
    add_data_flags(parser, required=False)
    parser.option("--base_dir", "ignored, so that a training command's flags can be pasted")
    add_init_flag(parser)
    parser.switch("--online", "with --replay_dir: measure `train`, not `train-offline`")
    parser.switch("--tune", "try the settings that could be faster here, and check a GPU's results")
    parser.count("--seconds", "about how long to take; --tune times each trial for a sixth of it", default=60)
    parser.option("--json=FILE", "save the figures; default: bench.json", nargs="?", const="bench.json")
    parser.option("--compare=FILE", "show the figures beside those saved by --json")


def run(flags: argparse.Namespace) -> int:
    if flags.tune:
        if flags.json or flags.compare:
            raise UserError("--tune saves no figures. Drop --json and --compare, or run them without --tune.")
        from batch_rl.bench.tuning import Tuning

        return 0 if Tuning(flags, flags.seconds / 6).run() else 1
    earlier = read_measurement(full_path(flags.compare)) if flags.compare else None
    if flags.json:
        if not (folder := full_path(flags.json).parent).is_dir():
            raise UserError(f"--json names a file in {folder}, which is not a folder.")
        check_output(full_path(flags.json), ".json")
    from batch_rl.bench.timing import bench
    from batch_rl.training.trainer import RunPaths

    config = config_from_flags(flags, offline=bool(flags.replay_dir) and not flags.online)
    paths = RunPaths(None, flags.replay_dir or (), flags.init_checkpoint_dir, flags.trust)
    figures = bench(config, paths, flags.seconds)
    say("\n".join(["", *_rate_lines(figures, earlier), "", *_verdict_lines(figures)]))
    if flags.json:
        save_figures(full_path(flags.json), figures)
        say(f"Saved the figures in {flags.json}")
    return 0


def _rate_lines(figures: Figures, earlier: Measurement | None) -> list[str]:
    rows = []
    for name, (label, unit) in _RATES.items():
        if rate := getattr(figures.rates, name):
            change = ["", "", "", ""]
            if earlier and (before := getattr(earlier.rates, name)) > 0:
                verdict = "SLOWER" if rate < _SLOWER * before else ""
                change = ["was", f"{before:,.0f}", f"{rate / before:.2f}x", verdict]
            rows.append([label, f"{rate:,.0f}", unit, *change])
    lines = table_lines(rows, right=[1, 4, 5])
    if earlier:
        now = figures.facts()
        lines += [
            f"{key} was {value}, and is {now.get(key)}"
            for key, value in earlier.facts().items()
            if value != now.get(key)
        ]
    return lines


def _verdict_lines(figures: Figures) -> list[str]:
    shares = ", ".join(f"{part} {share:.0%}" for part, share in figures.shares.items()).replace("_", " ")
    projection = figures.projection
    lines = [
        f"Time in the loop: {shares}",
        f"The limit is {figures.limit.replace('_', ' ')}. {figures.advice}",
        "",
        f"Estimates for {projection.steps:,} steps, from early play to skilled play:",
    ]
    for label, cost in (("One run", projection.one_run), ("Five seeds", projection.five_seeds)):
        time = format_range(cost.seconds, format_duration)
        memory, disk = format_range(cost.memory, format_bytes), format_range(cost.disk, format_bytes)
        lines.append(f"  {label:11} time {time}, memory {memory}, disk {disk}")
    return lines
