"""Tests that files of any size round-trip byte for byte and are deduplicated."""

import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forgestore.storage.content import packer, reader, writer
from forgestore.storage.content.chunker import MAX_PART_BYTES
from forgestore.storage.content.packer import DEFAULT_PACK_BYTES
from tests.helpers.common import make_tar, make_task, snapshot_directory
from tests.storage.content.support import (
    make_random_bytes,
    measure_pack_bytes,
    split_and_verify,
    store_and_measure,
)

MIB = 1 << 20
EDITS = {
    "prepended byte": lambda data: b"x" + data,
    "insertion": lambda data: data[: 3 * MIB] + b"inserted" + data[3 * MIB :],
    "deletion": lambda data: data[:MIB] + data[MIB + 12_345 :],
    "appended bytes": lambda data: data + b"appended",
    "inside a tar": lambda data: make_tar({"small": make_random_bytes(700), "large": data}),
}


@pytest.mark.parametrize("threshold", [MAX_PART_BYTES, MIB, 2 * MIB, 4 * MIB])
def test_files_at_size_thresholds_round_trip(store, tmp_path, threshold):
    files = {
        str(size): make_random_bytes(size, size)
        for size in (threshold - 1, threshold, threshold + 1)
    }
    store.add(make_task(tmp_path / "pool/task", files))
    store.checkout("main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(tmp_path / "pool")


def test_file_larger_than_pack_round_trips_with_little_overhead(store):
    size = 2 * DEFAULT_PACK_BYTES
    assert size < store_and_measure(store, make_random_bytes(size)) < size * 1.01
    assert len(list((store.path / "packs").glob("*.pack"))) > 1


@settings(max_examples=25)
@given(st.lists(st.tuples(st.booleans(), st.integers(0, 3 * MIB)), max_size=3))
def test_random_and_zero_runs_split_into_bounded_parts(runs):
    data = b"".join(
        make_random_bytes(size) if is_random else bytes(size) for is_random, size in runs
    )
    assert max(map(len, split_and_verify(data))) <= MAX_PART_BYTES


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_edited_large_file_stores_only_parts_near_edit(store, edit):
    data = make_random_bytes(6 * MIB)
    store_and_measure(store, data)
    assert store_and_measure(store, edit(data)) < 1.5 * MAX_PART_BYTES


def test_repeated_content_in_one_file_is_stored_once(store):
    assert store_and_measure(store, make_random_bytes(2 * MIB) * 4) < 3 * MIB


def test_task_copy_under_another_id_adds_no_content(store, tmp_path):
    task = make_task(
        tmp_path / "task", {"large": make_random_bytes(MIB), "small": make_random_bytes(1000)}
    )
    store.add(task)
    initial_size = measure_pack_bytes(store)
    assert store.add(task, prefix="copy-").added == 1
    assert measure_pack_bytes(store) == initial_size


def test_reordered_tar_reads_each_frame_about_once(store, tmp_path, monkeypatch):
    monkeypatch.setattr(packer, "TARGET_FRAME_BYTES", 64 << 10)
    monkeypatch.setattr(writer, "_MAX_PENDING_BYTES", 1)
    monkeypatch.setattr(reader, "_MAX_CACHE_BYTES", 256 << 10)
    members = [(f"f{index}", make_random_bytes(4000, index)) for index in range(500)]
    shuffled_tar = make_tar(dict(random.Random(0).sample(members, len(members))))
    store.add(make_task(tmp_path / "first", {"tree.tar": make_tar(dict(members))}))
    store.add(make_task(tmp_path / "second", {"tree.tar": shuffled_tar}))
    calls = []
    decode_frame = reader.ContentReader.decode_frame
    monkeypatch.setattr(
        reader.ContentReader,
        "decode_frame",
        lambda *arguments: calls.append(1) or decode_frame(*arguments),
    )
    is_equal = store.cat("second", "tree.tar") == shuffled_tar
    assert is_equal
    assert len(calls) < 50  # there are 30 frames; one read for each member would be 500
