"""`export` and `pull`, against a web server and MinIO on loopback."""

import contextlib
import functools
import getpass
import hashlib
import http.server
import json
import os
import shutil
import socket
import subprocess
import threading
import zipfile
from pathlib import Path

import ale_py
import pytest
from helpers import SMALL_ATARI, cli, digests, flip_byte, manifest, run, train, wait_for

from batch_rl import UserError, open_games
from batch_rl.publish import _download, pull
from batch_rl.publish.stores._fsspec import FsspecStore

PLACES = ("Breakout/1", "Breakout/2", "Pong/1")
VICTIM = "Breakout/2/meta/meta.1.npz"


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(_download, "_PAUSES", (0, 0))


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("root")
    brief = ("Runner.num_iterations=2", "Runner.training_steps=60", "Runner.max_steps_per_episode=40")
    for game, seed in (place.split("/") for place in PLACES):
        train(root / game / seed, f"--game={game}", f"--seed={seed}", *brief, config="random.gin")
    return root


@pytest.fixture(scope="module")
def exports(root, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    cli("export", root, folder / "plain")
    cli("export", root, folder / "packed", "--pack")
    return folder


class Handler(http.server.SimpleHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        faults = self.server.faults.get(self.path.split("/", 2)[2], [])
        if not faults:
            return super().do_GET()
        fault, body = faults.pop(), Path(self.translate_path(self.path)).read_bytes()
        if isinstance(fault, int):
            return self.send_error(fault)
        body = b"\n<!doctype html><h1>Please sign in</h1>" if fault == "page" else body
        self.send_response(200)
        if fault not in ("endless", "quiet cut"):
            self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        with contextlib.suppress(ConnectionError):
            self.wfile.write(body if fault == "page" else body[:100])
            while fault == "endless":
                self.wfile.write(bytes(4096))
            if fault == "stall":
                self.rfile.read(1)  # Until the client hangs up.

    def log_message(self, *_):
        pass


@pytest.fixture
def web(exports, tmp_path, monkeypatch):
    """Serves a copy of the exports, which a test may change."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    # The default of 5 would drop some of pull's connections, which are then tried again only after a second.
    monkeypatch.setattr(http.server.ThreadingHTTPServer, "request_queue_size", 64)
    folder = shutil.copytree(exports, tmp_path / "served")
    with http.server.ThreadingHTTPServer(
        ("127.0.0.1", 0), functools.partial(Handler, directory=folder)
    ) as server:
        server.folder, server.asked, server.faults = folder, [], {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def assert_pulled(root, copy, places=PLACES, frames=True):
    assert sorted(path.parent.relative_to(copy).as_posix() for path in copy.glob("*/*/manifest.json")) == [
        *places
    ]
    for place in places:
        shards = "replay_logs/*" if frames else "replay_logs/*action*"
        patterns = (shards, "meta/*", "manifest.json", "config.gin", "metrics.jsonl")
        assert digests(copy / place, *patterns) == digests(root / place, *patterns)


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_a_pull_fetches_only_what_was_asked_and_gives_the_original_bytes(root, web, tmp_path, capsys, kind):
    url, copy = f"{web.url}/{kind}/", tmp_path / "copy"
    cli("pull", url, copy, "--games=breakout", "--seeds=2", "--dry_run")
    plan = capsys.readouterr().out
    assert "1 run of 1 game, 160 steps. To download: " in plan and not copy.exists() and len(web.asked) == 1
    cli("pull", url, copy, "--games=breakout", "--seeds=2")
    assert_pulled(root, copy, ["Breakout/2"])
    assert all("Breakout/2" in path or "index.json" in path for path in web.asked)
    promised = float(plan.partition("disk: ")[2].partition(" kB")[0]) * 1000
    assert promised == pytest.approx(sum(p.stat().st_size for p in copy.rglob("*") if p.is_file()), rel=0.15)
    web.asked.clear()
    cli("pull", f"{url}index.json", copy, "--no_frames")
    assert_pulled(root, copy, frames=False)
    assert not any("Breakout/2" in path for path in web.asked)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("cut", "reply was cut off"),
        ("quiet cut", "shorter than the index's"),
        ("endless", "longer than the index's"),
        ("stall", "sent nothing for 1 seconds"),
        ("page", "sent a web page"),
        (404, "it is not there"),
        (503, "503"),
    ],
)
def test_a_bad_reply_is_named_and_what_was_complete_is_kept(root, web, tmp_path, fault, message):
    command = ("pull", f"{web.url}/plain", tmp_path / "copy", "--no_frames")
    web.faults[VICTIM] = [fault] * 3
    with pytest.raises(UserError, match=f"{VICTIM}.*{message}"):
        cli(*command, f"--timeout={1 if fault == 'stall' else 30}")
    assert not (tmp_path / "copy" / VICTIM).exists()
    kept = {path.name for path in (tmp_path / "copy/Breakout/2").rglob("*")}
    web.asked.clear()
    web.faults[VICTIM] = [503, "cut"]  # These pass, and are tried again.
    cli(*command)
    again = [path for path in web.asked if "Breakout" in path]
    assert "manifest.json" in kept and not any(
        "Breakout/1" in p or p.rpartition("/")[2] in kept for p in again
    )
    assert digests(tmp_path / "copy", "*/*/meta/*") == digests(root, "*/*/meta/*")


def test_a_changed_byte_is_refused(web, tmp_path):
    for kind, path in (
        ("plain", web.folder / "plain" / VICTIM),
        ("packed", *web.folder.glob("packed/Pong/1/*")),
    ):
        flip_byte(path)
        with pytest.raises(UserError, match="checksum is not the index's"):
            cli("pull", f"{web.url}/{kind}", tmp_path / kind, "--no_frames")
    assert not (tmp_path / "plain" / VICTIM).exists() and not (tmp_path / "packed/Pong/1/meta").exists()


@pytest.mark.parametrize("kind", ["plain", "packed"])
def test_pulling_again_replaces_a_damaged_file(root, exports, tmp_path, kind):
    command = ("pull", f"file://{exports / kind}", tmp_path, "--no_frames")
    cli(*command)
    (tmp_path / VICTIM).write_bytes(b"xx")
    cli(*command)
    assert digests(tmp_path, "*/*/meta/*") == digests(root, "*/*/meta/*")
    assert [path.read_bytes() for path in tmp_path.glob("*/*/set_aside/*/*/*")] == [b"xx"]


def test_a_copy_beside_its_run_is_rebuilt_but_not_published(root, exports, tmp_path, capsys):
    shutil.copytree(root / "Pong/1", tmp_path / "both/run")
    shutil.copytree(exports / "plain/Pong/1", tmp_path / "both/backup")
    cli("export", tmp_path / "both", tmp_path / "out")
    assert "backup is a copy of" in capsys.readouterr().out and not (tmp_path / "out/backup").exists()
    cli("rebuild", tmp_path / "both")
    assert digests(tmp_path / "both/backup") == digests(root / "Pong/1")


def edit_index(folder, change):
    index = json.loads((folder / "index.json").read_text())
    change(index["runs"][0])
    (folder / "index.json").write_text(json.dumps(index))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        *(
            (lambda run, p=place: run.update(place=p), "could lead out")
            for place in ("../x", "/x", "a/../../x", "a\\..")
        ),
        *(
            (lambda run, n=name: run["files"][0].update(name=n), "is not a file of a run")
            for name in ("../../../x", "/tmp/x", "meta/../../x", "sitecustomize.py", "config.gin\n")
        ),
        (lambda run: run["files"][0].update(size=-1), r"Expected `int` >= 0 - at .*size"),
        (lambda run: run["files"][0].update(sha256=None), "not the index of"),
        (lambda run: run.update(place="Pong/1"), "each of them once"),
        (lambda run: run.update(frame_bytes=2**40 - 1), "too little room"),
        (lambda run: run.pop("files"), "not the index of"),
    ],
)
def test_a_hostile_index_writes_nothing(web, tmp_path, change, message):
    edit_index(web.folder / "plain", change)
    with pytest.raises(UserError, match=message):
        cli("pull", f"{web.url}/plain", tmp_path / "a/b/copy")
    assert list(tmp_path.iterdir()) == [web.folder]


def test_an_index_that_misdescribes_a_run_is_refused(web, tmp_path):
    edit_index(web.folder / "packed", lambda run: run.update(steps=1))
    edit_index(web.folder / "plain", lambda run: run["files"].pop())
    for kind, message in (
        ("packed", "not of the run that the index lists"),
        ("plain", "lacks invalid_range"),
    ):
        with pytest.raises(UserError, match=message):
            cli("pull", web.folder / kind, tmp_path / kind)


@pytest.mark.parametrize(
    ("name", "method"), [("../../x", zipfile.ZIP_STORED), ("meta/meta.9.npz", zipfile.ZIP_DEFLATED)]
)
def test_a_hostile_archive_writes_nothing(web, tmp_path, name, method):
    (path,) = web.folder.glob("packed/Breakout/1/*")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr(name, bytes(10**6), method)
    honest = {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    edit_index(web.folder / "packed", lambda run: run["files"][0].update(honest))
    with pytest.raises(UserError, match="not a plain file of a run"):
        cli("pull", f"{web.url}/packed", tmp_path / "copy")
    assert [p for p in (tmp_path / "copy").rglob("*") if p.is_file() and ".lock" not in p.parts] == []


def test_an_archive_whose_directory_points_outside_it_is_refused(web, tmp_path):
    (path,) = web.folder.glob("packed/Breakout/1/*")
    path.write_bytes(path.read_bytes()[1000:])  # Its first file then seems to begin before its first byte.
    honest = {"size": path.stat().st_size, "sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    edit_index(web.folder / "packed", lambda run: run["files"][0].update(honest))
    with pytest.raises(UserError, match=r"archive of .* was refused"):
        cli("pull", f"{web.url}/packed", tmp_path / "copy")


def test_mistakes_are_named(root, web, tmp_path):
    before, url = digests(root, "*/*/*"), f"{web.url}/plain"
    web.faults["index.json"] = ["page"]
    shutil.copytree(root / "Pong/1", tmp_path / "taken/Breakout/1")
    for arguments, message in {
        ("pull", url, tmp_path / "copy"): "it is a web page",
        ("pull", f"{web.url}/other", tmp_path / "copy"): "other/index.json: it is not there",
        ("pull", url, tmp_path / "copy", "--games=Pnog"): "Did you mean Pong",
        ("pull", url, tmp_path / "copy", "--seeds=1-2"): r"no seed 2 of Pong, only \[1\]",
        ("pull", url, tmp_path / "taken"): "holds another run",
        ("export", root, url): "cannot be written to",
        ("export", root, "nosuch://bucket"): "Protocol not known|needs fsspec",
    }.items():
        with pytest.raises(UserError, match=message):
            cli(*arguments)
    assert digests(root, "*/*/*") == before and not (tmp_path / "copy").exists()


@pytest.mark.slow
def test_a_full_disk_keeps_what_was_complete(root, exports, tmp_path, monkeypatch):
    if run(["mount", "-t", "tmpfs", "-o", "size=160k", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount a small file system")
    try:
        monkeypatch.setattr(
            pull.Pull, "free_bytes", lambda _: 10**9
        )  # As if another program filled it meanwhile.
        with pytest.raises(UserError, match="No space left"):
            cli("pull", exports / "plain", tmp_path)
        assert digests(tmp_path, "Breakout/1/meta/*") == digests(root, "Breakout/1/meta/*")
        assert not run(["mount", "-o", "remount,size=9m", tmp_path]).returncode
        cli("pull", exports / "plain", tmp_path)
        assert_pulled(root, tmp_path)
        assert open_games(tmp_path).names == ["Breakout", "Pong"]
    finally:
        run(["umount", "--lazy", tmp_path])


def test_an_export_tells_nothing_of_the_machine_and_holds_no_rom(atari_run, tmp_path):
    home = tmp_path / f"home/{getpass.getuser()}_the_user"
    parent = shutil.copytree(atari_run, home / "parent")
    tuned = (f"--init_checkpoint_dir={parent}", f"--replay_dir={parent}", "Agent.offline_share=0.5")
    idle = (
        "Runner.num_iterations=1",
        "Agent.min_replay_history=240",
        "Agent.name='a|<b>*c*'",
        "Agent.loss=@dqn_loss",
    )
    train(home / "data/tuned", *SMALL_ATARI, *tuned, *idle)
    cli("collect", parent, home / "data/frozen", "--steps=10", "--num_envs=1")
    with (home / "data/frozen/config.gin").open("a") as config:
        config.write(f"# From {home}\n")
    cli("export", home / "data", tmp_path / "out")
    everything = b""
    for path in filter(Path.is_file, (tmp_path / "out").rglob("*")):
        everything += path.read_bytes()
        if path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                everything += b"".join(map(archive.read, archive.namelist()))
    rom = ale_py.roms.get_rom_path("breakout").read_bytes()
    secrets = [
        b"_the_user",
        str(tmp_path.parent).encode(),
        b"site-packages",
        *(rom[i : i + 64] for i in (0, 500, 1000)),
    ]
    assert [secret for secret in secrets if secret in everything] == []
    assert manifest(tmp_path / "out/tuned")["parents"][0]["checksum"]
    assert r"| a\|\<b\>\*c\* |" in (tmp_path / "out/README.md").read_text()


def test_the_hub_reads_the_card(exports):
    hub = pytest.importorskip("huggingface_hub", reason="needs the hf extra")
    card = hub.DatasetCard((exports / "plain/README.md").read_text())
    assert (card.data.task_categories, card.data.size_categories) == (["reinforcement-learning"], ["n<1K"])
    assert "| Breakout (actions 4) | random | 1, 2 | 320 | " in card.text and ale_py.__version__ in card.text


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    """The flags that reach a MinIO server, which has a bucket called data."""
    s3fs = pytest.importorskip("s3fs", reason="needs the s3 extra")
    if not shutil.which("minio"):
        pytest.skip("needs MinIO's server, minio, on the PATH")
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    options, folder = (
        {"endpoint_url": f"http://{address}", "key": "tester", "secret": "not-a-secret"},
        tmp_path_factory.mktemp("s3"),
    )
    settings = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": "not-a-secret",
        "MINIO_UPDATE": "off",
        "MINIO_BROWSER": "off",
    }
    command = [
        "minio",
        "server",
        folder / "store",
        "--address",
        address,
        "--certs-dir",
        folder / "certs",
        "--quiet",
    ]
    with (
        pytest.MonkeyPatch.context() as patch,
        subprocess.Popen(command, env=os.environ | settings) as server,
    ):
        patch.setenv("no_proxy", "127.0.0.1")
        try:
            files = s3fs.S3FileSystem(**options, use_listings_cache=False)

            def has_bucket():
                with contextlib.suppress(Exception):
                    files.mkdir("data")
                    return True

            wait_for(has_bucket)
            yield files, [f"--storage_option={name}={value}" for name, value in options.items()]
        finally:
            server.kill()


@pytest.mark.slow
def test_through_s3_with_an_upload_that_is_interrupted(root, s3, tmp_path, monkeypatch):
    (files, flags), written, write = s3, [], FsspecStore.write

    def interrupted(store, name, data):
        written.append(name.rpartition("/")[0] or name)
        if len(written) == 2:
            raise KeyboardInterrupt
        write(store, name, data)

    monkeypatch.setattr(FsspecStore, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        cli("export", root, "s3://data/v1", *flags)
    with pytest.raises(UserError, match=r"index\.json: it is not there"):
        cli("pull", "s3://data/v1", tmp_path, *flags)
    (first,) = files.ls("data/v1/Breakout/1", detail=True)
    cli("export", root, "s3://data/v1", *flags)
    assert written[2:] == [*PLACES, "README.md", "index.json"]
    assert files.ls("data/v1/Breakout/1", detail=True)[0]["LastModified"] == first["LastModified"]
    with pytest.raises(UserError, match="never replaced"):
        cli("export", root, "s3://data/v1", *flags)
    cli("pull", "s3://data/v1", tmp_path, "--seeds=1", "--no_frames", *flags)
    assert_pulled(root, tmp_path, ["Breakout/1", "Pong/1"], frames=False)
    (archive,) = files.ls("data/v1/Breakout/2")
    files.pipe(archive, files.cat(archive)[:-1])
    with pytest.raises(UserError, match="shorter than the index's"):
        cli("pull", "s3://data/v1", tmp_path, *flags)


@pytest.mark.slow
def test_s3_keeps_a_readme_and_names_its_refusals(root, s3, tmp_path, capsys):
    files, flags = s3
    files.pipe("data/one/README.md", b"Mine.")
    cli("export", root / "Pong/1", "s3://data/one", *flags)
    assert files.cat("data/one/README.md") == b"Mine." and "left as it was" in capsys.readouterr().out
    with pytest.raises(UserError, match="Check your credentials"):
        cli("pull", "s3://data/one", tmp_path / "copy", *flags, "--storage_option=secret=wrong")
    cli("pull", "s3://tester:not-a-secret@data/one", tmp_path / "by_url", flags[0], "--no_frames")
    assert digests(tmp_path / "by_url", "meta/*") == digests(root / "Pong/1", "meta/*")
    assert "not-a-secret" not in capsys.readouterr().out
    with pytest.raises(UserError, match="bucket or folder is not there"):
        cli("export", root, "s3://nosuch/v1", *flags)
