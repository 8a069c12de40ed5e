"""`export` and `pull` with the Hub's real library, against a stand-in for the Hub's API on loopback."""

import base64
import http.server
import json
import re
import threading
from urllib.parse import unquote

import pytest
from helpers import FIXTURES, cli, digests

from batch_rl import UserError
from batch_rl.console.address import parse_address
from batch_rl.publish.stores import open_store
from batch_rl.publish.stores._hub import hub_folder

RUN = FIXTURES / "v2/atari"
TOKEN = "hf_ofthetest"


class Handler(http.server.BaseHTTPRequestHandler):
    """Has one repository, datasets/me/data. Zip files go to its large-file storage, as on the Hub."""

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), value)
        self.end_headers()
        self.wfile.write(body)

    @property
    def has_token(self):
        return self.headers["Authorization"] == f"Bearer {TOKEN}"

    def read(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_GET(self):
        hub = self.server
        name = unquote(self.path).removeprefix("/datasets/me/data/resolve/main/")
        if hub.refusal and not self.has_token:
            self.answer(401, X_Error_Code=hub.refusal)
        elif name in hub.files:
            self.answer(200, hub.files[name])
        else:
            self.answer(404, X_Error_Code="EntryNotFound")

    def do_PUT(self):
        self.server.large[self.path[1:]] = self.read()
        self.answer(200)

    def do_POST(self):
        hub, body = self.server, self.read()
        if not self.has_token:
            self.answer(403, {"error": "You need a write token"})
        elif "/preupload/" in self.path:
            modes = {
                f["path"]: "lfs" if f["path"].endswith(".zip") else "regular"
                for f in json.loads(body)["files"]
            }
            self.answer(
                200,
                {"files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in modes.items()]},
            )
        elif self.path.endswith("/objects/batch"):
            wanted = json.loads(body)["objects"]
            for file in (file for file in wanted if file["oid"] not in hub.large):
                file["actions"] = {"upload": {"href": f"{hub.url}/{file['oid']}"}}
            self.answer(200, {"objects": wanted})
        elif "/commit/" in self.path:
            files = [json.loads(line)["value"] for line in body.splitlines()[1:]]
            hub.commits.append([file["path"] for file in files])
            for file in files:
                content = hub.large[file["oid"]] if "oid" in file else base64.b64decode(file["content"])
                hub.files[file["path"]] = content
            self.answer(200, {"commitUrl": f"{hub.url}/datasets/me/data/commit/0", "commitOid": "0"})
        else:  # The check of the card's header.
            self.answer(200, {})

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path, monkeypatch):
    constants = pytest.importorskip("huggingface_hub.constants", reason="needs the hf extra")
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.files, server.large, server.commits, server.refusal = {}, {}, [], None
        server.url = f"http://127.0.0.1:{server.server_port}"
        environment = {
            "no_proxy": "127.0.0.1",
            "NETRC": "/dev/null",
            "HF_ENDPOINT": server.url,
            "HF_TOKEN": TOKEN,
        }
        for name, value in environment.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(constants, "ENDPOINT", server.url)
        monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "token"))
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize(
    ("address", "files"),
    [
        ("https://huggingface.co/datasets/me/data", "main"),
        ("https://hf.co/datasets/me/data/?not-for-all-audiences=true#how-to-load-it", "main"),
        ("https://huggingface.co/datasets/me/data.git", "main"),
        ("https://huggingface.co/datasets/me/data/discussions/3", "main"),
        ("https://huggingface.co/datasets/me/data/tree/v2/my%20runs", "v2/my%20runs"),
        ("https://huggingface.co/datasets/me/data/resolve/refs%2Fpr%2F1", "refs%2Fpr%2F1"),
        ("hf://datasets/me/data@refs/pr/1/my runs", "refs%2Fpr%2F1/my%20runs"),
    ],
)
def test_each_address_of_a_repository_leads_to_its_files(monkeypatch, address, files):
    monkeypatch.delenv("HF_ENDPOINT", raising=False)
    found = hub_folder(parse_address(address), {})
    assert found.files_url == f"https://huggingface.co/datasets/me/data/resolve/{files}"


def test_an_export_is_one_commit_and_its_card_says_how_to_pull_it(hub, tmp_path):
    cli("export", RUN, "hf://datasets/me/data")
    assert [names[1:] for names in hub.commits] == [["README.md", "index.json"]]
    (on_the_card,) = re.findall(r"batch-rl pull (\S+) data", hub.files["README.md"].decode())
    page = f"{hub.url}/datasets/me/data"
    for number, url in enumerate([on_the_card, page, f"{page}/tree/main", f"{page}/blob/main/README.md"]):
        cli("pull", url, tmp_path / str(number), "--no_frames")
        assert digests(tmp_path / str(number), "meta/*") == digests(RUN, "meta/*")
    with pytest.raises(UserError, match="never replaced"):
        cli("export", RUN, page)


def test_the_files_of_300_runs_take_four_commits(hub):
    store, names = open_store("hf://datasets/me/data", {}), [str(number) for number in range(302)]
    for name in names:
        store.write(name, b"x")
    store.commit()
    assert hub.commits == [names[:100], names[100:200], names[200:300], names[300:]]


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        ("RepoNotFound", "me/data is private, or does not exist"),
        ("GatedRepo", r"me/data is gated\. Ask for access at http://\S+/datasets/me/data "),
    ],
)
def test_a_closed_repository_says_why_and_opens_with_a_log_in(hub, tmp_path, monkeypatch, code, reason):
    cli("export", RUN, "hf://datasets/me/data")
    hub.refusal, command = code, ("pull", "hf://datasets/me/data", tmp_path / "copy", "--no_frames")
    monkeypatch.delenv("HF_TOKEN")
    with pytest.raises(UserError, match=f"{reason}.*hf auth login`, or set HF_TOKEN"):
        cli(*command)
    (tmp_path / "token").write_text(TOKEN)  # As `hf auth login` does.
    cli(*command)
    assert digests(tmp_path / "copy", "meta/*") == digests(RUN, "meta/*")


def test_a_token_that_cannot_write_is_explained_and_not_shown(hub):
    with pytest.raises(UserError, match=r"You need a write token.*may write to me/data") as caught:
        cli("export", RUN, "hf://datasets/me/data", "--storage_option=token=hf_readonly")
    assert "hf_readonly" not in str(caught.value) and not hub.files
