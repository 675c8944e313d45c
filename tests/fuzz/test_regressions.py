"""Regression tests for fuzz inputs that raised an undeclared error or timed out."""

import io
import zlib
from types import SimpleNamespace

import msgspec
import pytest

from forgestore.base import checksums
from forgestore.base.digest import sha256
from forgestore.errors import DamageError
from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.overlay import LayerTree
from forgestore.fs.random_access import InMemoryFile
from forgestore.git import index, object_files, objects, pack_format, reftable
from forgestore.git.objects import SHA1, TAG, TREE
from forgestore.storage.content.recipe import Recipe, Segment, SegmentPart
from tests.fuzz import content, git, tars
from tests.image import layers

OBJECT_ID = b"i" * 20


def make_sparse_tar(size, sparse_map):
    records = {"GNU.sparse.size": str(size), "GNU.sparse.map": sparse_map}
    return layers.make_layer(layers.make_file("holes", b"data", pax_headers=records))


def make_tar_with_mode(mode_field):
    data = layers.make_layer(layers.make_file("a"))
    return tars.fix_header_checksums(data[:100] + mode_field + data[108:])


@pytest.mark.parametrize(
    "data",
    [
        make_tar_with_mode(b"rw-r--r-"),
        layers.make_layer(layers.make_file("a", pax_headers={"uid": "root"})),
        layers.make_layer(layers.make_file("a", pax_headers={"mtime": "9" * 30})),
        make_sparse_tar(9, "0,x"),
        make_sparse_tar(9000, "0,9000"),
        make_sparse_tar(9, "-4,4"),
    ],
    ids=["mode", "uid", "mtime", "no map", "a map past the data", "a negative offset"],
)
def test_malformed_member_is_rejected_when_listed(data):
    with pytest.raises(ValueError, match="the member at byte 0 is malformed"):
        LayerTree(InMemoryFile(data))


def test_huge_sparse_file_is_listed_but_not_mapped():
    file_system = LayeredFileSystem([LayerTree(InMemoryFile(make_sparse_tar(1 << 50, "0,4")))])
    assert file_system.stat("/holes").size == 1 << 50
    with pytest.raises(ValueError, match="holes that exceed the limit"):
        file_system.map_file("/holes")


def test_malformed_checksum_lines_are_numbered_up_to_limit():
    assert checksums.parse_checksums(b"\r\n x\r\r#\n\ny\n" + b"z\n" * 999)[1] == [2, *range(6, 105)]


def test_delta_cycle_is_rejected():
    database = git.open_database(
        *git.build_pack(OBJECT_ID + bytes([pack_format.OFFSET_DELTA, 0]) + bytes(1 << 20))
    )
    with pytest.raises(ValueError, match="cycle"):
        database.read_at_location(database.locations[OBJECT_ID])


def test_object_size_is_checked_before_buffering(monkeypatch):
    data = git.CALC_SOURCE.encode() * 1000
    monkeypatch.setattr(object_files, "_INPUT_CHUNK_BYTES", 100)
    monkeypatch.setattr(object_files, "_MAX_BUFFERED_BYTES", 1000)
    database = git.open_database(*git.build_pack(OBJECT_ID + bytes([objects.BLOB, 0]) + data))
    monkeypatch.setattr(objects, "MAX_OBJECT_BYTES", len(data) - 1)
    with pytest.raises(ValueError, match="past the limit"):
        database.read_object(OBJECT_ID, objects.BLOB)
    monkeypatch.setattr(objects, "MAX_OBJECT_BYTES", len(data))
    assert database.read_object(OBJECT_ID, objects.BLOB).count(b"def") == data.count(b"def")


@pytest.mark.parametrize("mode", [b"7" * 40, b"-1"])
def test_tree_accepts_any_numeric_mode(mode):
    database = git.open_database(
        *git.build_pack(OBJECT_ID + bytes([TREE, 0]) + mode + b" a\0" + OBJECT_ID)
    )
    assert database.list_tree_files(OBJECT_ID) == [(b"a", 0o177777, OBJECT_ID)]


def test_nested_tag_depth_is_limited():
    database = git.open_database(*git.build_pack(OBJECT_ID + bytes([objects.BLOB, 0])))
    object_id = OBJECT_ID
    for _ in range(101):
        assert database.peel_tags(object_id)[1] is None
        object_id = database.add_object(TAG, b"object %s\n" % object_id.hex().encode())
    with pytest.raises(ValueError, match="limit of 100"):
        database.peel_tags(object_id)


def test_alternate_count_is_limited():
    file_system = SimpleNamespace(resolve_path=str, open=lambda _: io.BytesIO(b"x"))
    with pytest.raises(ValueError, match="limit of 1,000"):
        object_files.resolve_alternates(file_system, "/objects")


def _read_recursive_tree():
    tree = OBJECT_ID + bytes([TREE, 0]) + b"40000 a\0" + OBJECT_ID
    return git.open_database(*git.build_pack(tree)).list_tree_files(OBJECT_ID)


def _read_exponential_tree():
    database = git.open_database(*git.build_pack(OBJECT_ID + bytes([TREE, 0])))
    object_id = OBJECT_ID
    for _ in range(40):
        object_id = database.add_object(TREE, b"40000 a\0%s40000 b\0%s" % (object_id, object_id))
    return database.list_tree_files(object_id)


def _read_index_with_long_prefix():
    rows = [bytes(63) + name + b"\0" for name in [b"a" * 10_000] + [b"b"] * 200]
    data = b"DIRC\0\0\0\4" + len(rows).to_bytes(4) + b"".join(rows) + bytes(20)
    return index.decode_git_index(data, SHA1, None)


def _read_reftable_with_long_prefix():
    encode_varint = pack_format.encode_offset_varint
    header = b"REFT\1".ljust(24, b"\0")
    footer = b"F" * 64
    rows = (
        b"\0"
        + encode_varint(80_000)
        + b"a" * 10_000
        + b"\0"
        + (encode_varint(10_000) + bytes(2)) * 200
    )
    block = b"r" + (len(header + rows) + 6).to_bytes(3) + rows + bytes(2)
    return list(
        reftable.iter_ref_records(header + block + footer + zlib.crc32(footer).to_bytes(4), SHA1)
    )


@pytest.mark.parametrize(
    "read_input",
    [
        _read_recursive_tree,
        _read_exponential_tree,
        _read_index_with_long_prefix,
        _read_reftable_with_long_prefix,
    ],
)
def test_name_expansion_is_limited(read_input, monkeypatch):
    monkeypatch.setattr(objects, "_MAX_NAME_BYTES", 1 << 20)
    with pytest.raises(ValueError, match="names past the limit of 1 MiB"):
        read_input()


@pytest.mark.parametrize("size", [0, 1])
def test_recipe_with_many_tiny_parts_is_rejected_early(size):
    part = b"x" * size
    segment = msgspec.msgpack.encode(
        Segment(b"", [SegmentPart(0, 0, sha256(part), size, 0)] * 1024)
    )
    volatile_block = msgspec.msgpack.encode([b""] * 64)
    segment_count = 1 << 15
    reader = content.InMemoryContentReader([part, segment, volatile_block])
    recipe = Recipe(
        bytes(32),
        9,
        [sha256(segment)] * segment_count,
        [sha256(volatile_block)] * (segment_count // 64),
    )
    volatile_bytes = reader.iter_volatile_bytes(recipe)
    reader.iter_volatile_bytes = lambda _: volatile_bytes
    with pytest.raises(DamageError):
        list(reader.rebuild_file(recipe))
    assert len(list(volatile_bytes)) > segment_count - 1000
