"""Tests of the index file format."""

import hashlib
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import ForgestoreError
from forgestore.storage.content import index_format
from forgestore.storage.content.index_format import FrameInfo, IndexTable


def make_index(seed, object_counts, prefix=b""):
    """Return a pack index with `object_counts` objects per frame, and the location of each key."""
    rng = random.Random(seed)
    pack = rng.randbytes(32).hex()
    frames = [
        FrameInfo(pack, 100 * frame_index, 100, frame_index, object_count, frame_index % 2 == 0)
        for frame_index, object_count in enumerate(object_counts)
    ]
    keys = [
        [prefix + rng.randbytes(32 - len(prefix)) for _ in range(object_count)]
        for object_count in object_counts
    ]
    locations = {
        key: (frames[frame_index], slot)
        for frame_index, frame_keys in enumerate(keys)
        for slot, key in enumerate(frame_keys)
    }
    return index_format.encode_index(100 * len(frames), frames, keys), locations


def merge_into_table(tables):
    return IndexTable(b"".join(index_format.merge_tables(tables)))


def assert_index_contains(index, locations):
    index.validate_records()
    assert {key: index.find_location(key) for key in locations} == locations
    assert list(index) == [(key, locations[key][0]) for key in sorted(locations)]


object_count_lists = st.lists(st.integers(1, 70), min_size=1, max_size=4)
prefixes = st.sampled_from([b"", bytes(8), b"\xff" * 8])


@given(object_count_lists, prefixes)
def test_table_finds_exactly_its_keys_with_any_clustering(object_counts, prefix):
    data, locations = make_index(0, object_counts, prefix)
    index = IndexTable(data)
    assert_index_contains(index, locations)
    similar_keys = [key[:-1] + bytes([key[-1] ^ 1]) for key in locations]
    assert not any(map(index.find_location, [*similar_keys, bytes(32), b"\xff" * 32]))


@given(st.lists(st.tuples(object_count_lists, prefixes), min_size=1, max_size=4))
def test_merged_table_finds_all_keys_in_any_merge_order(packs):
    encoded_indexes = [make_index(seed, *pack) for seed, pack in enumerate(packs)]
    tables = [IndexTable(data) for data, _ in encoded_indexes]
    locations = {
        key: location
        for _, pack_locations in encoded_indexes
        for key, location in pack_locations.items()
    }
    assert_index_contains(merge_into_table(tables), locations)
    assert_index_contains(merge_into_table([merge_into_table(tables[1:]), tables[0]]), locations)
    expected_packs = {name: sizes for table in tables for name, sizes in table.packs.items()}
    assert merge_into_table(tables).packs == expected_packs


def test_large_tables_merge_in_slices_and_preserve_all_keys():
    encoded_indexes = [make_index(seed, [50_001] * 2) for seed in range(2)]
    index = merge_into_table([IndexTable(data) for data, _ in encoded_indexes])
    assert index.record_count == 200_004
    assert all(
        index.find_location(key) == location
        for _, locations in encoded_indexes
        for key, location in locations.items()
    )


def test_duplicate_key_resolves_to_one_of_its_packs():
    frames = [FrameInfo(digit * 64, 0, 10, 0, 1, False) for digit in "ab"]
    index = merge_into_table(
        [IndexTable(index_format.encode_index(10, [frame], [[b"k" * 32]])) for frame in frames]
    )
    index.validate_records()
    assert index.find_location(b"k" * 32) in [(frame, 0) for frame in frames]


def test_table_rejects_any_bit_flip_or_truncation():
    data, _ = make_index(0, [2, 1])
    for offset in range(len(data)):
        for corrupt_data in (
            data[:offset],
            data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :],
        ):
            with pytest.raises(ValueError):
                IndexTable(corrupt_data)


def test_tampered_table_with_valid_checksum_is_rejected_or_in_bounds():
    body = make_index(0, [9, 8])[0][:-32]
    rejected_count = 0
    for offset in range(len(body)):
        tampered_body = body[:offset] + bytes([body[offset] ^ 0x81]) + body[offset + 1 :]
        try:
            index = IndexTable(tampered_body + hashlib.sha256(tampered_body).digest())
            index.validate_records()
        except ValueError, ForgestoreError:
            rejected_count += 1
            continue
        for key, _ in index:
            frame, slot = index.find_location(key)
            assert slot < frame.object_count
            assert frame.offset + frame.length <= index.packs[frame.pack].pack_bytes
    assert rejected_count > 100


def test_newer_table_format_suggests_upgrade(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(index_format, "FORMAT_VERSION", index_format.FORMAT_VERSION + 1)
        data, _ = make_index(0, [1])
    with pytest.raises(ForgestoreError) as exc_info:
        IndexTable(data)
    assert "upgrade" in exc_info.value.hint
