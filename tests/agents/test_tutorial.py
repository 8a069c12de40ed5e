"""Follows docs/own-agent.md from an empty folder, with a short run in a folder that has the dataset's name."""

import base64
import os
import re
import sys
from pathlib import Path

import pytest
from helpers import REPOSITORY, cli, metrics, run

TUTORIAL = (REPOSITORY / "docs/own-agent.md").read_text()


def blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", TUTORIAL, re.S)


def test_the_page_shows_the_example_files():
    files = [(REPOSITORY / "examples/own_agent" / name).read_text() for name in ("margin.py", "margin.gin")]
    assert [*blocks("python"), *blocks("gin")] == files


@pytest.mark.slow
def test_its_commands_train_both_agents_and_compare_them(full_size_run, tmp_path):
    (folder := tmp_path / "empty").mkdir()
    cli("export", full_size_run, folder / "pong-expert", "--format=compact")
    (folder / "margin.py").write_text(*blocks("python"))
    (folder / "margin.gin").write_text(*blocks("gin"))
    script = "".join(blocks("sh"))
    for long, short in {
        "=4,training_steps=10000": "=1,training_steps=40,num_eval_envs=1",
        "episodes=16": "episodes=1",
        "/Pong/": "/Breakout/",
    }.items():
        assert long in script
        script = script.replace(long, short)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    result = run(["bash", "-ec", script], cwd=folder, env={**os.environ, "PATH": path})
    assert result.returncode == 0, result.stdout + result.stderr
    (line,) = metrics(folder / "runs/gin_files=margin/Breakout/1")
    assert line["updates"] == 10 and line["penalty"] > 0
    charts = re.findall(r"svg\+xml;base64,([^\"]+)", (folder / "report.html").read_text())
    learning = base64.b64decode(charts[-1]).decode()
    assert all(f">{name}<" in learning for name in ("penalty", "agreement", "cql_penalty"))
