"""Tests for parsing remote URLs."""

import pytest

from forgestore import ForgestoreError
from forgestore.remote.url import parse_remote_url


@pytest.mark.parametrize(
    ("url", "expected_kind", "expected_url"),
    [
        ("s3://bucket", "s3", None),
        ("S3://bucket/a b/c@d/", "s3", "s3://bucket/a b/c@d"),
        ("hf://datasets/owner/name/", "hub", "hf://datasets/owner/name"),
        ("https://host.example:3000/a/b.git", "git", None),
        ("https://me:secret@host.example/a/b", "git", "https://host.example/a/b"),
        ("https://me:se@cret@host.example/a/b", "git", "https://host.example/a/b"),
        ("https://secret@host.example/a/b", "git", "https://host.example/a/b"),
        ("ssh://git:secret@host.example/a/b", "git", "ssh://git@host.example/a/b"),
        ("git@host.example:a/b.git", "git", None),
        ("alias:a/b.git", "git", None),
        ("/mnt/a:b", "folder", None),
    ],
)
def test_url_is_classified_and_normalized(url, expected_kind, expected_url):
    address = parse_remote_url(url)
    assert (address.kind, address.url) == (expected_kind, expected_url or url)
    assert "cret" not in repr(address)


@pytest.mark.parametrize(
    "url",
    [
        "s3://",
        "s3://key:secret@bucket/x",
        "s3://bucket/../x",
        "s3://bucket//x",
        "hf://owner/name",
        "https://me:sec/ret@host.example/a",
        "https://host.example/a?token=secret",
        "ssh://-oProxyCommand=x/a",
        "gs://me:secret@bucket",
        "s3:/bucket/x",
        " https://me:secret@host.example/a",
        "me:secret@host.example:a/b",
    ],
)
def test_malformed_url_is_rejected_without_echoing_it(url):
    with pytest.raises(ForgestoreError) as exc_info:
        parse_remote_url(url)
    assert "sec" not in f"{exc_info.value} {exc_info.value.hint}"


def test_hub_web_url_hints_at_hf_url():
    with pytest.raises(ForgestoreError) as exc_info:
        parse_remote_url("https://huggingface.co/datasets/team/pool/tree/main")
    assert exc_info.value.hint == "write hf://datasets/team/pool"


def test_store_rejects_url_with_password(store):
    url = "https://me:secret@host.example/a/b"
    for command in (store.remote_add, lambda name, url: store.config(f"remotes.{name}", url)):
        with pytest.raises(ForgestoreError, match="does not save passwords") as exc_info:
            command("origin", url)
        assert "secret" not in exc_info.value.hint
    assert store.remotes() == {}
