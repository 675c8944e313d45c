"""Test deltas, indexes and pack indexes against git and dulwich."""

import random

import pytest
from dulwich.pack import apply_delta
from hypothesis import given
from hypothesis import strategies as st

from forgestore.git import delta, index, pack_format
from forgestore.git.index import GitIndexEntry
from forgestore.git.objects import SHA1, SHA256
from tests.leaks.seal.repository_builder import run_git, run_git_raw

chunk_lists = st.lists(
    st.sampled_from([b"\n", b"\0", b"a" * 13, b"b" * 200]) | st.binary(), max_size=30
)
formats = st.sampled_from([SHA1, SHA256])


@given(chunk_lists, chunk_lists, st.randoms(), st.sampled_from([b"\n", b"\0"]))
def test_delta_reconstructs_target(base_chunks, inserted_chunks, rng, separator):
    target_chunks = list(base_chunks)
    for chunk in inserted_chunks:
        insert_index = rng.randint(0, len(target_chunks))
        target_chunks[insert_index : insert_index + rng.randint(0, 2)] = [chunk]
    base = b"".join(base_chunks)
    target = b"".join(target_chunks) + b"."
    assert b"".join(apply_delta(base, delta.create_delta(base, target, separator))) == target


@pytest.mark.parametrize("copy_size", [0xFFFF, 0x10000, 0x20000, 0x1000100])
def test_long_copy_encodes_to_short_delta(copy_size):
    base = b"gone\n" + random.Random(copy_size).randbytes(copy_size).replace(b"\n", b" ")
    target = b"new\n" + base[5:]
    delta_data = delta.create_delta(base, target, b"\n")
    assert b"".join(apply_delta(base, delta_data)) == target
    assert len(delta_data) < 30 + copy_size // 8000


@given(st.integers(0, 1 << 63))
def test_offset_varint_round_trips(distance):
    data = b"x" + pack_format.encode_offset_varint(distance)
    assert pack_format.decode_offset_varint(data + b"\xff", 1) == (distance, len(data))


@pytest.fixture(scope="module")
def repos(tmp_path_factory):
    directories = {
        object_format: tmp_path_factory.mktemp("repo") for object_format in (SHA1, SHA256)
    }
    for object_format, directory in directories.items():
        run_git(directory, "init -q --template= --object-format", object_format.name)
    return directories


@given(formats, st.dictionaries(st.binary(max_size=3), st.integers(12, 1 << 33), max_size=20))
def test_git_reads_pack_index(repos, object_format, offsets_by_prefix):
    offsets_by_id = {
        prefix.ljust(object_format.id_size, b"\0"): offset
        for prefix, offset in offsets_by_prefix.items()
    }
    rows = sorted(offsets_by_id.items())
    ids = tuple(object_id for object_id, _ in rows)
    offsets = tuple(offset for _, offset in rows)
    pack_index = pack_format.GitPackIndex(ids, offsets, bytes(object_format.id_size))
    data = pack_format.encode_pack_index(pack_index, range(len(rows)), object_format)
    assert pack_format.decode_pack_index(data, object_format) == pack_index
    output = run_git_raw(repos[object_format], "show-index", data=data).decode().splitlines()
    assert output == [
        f"{offset} {object_id.hex()} ({crc:08x})" for crc, (object_id, offset) in enumerate(rows)
    ]


paths = st.builds(
    lambda start, length: b"d/" * (length // 2) + b"f" + start.encode(),
    st.text("abé \n", max_size=9),
    st.sampled_from([0, 2, 130, 4090, 4094, 5000]),
)
states = st.tuples(st.sampled_from([0o100644, 0o100755, 0o120000, 0o160000]), st.integers(0, 3))


@given(formats, st.dictionaries(paths, states, min_size=1), st.sampled_from("24"), st.booleans())
def test_index_round_trips_through_git(repos, object_format, files, version, is_split):
    repo = repos[object_format]
    object_id = object_format.compute_id(3, b"")
    entries = [
        GitIndexEntry.from_mode(path, mode, object_id)._replace(
            flags=stage << 12, extended_flags=0x4000 * (len(path) % 2)
        )
        for path, (mode, stage) in sorted(files.items())
    ]
    (repo / ".git/index").write_bytes(index.encode_git_index(entries, object_format))
    line_template = b"%o " + object_id.hex().encode() + b" %d\t%s\0"
    expected_output = b"".join(
        line_template % (entry.mode, entry.stage >> 12, entry.path) for entry in entries
    )
    assert run_git_raw(repo, "ls-files", "-sz") == expected_output
    run_git(
        repo,
        "update-index --force-write-index --index-version",
        version,
        *["--split-index"] * is_split,
    )

    def read_shared_index(object_id):
        return (repo / f".git/sharedindex.{object_id.hex()}").read_bytes()

    index_data = (repo / ".git/index").read_bytes()
    assert index.decode_git_index(index_data, object_format, read_shared_index) == entries
