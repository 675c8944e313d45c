"""Tests of remote names, and of the encoding of a remote's head."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import ForgestoreError, NotFoundError, Store, UsageError
from forgestore.remote import head
from tests.helpers.common import snapshot_directory

git_ids = st.binary(min_size=20, max_size=20).map(bytes.hex)
pack_names = st.binary(min_size=32, max_size=32).map(bytes.hex)
packs = st.builds(head.HistoryPack, pack_names, st.integers(0, 2**40), git_ids, st.lists(git_ids))
heads = st.builds(
    head.RemoteHead,
    st.just(head.FORMAT_VERSION),
    st.integers(0, 10**11),
    st.none() | git_ids,
    st.dictionaries(st.text(), git_ids, max_size=3),
    st.lists(packs, max_size=2),
)


@given(heads, st.data())
def test_head_round_trips_and_detects_truncation_or_bit_flip(original_head, data):
    encoded_head = bytearray(head.encode_head(original_head))
    assert head.decode_head(bytes(encoded_head)) == original_head
    offset = data.draw(st.integers(0, len(encoded_head) - 1))
    encoded_head[offset] ^= 1 << data.draw(st.integers(0, 7))
    for corrupt_data in (encoded_head, encoded_head[:offset]):
        with pytest.raises(ValueError, match="checksum"):
            head.decode_head(bytes(corrupt_data))


def test_remote_with_newer_format_is_not_read_or_written(store, remote):
    (remote / "heads" / f"{9:012}").write_bytes(
        head.encode_head(head.RemoteHead(head.FORMAT_VERSION + 1, 9))
    )
    initial_snapshot = snapshot_directory(remote)
    for command in (store.pull, store.push):
        with pytest.raises(ForgestoreError, match="has format 2"):
            command()
    assert snapshot_directory(remote) == initial_snapshot


def test_remote_add_saves_absolute_url_and_rejects_different_url(store, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert store.remote_add("nas", "far") == store.remote_add("nas", tmp_path / "far")
    with pytest.raises(ForgestoreError, match="already"):
        store.remote_add("nas", "other")
    assert store.remotes() == {"nas": str(tmp_path / "far")}


@pytest.mark.parametrize("name", ["", "a b", "a.b", "a/b", "-a"])
def test_invalid_remote_name_raises_usage_error(store, tmp_path, name):
    with pytest.raises(UsageError):
        store.remote_add(name, tmp_path)


def test_default_remote_is_origin_or_only_remote(store, pool, tmp_path):
    store.add(pool)
    store.remote_add("nas", tmp_path / "nas")
    assert store.push().remote == str(tmp_path / "nas")
    store.remote_add("backup", tmp_path / "backup")
    with pytest.raises(NotFoundError, match="no default remote"):
        store.push()
    store.remote_add("origin", tmp_path / "origin")
    assert store.push().remote == str(tmp_path / "origin")


def test_mistyped_remote_name_creates_no_directory(store, remote, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NotFoundError, match="did you mean origin"):
        store.push("orign")
    assert not (tmp_path / "orign").exists()


def test_push_rejects_store_as_remote(store, clone):
    with pytest.raises(ForgestoreError, match="is a store"):
        store.push(clone.path)


def test_push_rejects_directory_with_unrelated_files(store, remote, pool):
    initial_snapshot = snapshot_directory(pool)
    with pytest.raises(ForgestoreError):
        store.push(pool)
    assert snapshot_directory(pool) == initial_snapshot


def test_clone_requires_existing_remote_and_destination_without_history(store, remote, tmp_path):
    with pytest.raises(NotFoundError):
        Store.clone(tmp_path / "nowhere", tmp_path / "new")
    assert not (tmp_path / "new").exists()
    with pytest.raises(ForgestoreError, match="already"):
        Store.clone(remote, store.path)
