"""`pull` as an HTTP client: log-ins, signed URLs, waits, cut replies and Ctrl-C, against a server on loopback."""

import base64
import contextlib
import email.utils
import gzip
import http.server
import shutil
import signal
import ssl
import subprocess
import sys
import threading
import time
import traceback
import types

import pytest
import requests
from helpers import FIXTURES, cli, digests, run

from batch_rl import UserError
from batch_rl.console.address import parse_address
from batch_rl.publish import _download

RUN = FIXTURES / "v2/atari"
SECRET = "hunter2"
QUERY = "sv=2024&sig=hunter2%2B%2F%3D&to=a@b"


class Handler(http.server.BaseHTTPRequestHandler):
    """Serves the export under /data. The server's `script` may answer first, and then returns True."""

    def do_GET(self):
        path, _, self.query = self.path.partition("?")
        self.body = self.server.files.get(path.rpartition("/")[2])
        self.is_archive = path.endswith(".zip")
        self.server.asked.append(self)
        with contextlib.suppress(ConnectionError):
            if not self.server.script(self):
                self.send_file()

    def send_file(self, most=None, ranges=True):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1]) if ranges else 0
        part = {"Content-Range": f"bytes {start}-{len(self.body) - 1}/{len(self.body)}"} if start else {}
        return self.answer(206 if start else 200, part, self.body[start:], most)

    def answer(self, status, headers=(), body=b"", most=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **dict(headers)}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body[:most])
        return True

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    cli("export", RUN, folder, "--pack")
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def serving(files, tls=None):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        server.files, server.asked, server.script = files, [], lambda _: False
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}/data"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            yield server
        finally:
            server.shutdown()


@pytest.fixture
def web(files, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    monkeypatch.setattr(_download, "_PAUSES", (0, 0))
    with serving(files) as server:
        yield server


def pull(url, tmp_path):
    cli("pull", url, tmp_path / "copy", "--no_frames")
    assert digests(tmp_path / "copy", "meta/*") == digests(RUN, "meta/*")
    assert not (tmp_path / "copy/.downloads").exists()


def ranges(web):
    return [request.headers.get("Range") for request in web.asked if request.is_archive]


def basic(login):
    return f"Basic {base64.b64encode(login.encode()).decode()}"


def assert_no_secret(tmp_path, capfd, error=None):
    stored = b"".join(path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())
    said = "".join([*capfd.readouterr(), *(traceback.format_exception(error) if error else ())])
    assert SECRET.encode() not in stored and SECRET not in said


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("me:hunter2", "me:hunter2"),
        ("me%40lab:hunter2%2F%C3%A9", "me@lab:hunter2/é"),
        ("me@lab:a@hunter2", "me@lab:a@hunter2"),
        ("me:a/b?c#hunter2", "me:a/b?c#hunter2"),
        ("hunter2", "hunter2:"),
    ],
)
def test_a_log_in_and_a_query_reach_every_request_and_nothing_else(web, tmp_path, capfd, typed, meant):
    pull(f"http://{typed}@{web.host}/data/index.json?{QUERY}", tmp_path)
    assert [(r.headers["Authorization"], r.query) for r in web.asked] == [(basic(meant), QUERY)] * 2
    assert_no_secret(tmp_path, capfd)


@pytest.mark.parametrize(
    ("script", "message"),
    [
        (lambda r: r.answer(403), "signature may have expired"),
        (lambda r: r.answer(404), "it is not there"),
        (lambda r: r.answer(500), "answered 500"),
        (lambda r: r.answer(302, {"Location": r.path}), "redirects"),
        (
            lambda r: r.answer(302, {"Location": f"odd://me:{SECRET}@127.0.0.1{r.path}"}),
            "odd://127.0.0.1/data",
        ),
        (lambda r: r.wfile.write(f"{r.requestline}\r\n".encode()), "GET /data"),
        (lambda r: r.answer(200, body=f"<html>{r.path}".encode()), "web page"),
    ],
)
@pytest.mark.parametrize("of_archive", [False, True])
def test_no_failure_shows_a_secret(web, tmp_path, capfd, script, message, of_archive):
    web.script = lambda request: request.is_archive == of_archive and script(request)
    with pytest.raises(UserError, match=message) as caught:
        pull(f"http://me:{SECRET}@{web.host}/data?{QUERY}", tmp_path)
    assert_no_secret(tmp_path, capfd, caught.value)


@pytest.mark.parametrize(
    "arguments",
    [
        "export RUN http://LOGIN/x?QUERY",
        "export RUN http://LOGIN/x?QUERY --format=dqn_replay",
        "export RUN nosuch://LOGIN/x",
        "export RUN LOGIN/x",
        "pull RUN http://LOGIN/x?QUERY",
        "pull http:/LOGIN/x copy",
        "pull a b http://LOGIN/x?QUERY",
        "pull a b --storage-option=secret=hunter2",
        "inspect http://LOGIN/x?QUERY",
    ],
)
def test_no_mistake_shows_a_secret(web, tmp_path, capfd, monkeypatch, arguments):
    monkeypatch.chdir(tmp_path)
    words = arguments.replace("LOGIN", f"me:a/{SECRET}@{web.host}").replace("QUERY", QUERY).split()
    with pytest.raises(UserError) as caught:
        cli(*(RUN if word == "RUN" else word for word in words))
    assert SECRET not in str(caught.value) and not web.asked and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "url",
    ["http://host:8000/me@lab/x", "http://[::1]:8000/a@b", "hf://datasets/me/data@v1", "s3://bucket/a:b@c"],
)
def test_a_path_with_an_at_sign_is_no_log_in(url):
    assert str(parse_address(url)) == url


def test_a_refused_log_in_can_go_in_netrc(web, tmp_path):
    web.script = lambda r: r.headers["Authorization"] != basic("me:pw") and r.answer(401)
    with pytest.raises(UserError, match=r"401 Unauthorized.*~/\.netrc"):
        pull(web.url, tmp_path)
    with pytest.raises(UserError, match="Check the user name and the password"):
        pull(f"http://me:wrong@{web.host}/data", tmp_path)
    (tmp_path / "netrc").write_text("machine 127.0.0.1 login me password pw\n")
    pull(web.url, tmp_path)


def test_a_redirect_to_another_server_gets_no_secret(web, files, tmp_path):
    with serving(files) as other:
        web.script = lambda r: r.answer(308, {"Location": f"http://{other.host}{r.path.partition('?')[0]}"})
        pull(f"http://me:{SECRET}@{web.host}/data?{QUERY}", tmp_path)
    assert [(r.headers["Authorization"], r.query) for r in other.asked] == [(None, "")] * 2
    assert all(r.headers["User-Agent"].startswith("batch_rl/") for r in [*web.asked, *other.asked])


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_is_refused_until_its_authority_is_named(web, files, tmp_path, monkeypatch):
    key, certificate, tls = (
        tmp_path / "key",
        tmp_path / "certificate",
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER),
    )
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext subjectAltName=IP:127.0.0.1"
    run(["openssl", *request.split(), "-keyout", key, "-out", certificate], check=True)
    tls.load_cert_chain(certificate, key)
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", requests.certs.where())
    with serving(files, tls) as server:
        with pytest.raises(UserError, match=r"certificate was refused.*set SSL_CERT_FILE"):
            pull(f"https://{server.host}/data", tmp_path)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        pull(f"https://{server.host}/data", tmp_path)


def test_a_server_that_compresses_unasked(web, tmp_path):
    web.script = lambda r: r.answer(200, {"Content-Encoding": "gzip"}, gzip.compress(r.body))
    pull(web.url, tmp_path)


@pytest.fixture
def clock(monkeypatch):
    """Lets the downloader's waits pass at once, and adds them up."""
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(_download, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    monkeypatch.setattr(
        _download.Downloader, "_pause", lambda _, s: setattr(clock, "now", clock.now + max(0, s))
    )
    return clock


@pytest.mark.parametrize(("status", "as_date"), [(429, False), (503, False), (429, True)])
def test_it_waits_as_long_and_as_often_as_it_is_asked(web, tmp_path, clock, capsys, status, as_date):
    wait = email.utils.formatdate(time.time() + 600, usegmt=True) if as_date else "600"
    web.script = lambda r: len(web.asked) <= 5 and r.answer(status, {"Retry-After": wait})
    pull(web.url, tmp_path)
    assert clock.now == pytest.approx(5 * 600, rel=0.1 * as_date) and len(web.asked) == 7
    assert capsys.readouterr().err.count(f"as {web.url} asks") == 5


@pytest.mark.parametrize(
    ("wait", "message", "requests"), [("7200", "try later", 1), ("1", "answered 429", 9)]
)
def test_it_does_not_wait_for_ever(web, tmp_path, clock, wait, message, requests):
    web.script = lambda r: r.answer(429, {"Retry-After": wait})
    with pytest.raises(UserError, match=message):
        pull(web.url, tmp_path)
    assert len(web.asked) == requests


def test_a_cut_download_goes_on_for_as_long_as_it_gets_further(web, files, tmp_path):
    web.script = lambda r: r.send_file(most=3000)
    pull(web.url, tmp_path)
    size = max(map(len, files.values()))
    assert size > 12_000 and ranges(web) == [None, *(f"bytes={n}-" for n in range(3000, size, 3000))]


def test_a_server_without_ranges_sends_it_again(web, tmp_path):
    web.script = lambda r: r.send_file(most=3000 if len(web.asked) == 2 else None, ranges=False)
    pull(web.url, tmp_path)
    assert ranges(web) == [None, "bytes=3000-"]


@pytest.mark.parametrize("is_spoilt", [False, True])
def test_the_next_pull_goes_on_with_a_cut_download(web, tmp_path, is_spoilt):
    web.script = lambda r: r.answer(500) if "Range" in r.headers else r.send_file(most=3000)
    with pytest.raises(UserError, match="What has arrived is kept"):
        pull(web.url, tmp_path)
    if is_spoilt:
        next(tmp_path.glob("copy/.downloads/*")).write_bytes(bytes(3000))
    web.asked, web.script = [], lambda _: False
    pull(web.url, tmp_path)
    assert ranges(web) == (["bytes=3000-", None] if is_spoilt else ["bytes=3000-"])


def test_ctrl_c_does_not_wait_for_a_stalled_server(web, tmp_path):
    stalled = threading.Event()

    def stall(request):
        stalled.set()
        return not request.rfile.read(1)  # Until the client hangs up.

    web.script = lambda request: request.is_archive and stall(request)
    # The time limit is far beyond this test's patience, so only Ctrl-C can end the command.
    command = [sys.executable, "-m", "batch_rl", "pull", web.url, tmp_path / "copy", "--timeout=9999"]
    command = ["env", "--default-signal=INT", *command]  # A shell's background job ignores Ctrl-C.
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            assert stalled.wait(120)
            process.send_signal(signal.SIGINT)
            assert (process.communicate(timeout=120)[1], process.returncode) == ("Stopped.\n", 130)
        finally:
            process.kill()
