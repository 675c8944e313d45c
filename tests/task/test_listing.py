"""Test the listing format and the task digest."""

import posixpath

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forgestore.task import listing
from forgestore.task.listing import ListingEntry
from tests.helpers.common import make_task

DIGEST = bytes(32)


def make_file_entry(path):
    return ListingEntry(path, "file", 1, DIGEST)


def make_directory_entry(path):
    return ListingEntry(path, "folder")


names = st.binary(min_size=1, max_size=4).filter(
    lambda name: name not in (b".", b"..", b".git") and not set(name) & set(b"/\0")
)
leaves = st.one_of(
    st.tuples(
        st.sampled_from(["file", "exec"]),
        st.integers(0, 1 << 62),
        st.binary(min_size=32, max_size=32),
    ),
    names.map(lambda target: ("link", 0, b"", target)),
)
trees = st.dictionaries(
    names, st.recursive(leaves, lambda children: st.dictionaries(names, children), max_leaves=6)
)


def flatten_tree(tree, parent=b""):
    for name, child in tree.items():
        if isinstance(child, dict):
            yield make_directory_entry(parent + name)
            yield from flatten_tree(child, parent + name + b"/")
        else:
            yield ListingEntry(parent + name, *child)


@given(trees)
def test_listing_encoding_round_trips(tree):
    listing_entries = sorted(flatten_tree(tree), key=lambda entry: entry.path)
    assert listing.decode_listing(listing.encode_listing(listing_entries)) == listing_entries


UNSAFE_LISTINGS = {
    "empty path": [make_file_entry(b"")],
    "dot": [make_directory_entry(b".")],
    "parent": [make_directory_entry(b".."), make_file_entry(b"../a")],
    "parent within": [make_directory_entry(b"a"), make_directory_entry(b"a/..")],
    "absolute": [make_file_entry(b"/a")],
    "two slashes": [make_directory_entry(b"a"), make_file_entry(b"a//b")],
    "last slash": [make_directory_entry(b"a"), make_directory_entry(b"a/")],
    "NUL": [make_file_entry(b"a\0b")],
    "root .git": [make_directory_entry(b".git")],
    "no parent": [make_file_entry(b"a/b")],
    "below a file": [make_file_entry(b"a"), make_file_entry(b"a/b")],
    "below a link": [ListingEntry(b"a", "link", target=b".."), make_file_entry(b"a/b")],
    "link and directory at once": [
        ListingEntry(b"a", "link", target=b".."),
        make_directory_entry(b"a"),
        make_file_entry(b"a/b"),
    ],
    "directory with a target": [
        ListingEntry(b"a", "folder", target=b".."),
        make_file_entry(b"a/b"),
    ],
    "file with a target": [ListingEntry(b"a", "file", 1, DIGEST, b"..")],
    "directory with a digest": [ListingEntry(b"a", "folder", 0, DIGEST)],
    "link with a digest": [ListingEntry(b"a", "link", 0, DIGEST, b"b")],
    "link without a target": [ListingEntry(b"a", "link")],
    "NUL in a target": [ListingEntry(b"a", "link", target=b"b\0")],
    "short digest": [ListingEntry(b"a", "file", 1, DIGEST[1:])],
    "negative size": [ListingEntry(b"a", "file", -1, DIGEST)],
    "unknown kind": [ListingEntry(b"a", "fifo", 0, DIGEST)],
    "repeat": [make_file_entry(b"a"), make_file_entry(b"a")],
    "unsorted": [make_file_entry(b"b"), make_file_entry(b"a")],
    "long path": [make_file_entry(b"a" * 4096)],
    "too deep": [
        make_directory_entry(b"/".join([b"d"] * (depth + 1)))
        for depth in range(listing.MAX_DIRECTORY_DEPTH + 1)
    ],
}


@pytest.mark.parametrize("listing_entries", UNSAFE_LISTINGS.values(), ids=UNSAFE_LISTINGS)
def test_unsafe_listing_is_rejected(listing_entries):
    with pytest.raises(ValueError):
        listing.decode_listing(listing.encode_listing(listing_entries))


@settings(max_examples=200)
@given(st.lists(st.lists(st.sampled_from([b"a", b"b", b".", b"..", b""]), max_size=3), max_size=3))
def test_only_normalized_relative_paths_are_accepted(component_lists):
    paths = {
        b"/".join(components[:end])
        for components in component_lists
        for end in range(1, len(components) + 1)
    }
    is_normalized = all(posixpath.normpath(b"/root/" + path) == b"/root/" + path for path in paths)
    try:
        entries = [make_directory_entry(path) for path in sorted(paths)]
        listing.decode_listing(listing.encode_listing(entries))
    except ValueError:
        assert not is_normalized
    else:
        assert is_normalized


def test_truncated_or_malformed_listing_is_rejected():
    encoded_listing = listing.encode_listing([make_directory_entry(b"a"), make_file_entry(b"a/b")])
    malformed_inputs = [
        encoded_listing + b"\0",
        b"\xdd\xff\xff\xff\xff",
        msgspec.msgpack.encode({"a": 1}),
    ]
    for data in [
        *(encoded_listing[:end] for end in range(len(encoded_listing))),
        *malformed_inputs,
    ]:
        with pytest.raises(ValueError):
            listing.decode_listing(data)


@pytest.mark.parametrize(
    ("path", "affects_digest"),
    [
        ("runs/one/result.json", False),
        ("GATE.json", False),
        ("SHA256SUMS", False),
        ("runs.txt", True),
        ("tests/runs/a", True),
        ("tests/GATE.json", True),
        ("tests/SHA256SUMS", True),
    ],
)
def test_task_digest_excludes_only_root_records(store, tmp_path, path, affects_digest):
    store.add(make_task(tmp_path / "task"))
    (old_task,) = store.ls()
    store.add(make_task(tmp_path / "task", {path: ""}))
    (new_task,) = store.ls()
    assert new_task.listing != old_task.listing
    assert (new_task.digest != old_task.digest) == affects_digest
