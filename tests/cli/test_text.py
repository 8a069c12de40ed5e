"""Other people's names stay text, and output goes only where, and in the form that, its name says."""

import csv
import shutil

import pytest
from helpers import BRIEF, cli, digests, toy_episode, train_offline, write_toy

from batch_rl import UserError, open_dataset
from batch_rl.report import Outputs, Report


def test_a_name_with_control_characters_is_one_cell_and_one_row(tmp_path, capsys):
    names = ["a\r=1+1", "\t=1+1", "two\nlines", "\x1b[2Jred"]
    for number, name in enumerate(names):
        write_toy(tmp_path / f"plain/run{number}", [toy_episode(number, 9)])
        write_toy(tmp_path / "odd" / name, [toy_episode(number, 9)], name=name)
    for command in ("status", "inspect", "verify", "repair"):
        outputs = []
        for root in ("plain", "odd"):
            assert cli(command, tmp_path / root) == 0
            outputs.append(capsys.readouterr().out.split("\n"))
        assert len(outputs[0]) == len(outputs[1]) and all(line.isprintable() for line in outputs[1])
    report = Report([tmp_path / "odd"], None, "last")
    with next(report.write(Outputs("unwritten.html", tmp_path / "table.csv"))).open(newline="") as file:
        header, *rows = csv.reader(file)
    assert [len(row) for row in rows] == [len(header)] * len(names)
    assert all(cell.isprintable() and not cell.lstrip().startswith("=") for row in rows for cell in row)


def test_a_url_never_becomes_a_local_folder(tiny_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for command in (
        ["export", tiny_run, "s3://bucket/x", "--format=dqn_replay"],
        ["collect", tiny_run, "gs://bucket/x", "--steps=1"],
        ["report", tiny_run, "--output=s3://bucket/x.html"],
        ["train", "--base_dir=gs://bucket/x", "--gin_files=configs/cartpole.gin"],
        ["launch", "--root=gs://bucket/x", "--gin_files=configs/cartpole.gin"],
    ):
        with pytest.raises(UserError, match="is a URL"):
            cli(*command)
    assert not list(tmp_path.iterdir())


def test_a_file_is_of_the_type_that_its_name_says_and_is_no_runs_own(tiny_run, tmp_path):
    folder = shutil.copytree(tiny_run, tmp_path / "run")
    before = digests(tmp_path, "**/*")
    for flags, message in [
        ([f"--output={tmp_path}/x.pdf"], r"would be HTML.*Name it x\.html"),
        ([f"--output={tmp_path}/x.html", f"--csv={tmp_path}/x.pdf"], "would be CSV"),
        ([f"--output={folder}/metrics.jsonl"], "belongs to the run"),
    ]:
        with pytest.raises(UserError, match=message):
            cli("report", folder, *flags)
    assert digests(tmp_path, "**/*") == before


def test_subset_given_twice_gets_a_note_and_the_mean_return_is_shown(tiny_run, tmp_path, capsys):
    mean = f"{open_dataset(tiny_run).subset('last:50%').returns.mean():,.1f}"
    train_offline("", tiny_run, *BRIEF, "--subset=10%", "--subset=last:50%", "--dry_run")
    output = capsys.readouterr().out
    assert "--subset=10%+last:50%" in output and "--sweep=subset=10%,last:50%" in output
    assert f"mean return {mean}" in output
    cli("export", tiny_run, tmp_path / "out", "--format=dqn_replay", "--subset=last:50%")
    assert f"mean return of {mean}" in capsys.readouterr().out
