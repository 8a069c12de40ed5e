"""Against the real library: in its offline mode, whose log files are read back, and with a server on loopback."""

import dataclasses
import gzip
import json
import os
import shutil
import socket
import struct
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from helpers import TINY, cli, digests, metrics, train_tiny

import batch_rl
from batch_rl import UserError
from batch_rl.runs.wandb_log import WandbLog, import_wandb, is_behind
from batch_rl.storage.layout import RunFolder
from batch_rl.storage.manifest import read_manifest

pytestmark = pytest.mark.slow


@pytest.fixture
def wandb(monkeypatch, tmp_path, request):
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        monkeypatch.delenv(name)
    nobody = socket.socket()  # It holds a port, and never listens.
    nobody.bind(("127.0.0.1", 0))
    request.addfinalizer(nobody.close)
    port = nobody.getsockname()[1]
    settings = {"MODE": "offline", "ERROR_REPORTING": "false", "BASE_URL": f"http://127.0.0.1:{port}"}
    settings |= {
        "X_DISABLE_STATS": "true",
        "X_DISABLE_META": "true",
    }  # These may ask a cloud about its machine.
    settings |= dict.fromkeys(("CONFIG_DIR", "CACHE_DIR", "DATA_DIR"), str(tmp_path / "home"))
    for name, value in settings.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    module = pytest.importorskip("wandb", reason="needs the wandb extra")
    yield module
    module.teardown()


def records(path):
    """A .wandb file is a LevelDB log: blocks of 32 kB that hold pieces of protocol buffers, each with a header."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, place, pieces = path.read_bytes(), 7, b""
    while place + 7 <= len(data):
        if -place % 32768 < 7:
            place += -place % 32768
        _, size, kind = struct.unpack_from("<IHB", data, place)
        pieces += data[place + 7 : place + 7 + size]
        place += 7 + size
        if kind in (1, 4):  # A whole record, or the last piece of one.
            yield Record.FromString(pieces)
            pieces = b""


def logs(folder):
    """For each start of the run, oldest first: its run record, its config, and its history."""
    found = []
    for path in folder.glob("wandb/offline-run-*/*.wandb"):
        entries = list(records(path))
        run = next(entry.run for entry in entries if entry.HasField("run"))
        history = [
            {item.key or item.nested_key[0]: json.loads(item.value_json) for item in entry.history.item}
            for entry in entries
            if entry.HasField("history")
        ]
        found.append((run, {item.key: json.loads(item.value_json) for item in run.config.update}, history))
    return sorted(found, key=lambda log: log[0].start_time.ToMicroseconds())


def test_one_run_across_resumes(wandb, tmp_path, tiny_run):
    folder = tmp_path / "sweep/a.b=1/CartPole-v1/1"
    train_tiny(folder, "Runner.num_iterations=1")  # What came before the flag is sent too.
    train_tiny(folder, "Runner.num_iterations=3", "--wandb=atari")
    train_tiny(folder, "--wandb")
    (first, config, early), (second, later_config, late) = logs(folder)
    assert (first.run_id, first.project, first.run_group) == (second.run_id, "atari", "sweep/a.b=1")
    assert second.project == "atari" and first.display_name == "sweep/a.b=1/CartPole-v1/1"
    assert (config["game"], config["Agent"]["gamma"], config["Agent"]["loss"]) == (
        "CartPole-v1",
        0.99,
        "@dqn_loss",
    )
    assert (config["Runner"]["num_iterations"], later_config["Runner"]["num_iterations"]) == (3, 5)
    assert [line["_step"] for line in early + late] == [0, 1, 2, 3, 4]
    for sent, line in zip(early + late, metrics(folder), strict=True):
        assert {name: sent.get(name) for name in line} == line
    assert digests(folder) == digests(tiny_run)
    assert cli("verify", folder) == 0


def test_from_python_beside_a_run_of_the_callers(wandb, tmp_path, tiny_run):
    own = wandb.init(dir=tmp_path, settings=wandb.Settings(console="off"))

    def stop(line):
        raise KeyError

    options = {"replay_dir": tiny_run, "gin_files": "configs/offline/bc.gin", "subset": "50%", "wandb": True}
    options["gin_bindings"] = ["Runner.training_steps=8", "Runner.evaluation_steps=0"]
    with pytest.raises(KeyError):
        batch_rl.train_offline(tmp_path / "bc", on_iteration=stop, **options)
    ((run, config, history),) = logs(tmp_path / "bc")
    assert (run.project, config["data"]["subset"], len(history)) == ("batch_rl", "50%", 1)
    assert wandb.run is own and own.id != run.run_id
    own.finish()


def test_the_launcher_passes_it_on(wandb, tmp_path):
    bindings = [f"--gin_bindings={binding}" for binding in TINY[1:]]
    assert not cli(
        "launch", f"--root={tmp_path}", "--seeds=1", "--gin_files=configs/cartpole.gin", *bindings, "--wandb"
    )
    ((run, _, history),) = logs(tmp_path / "CartPole-v1/1")
    assert (run.project, len(history)) == ("batch_rl", 5)


@pytest.fixture
def folder(tiny_run, tmp_path, monkeypatch):
    """A finished run in the folder of a user called alice."""
    monkeypatch.setenv("LOGNAME", "alice")
    return RunFolder(shutil.copytree(tiny_run, tmp_path / "alice/CartPole-v1/1"))


def upload(folder, settings=()):
    manifest = read_manifest(folder)
    log = WandbLog(folder, dataclasses.replace(manifest, settings=manifest.settings | dict(settings)), True)
    log.send()
    log.close(finished=True)


def test_a_failure_of_wandb_does_not_stop_the_run(wandb, tmp_path, capsys, monkeypatch):
    options = {"gin_files": "configs/cartpole.gin", "gin_bindings": TINY[1:], "wandb": True}
    lines = batch_rl.train(tmp_path / "run", on_iteration=lambda line: wandb.teardown(), **options)
    assert len(lines) == 5
    assert capsys.readouterr().out.count("Weights & Biases has failed") == 1
    assert is_behind(RunFolder(tmp_path / "run"))
    monkeypatch.setenv("WANDB_MODE", "online")  # With no key it cannot start, which a resume survives.
    upload(RunFolder(tmp_path / "run"))
    assert "Weights & Biases has failed" in capsys.readouterr().out
    wandb.teardown()
    monkeypatch.setenv("WANDB_MODE", "offline")
    batch_rl.train(tmp_path / "run", **options)
    assert [line["_step"] for line in logs(tmp_path / "run")[-1][2]] == [0, 1, 2, 3, 4]
    assert not is_behind(RunFolder(tmp_path / "run"))


@pytest.mark.parametrize("kind", ["ConnectionResetError", "CommError", "a damaged state"])
def test_nor_does_a_failure_at_the_first_start(wandb, folder, kind, monkeypatch, capsys):
    def fail(**options):
        raise {"ConnectionResetError": ConnectionResetError, "CommError": wandb.errors.CommError}[kind](
            "down"
        )

    monkeypatch.setattr(wandb, "init", fail)
    if kind == "a damaged state":
        (folder.root / "wandb").mkdir()
        (folder.root / "wandb/batch_rl.json").write_text("{")
    upload(folder)
    note = capsys.readouterr().out
    assert "Weights & Biases has failed" in note and kind.split()[-1].replace("state", "damaged") in note


class Server(BaseHTTPRequestHandler):
    """As much of W&B's service as a run needs. While it is `down`, it takes no history."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
        self.server.received.append(body.decode())
        request, status = json.loads(body), 200
        if not self.path.endswith("file_stream"):
            run = {"id": "1", "name": "run", "project": {"name": "batch_rl", "entity": {"name": "team"}}}
            url = f"http://127.0.0.1:{self.server.server_port}/upload"
            files = [
                {"name": name, "uploadUrl": url} for name in (request.get("variables") or {}).get("files", ())
            ]
            answer = {"data": {"upsertBucket": {"bucket": run}, "createRunFiles": {"files": files}}}
        elif self.server.down:
            answer, status = {}, 503
        else:
            lines = request.get("files", {}).get("wandb-history.jsonl", {}).get("content", [])
            self.server.steps += [json.loads(line)["_step"] for line in lines]
            answer = {}
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def do_PUT(self):
        self.server.received.append(self.rfile.read(int(self.headers["Content-Length"])).decode())
        self.send_response(200)
        self.end_headers()

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(wandb, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Server) as server:
        server.received, server.steps, server.down = [], [], False
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("WANDB_MODE", "online")
        yield server
        wandb.teardown()
        server.shutdown()


def test_an_upload_that_times_out_is_sent_later(wandb, server, folder, monkeypatch, capsys):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    server.down = True
    with monkeypatch.context() as patch:
        patch.setattr("batch_rl.runs.wandb_log._FINISH_SECONDS", 0.5)
        upload(folder)
    assert "TimeoutError" in capsys.readouterr().out and is_behind(folder) and not server.steps
    wandb.teardown()  # As when the command ends.
    server.down = False
    upload(folder)
    assert server.steps == [0, 1, 2, 3, 4] and not is_behind(folder)


def test_no_path_or_name_of_the_user_is_sent(wandb, server, folder, tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "0" * 40)
    init, given = wandb.init, {}
    monkeypatch.setattr(wandb, "init", lambda **options: given.update(options) or init(**options))
    policy = "'/scratch/alice/expert/Pong/1/policies/policy.3.npz'"
    upload(folder, {"Runner.behaviour_policy": policy, "my_loss.tables": "['~/a.npy', '/home/bob/b.npy']"})
    sent = "".join(server.received)
    assert all(text in sent for text in ("policy.3.npz", "a.npy", "b.npy", "CartPole-v1/1"))
    private = ("alice", "bob", "/scratch", tmp_path.name, sys.executable, f'"{socket.gethostname()}"')
    assert [text for text in private if text in sent] == []
    assert given["settings"].x_disable_meta  # The fixture sets this too, so the server cannot show it.


def test_a_launch_with_no_login_is_refused_before_any_job(wandb, server, tmp_path):
    with pytest.raises(UserError, match=r"not logged in.*wandb login"):
        cli("launch", f"--root={tmp_path}/runs", "--gin_files=configs/cartpole.gin", "--wandb")
    assert not (tmp_path / "runs").exists()
    (tmp_path / "netrc").write_text(f"machine 127.0.0.1:{server.server_port} login user password {'0' * 40}")
    assert import_wandb(True) is wandb and not server.received


def test_refusals(wandb, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="--wandb cannot be a/b"):
        train_tiny(tmp_path / "run", "--wandb=a/b")
    assert not (tmp_path / "run").exists()
    monkeypatch.setenv("WANDB_MODE", "online")  # With no key, so it has nothing to send anywhere.
    with pytest.raises(UserError, match="WANDB_MODE=offline"):
        train_tiny(tmp_path / "run", "--wandb")
    monkeypatch.setitem(sys.modules, "wandb.sdk", None)
    with pytest.raises(UserError, match=r"batch_rl\[wandb\]"):
        cli("launch", f"--root={tmp_path}/runs", "--gin_files=configs/cartpole.gin", "--wandb")
