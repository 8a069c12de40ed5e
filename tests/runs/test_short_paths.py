import pytest

from batch_rl.runs.short_paths import public_parts, short_paths, with_short_paths


@pytest.fixture(autouse=True)
def alice(monkeypatch):
    monkeypatch.setenv("LOGNAME", "alice")


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        ("/scratch/alice/data/Pong", ["data", "Pong"]),
        ("/mnt/home/bob/data", ["data"]),
        ("/Users/bob", []),
        ("../../data", ["data"]),
        ("/work/alice_runs/malice", ["work", "user_runs", "malice"]),
    ],
)
def test_public_parts(path, parts):
    assert public_parts(path) == parts


def test_a_path_keeps_only_what_tells_it_apart():
    paths = ["/x/fresh/data", "/x/old/data", "/x/old/expert_pong", "/home/bob"]
    assert list(short_paths(paths).values()) == ["fresh/data", "old/data", "expert_pong", "~"]


@pytest.mark.parametrize(
    ("value", "short"),
    [
        ("'/home/Bob Smith/w.npz'", "'w.npz'"),
        ("('/a/x/w.npz', \"~/y/w.npz\")", "('x/w.npz', \"y/w.npz\")"),
        ("{'file': 'init=/a/w.npz'}", "{'file': 'init=w.npz'}"),
        ("'s3://bucket/alice/w.npz'", "'w.npz'"),
        ("'ALE/Pong-v5'", "'ALE/Pong-v5'"),
        ("'a / b'", "'a / b'"),
        ("@scope/loss", "@scope/loss"),
    ],
)
def test_paths_in_a_setting(value, short):
    assert with_short_paths(value) == short
