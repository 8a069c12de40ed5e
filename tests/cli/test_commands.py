import importlib.metadata
import json
import shutil

import pytest
from helpers import FIXTURES, cli, manifest, train

from batch_rl import UserError
from batch_rl.cli import COMMANDS


@pytest.mark.parametrize("name", COMMANDS)
def test_every_command_has_help(name, capsys):
    with pytest.raises(SystemExit) as stop:
        cli(name, "--help")
    assert stop.value.code == 0 and f"batch-rl {name}" in capsys.readouterr().out


def test_train_is_the_online_entry_point(capsys):
    cli("train", "--gin_files=configs/dqn.gin", "--game=Qbert", "--dry_run")
    output = capsys.readouterr().out
    train("", "--game=Qbert", "--dry_run", config="dqn.gin")
    assert output == capsys.readouterr().out and "Game: Qbert" in output


def test_version_names_the_libraries_that_the_bytes_depend_on(capsys):
    cli("--version")
    assert f"ale-py {importlib.metadata.version('ale-py')}" in capsys.readouterr().out


def test_typing_slips():
    with pytest.raises(UserError, match="Did you mean inspect"):
        cli("inpsect")
    with pytest.raises(UserError, match="unrecognized arguments: --jsn"):
        cli("inspect", ".", "--jsn")
    with pytest.raises(UserError, match="~no_such_user/data does not exist"):
        cli("inspect", "~no_such_user/data")


@pytest.mark.parametrize(
    "words", ["verify --resimulate .", "evaluate --sticky_actions .", "report --csv . ."]
)
def test_a_path_that_a_flag_swallowed(words):
    with pytest.raises(UserError, match=r"Put the paths? before"):
        cli(*words.split())


def test_status_reads_a_reformatted_manifest(cartpole_run, tmp_path, capsys):
    run = shutil.copytree(cartpole_run, tmp_path / "run")
    for text, state in ((json.dumps(manifest(run), indent=4), "finished"), ("{", "damaged")):
        (run / "manifest.json").write_text(text)
        capsys.readouterr()
        cli("status", run)
        assert state in capsys.readouterr().out


def test_inspect_shows_every_released_run(capsys):
    for path in FIXTURES.rglob("manifest.json"):
        assert cli("inspect", path.parent) == 0
        assert f"Game        {manifest(path.parent)['environment']['game']}" in capsys.readouterr().out
