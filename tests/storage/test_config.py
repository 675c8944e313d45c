"""Tests of reading and editing config.toml."""

import pytest

from forgestore import ForgestoreError
from tests.helpers.common import run_git


@pytest.mark.parametrize("value", ["Ada", '李 "Q" \\ # x', ""])
def test_config_value_round_trips(store, value):
    assert store.config("user.name") is None
    assert store.config("user.name", value) == store.config("user.name") == value


@pytest.mark.parametrize(
    ("name", "author"), [("Ada", "Ada"), ("A <x> B", "A x B"), (" ", "forgestore")]
)
def test_user_is_sanitized_into_valid_git_author(store, pool, name, author):
    store.config("user.name", name)
    store.config("user.email", "<ada@example.org>")
    store.add(pool)
    assert run_git(store.path / "git", "log", "--format=%an|%ae") == f"{author}|ada@example.org\n"
    assert run_git(store.path / "git", "fsck", "--strict") == ""


@pytest.mark.parametrize(
    "text",
    [
        '[user]\nname = "Ada" # mine\n',
        '\ufeff[user]\r\nname = "Ada" # mine\r\n',
        'user.name = "Ada" # mine',
        'user = { name = "Ada" } # mine\n',
    ],
)
def test_setting_keys_preserves_manual_edits(store, tmp_path, text):
    file = store.path / "config.toml"
    file.write_bytes(text.encode())
    store.remote_add("nas", tmp_path)
    store.config("user.email", "ada@example.org")
    config_values = [store.config(key) for key in ("user.name", "user.email", "remotes.nas")]
    assert config_values == ["Ada", "ada@example.org", str(tmp_path)]
    assert "# mine" in file.read_text()


@pytest.mark.parametrize(
    ("text", "expected_message"),
    [
        (b"colour = 1", "colour"),
        (b"[user]\nnmae = 'x'", "nmae"),
        (b"[user]\nname = 1", "user.name"),
        (b"\n[user", "config.toml"),
        (b"# \xff", "config.toml"),
    ],
)
def test_unknown_key_or_malformed_file_raises_error(store, text, expected_message):
    (store.path / "config.toml").write_bytes(text)
    with pytest.raises(ForgestoreError, match=expected_message):
        store.ls()


@pytest.mark.parametrize(
    ("key", "value"),
    [("user.nmae", "x"), ("user", "x"), ("remotes.a.b", "x"), ("user.name", "a\nb")],
)
def test_invalid_key_or_value_leaves_file_unchanged(store, key, value):
    original_bytes = (store.path / "config.toml").read_bytes()
    with pytest.raises(ForgestoreError):
        store.config(key, value)
    assert (store.path / "config.toml").read_bytes() == original_bytes


def test_config_changes_remote_url(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store.remote_add("origin", "old")
    store.config("remotes.origin", "new")
    assert store.remotes() == {"origin": str(tmp_path / "new")}
