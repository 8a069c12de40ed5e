"""A command that is killed, or meets a full disk, says what is true and leaves nothing for good."""

import json
import os
import shutil
import sys
import types

import pytest
from helpers import FIXTURES, cli, digests, files_limited_to, run

from batch_rl import UserError
from batch_rl.storage import lock
from batch_rl.storage.files import output_file
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.staged_folder import staged_folder

RUN = FIXTURES / "v2/atari"
KILLED = """
import os, pathlib, sys
from batch_rl.storage.files import output_file
from batch_rl.storage.staged_folder import staged_folder
with staged_folder(sys.argv[1], []) as folder, output_file(pathlib.Path(sys.argv[2])):
    (folder / "half").touch()
    os._exit(9)
"""


@pytest.fixture(autouse=True)
def quick_hearts(monkeypatch):
    monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 0.1)


@pytest.fixture(scope="module")
def killed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("killed")
    assert run([sys.executable, "-c", KILLED, folder / "out", folder / "video.gif"]).returncode == 9
    assert len(list(folder.iterdir())) == 3
    return folder


@pytest.mark.parametrize(
    "writer",
    [
        {},
        {"pid": os.getpid(), "process_start": lock._start_time(os.getpid())},
        {"machine": "another container", "pid": os.getpid()},
    ],
    ids=["ended", "same process id", "other container"],
)
def test_the_next_export_removes_what_a_killed_one_left(killed, tmp_path, writer):
    shutil.copytree(killed, tmp_path, dirs_exist_ok=True)
    (claim,) = tmp_path.glob(".out.partial/.lock/*.json")
    claim.write_text(json.dumps(json.loads(claim.read_text()) | {"place": None} | writer))
    cli("export", RUN, tmp_path / "out")
    with output_file(tmp_path / "video.gif"):
        pass
    assert sorted(os.listdir(tmp_path)) == ["out", "video.gif"] and not list(tmp_path.rglob("half"))


def test_an_export_under_way_is_left_alone(tmp_path, monkeypatch):
    with staged_folder(tmp_path / "out", []) as folder:
        (folder / "first").touch()
        monkeypatch.setattr(lock, "HEARTBEAT_SECONDS", 1)  # So that a busy machine misses no heartbeat.
        with pytest.raises(UserError, match="is being written by process"):
            cli("export", RUN, tmp_path / "out")
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "first"]


def test_an_export_that_was_given_up_for_dead_publishes_nothing(tmp_path):
    with pytest.raises(UserError, match="taken over"), staged_folder(tmp_path / "out", []):
        (tmp_path / ".out.partial/.lock/1.json").touch()
    assert os.listdir(tmp_path) == [".out.partial"]


@pytest.mark.parametrize("command", ["rebuild", "repair", "derive"])
def test_the_next_command_removes_a_partial_shard(atari_run, tmp_path, command):
    folder = tmp_path / "run"
    if command == "derive":
        arguments = (atari_run, folder, "--subset=shards:0")
    else:
        arguments = (shutil.copytree(atari_run, folder),)
    (folder / ".staging").mkdir(parents=True, exist_ok=True)
    (folder / ".staging/77.$store$_observation_ckpt.1.gz").write_bytes(b"half")
    assert cli(command, *arguments) == 0
    assert not list(folder.glob(".staging/*"))


@pytest.mark.parametrize("size", [10, 1000])
@pytest.mark.parametrize("kind", ["compact", "dqn_replay", "import"])
def test_a_failed_write_claims_no_saved_work_and_leaves_nothing(atari_run, tmp_path, kind, size):
    command = ("export", atari_run, tmp_path / "new/out", f"--format={kind}")
    if kind == "import":
        cli("export", atari_run, tmp_path / "old", "--format=dqn_replay")
        command = ("import", tmp_path / "old", tmp_path / "new/out")
    with pytest.raises(UserError) as caught, files_limited_to(size):
        cli(*command)
    assert str(caught.value).startswith(
        f"Could not write {tmp_path}/new/out: File too large. Nothing of it was kept"
    )
    assert "intact" not in str(caught.value) and not (tmp_path / "new").exists()


def test_a_repair_that_cannot_write_leaves_the_old_file_in_place(atari_run, tmp_path, capsys):
    folder = shutil.copytree(atari_run, tmp_path / "run")
    (folder / "manifest.json").write_text("{")
    before = digests(folder, "*")
    with files_limited_to(1000):
        assert cli("repair", folder) == 1
    assert "File too large" in capsys.readouterr().err and digests(folder, "*") == before
    assert cli("repair", folder) == 0


def test_a_claim_that_could_not_be_written_is_not_left_to_be_waited_for(tmp_path):
    with (
        pytest.raises(UserError, match="File too large"),
        files_limited_to(10),
        lock.RunLock(RunFolder(tmp_path)),
    ):
        pass
    assert lock.read_status(RunFolder(tmp_path)) is None


@pytest.mark.slow
def test_a_minari_export_onto_a_full_disk(full_size_run, tmp_path, monkeypatch, capfd):
    pytest.importorskip("minari", reason="needs the minari extra")
    if run(["mount", "-t", "tmpfs", "-o", "size=2m", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount a small file system")
    command = ("export", full_size_run, tmp_path / "breakout-v0", "--format=minari")
    try:
        with pytest.raises(UserError, match=r"needs [\d.]+ MB of space, and the disk has 2.\d+ MB free"):
            cli(*command)
        # As if another program filled the disk meanwhile.
        monkeypatch.setattr(shutil, "disk_usage", lambda _: types.SimpleNamespace(free=10**12))
        with pytest.raises(UserError, match="breakout-v0: No space left on device"):
            cli(*command)
        space = os.statvfs(tmp_path)
        assert os.listdir(tmp_path) == [] and space.f_bfree == space.f_blocks
        assert "Error" not in capfd.readouterr().err
    finally:
        run(["umount", "--lazy", tmp_path])
