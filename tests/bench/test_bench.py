import json

import pytest
from helpers import cli


@pytest.mark.parametrize("offline", [False, True])
@pytest.mark.slow
def test_bench_saves_and_compares(cartpole_run, tmp_path, capsys, offline):
    flags = (
        ["--gin_files=configs/offline/dqn.gin", f"--replay_dir={cartpole_run}"]
        if offline
        else ["--gin_files=configs/cartpole.gin"]
    )
    earlier = {
        "game": "Pong",
        "agent": "dqn",
        "mode": "online",
        "platform": {"jax": "0.1"},
        "rates": {"update": 1e12},
    }
    (tmp_path / "old.json").write_text(json.dumps(earlier))
    cli("bench", *flags, "--seconds=1", f"--json={tmp_path}/new.json", f"--compare={tmp_path}/old.json")
    output, figures = capsys.readouterr().out, json.loads((tmp_path / "new.json").read_text())
    assert set(figures["rates"]) == {"emulator", "acting", "sampling", "update", "end_to_end", "evaluation"}
    assert figures["projection"]["steps"] == (50_000_000 if offline else 20_000)
    assert all(
        text in output for text in ("SLOWER", "jax was 0.1", "The limit is", "Five seeds", "updates/s")
    )
