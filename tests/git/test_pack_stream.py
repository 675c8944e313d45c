"""Tests of git pack encoding and decoding, with forgestore's, git's and invalid packs."""

import hashlib
import subprocess
import tracemalloc
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import DamageError
from forgestore.git import pack_format
from forgestore.git.objects import BLOB, OBJECT_TYPE_NAMES
from forgestore.git.pack_stream import GitObject, decode_pack, encode_pack
from tests.helpers.common import run_git

MIB = 1 << 20


def make_entry(object_type, data, base=b"", size=None):
    header = pack_format.encode_entry_header(object_type, len(data) if size is None else size)
    return header + base + zlib.compress(data)


def make_pack(*entries, entry_count=None):
    body = pack_format.encode_pack_header(entry_count or len(entries)) + b"".join(entries)
    return body + hashlib.sha1(body).digest()


def make_ref_delta(base, size, instructions):
    data = pack_format.encode_size(len(base)) + pack_format.encode_size(size) + instructions
    return make_entry(pack_format.REF_DELTA, data, bytes.fromhex(GitObject(BLOB, base).id))


@given(
    st.lists(
        st.builds(GitObject, st.sampled_from(sorted(OBJECT_TYPE_NAMES)), st.binary(max_size=300))
    )
)
def test_pack_round_trips_objects(objects):
    objects_by_id = {git_object.id: git_object for git_object in objects}
    assert decode_pack(encode_pack(objects_by_id)[0], "pack") == objects_by_id


@pytest.mark.parametrize(
    ("flags", "object_type"),
    [([], pack_format.REF_DELTA), (["--delta-base-offset"], pack_format.OFFSET_DELTA)],
)
def test_decode_pack_resolves_git_deltas(tmp_path, flags, object_type):
    run_git(tmp_path, "init", "-q")
    for commit_index in range(12):
        (tmp_path / "file").write_text(
            "".join(f"line {index}\n" for index in range(commit_index, 300 + 9 * commit_index))
        )
        run_git(tmp_path, "add", "file")
        run_git(
            tmp_path, "-c", "user.name=a", "-c", "user.email=a@example.com", "commit", "-qm", "x"
        )
    command = ["git", "-C", tmp_path, "pack-objects", "-q", "--all", "--stdout", *flags]
    pack = subprocess.check_output(command, stdin=subprocess.DEVNULL)
    assert object_type in {
        entry_type for entry_type, _ in pack_format.iter_pack_entries(pack, 20, MIB)
    }
    object_lines = run_git(tmp_path, "rev-list", "--all", "--objects").splitlines()
    assert decode_pack(pack, "pack").keys() == {line[:40] for line in object_lines}


def test_decode_pack_resolves_long_chain_before_its_base():
    chain = []
    for index in range(3000):
        target = b"%d" % (index + 1)
        chain.append(make_ref_delta(b"%d" % index, len(target), bytes([len(target)]) + target))
    objects = decode_pack(make_pack(*chain[::-1], make_entry(BLOB, b"0")), "pack")
    expected_contents = {b"%d" % index for index in range(3001)}
    assert {git_object.data for git_object in objects.values()} == expected_contents


ZEROS = bytes(1 << 16)
COPY_ALL = b"\x80"
INVALID_PACKS = {
    "declared size too large": (
        make_pack(make_entry(BLOB, b"x", size=1 << 40)),
        "more than 256 MiB",
    ),
    "declared size too small": (make_pack(make_entry(BLOB, bytes(16 * MIB), size=1)), "exceeds"),
    "large result": (
        make_pack(make_entry(BLOB, ZEROS), make_ref_delta(ZEROS, 1024 * MIB, COPY_ALL * 16384)),
        "more than 256 MiB",
    ),
    "many results": (
        make_pack(
            make_entry(BLOB, ZEROS), *[make_ref_delta(ZEROS, 128 * MIB, COPY_ALL * 2048)] * 5
        ),
        "512 MiB and 100 times",
    ),
    "declared result size too small": (
        make_pack(make_entry(BLOB, ZEROS), make_ref_delta(ZEROS, 1, COPY_ALL * 16384)),
        "ApplyDeltaError",
    ),
    "thin": (make_pack(make_ref_delta(b"absent", 1, b"\1x")), "no base"),
    "its own base": (
        make_pack(make_entry(pack_format.OFFSET_DELTA, b"\1\1\1x", b"\0")),
        "offset of 0",
    ),
    "unterminated varint": (
        make_pack(make_entry(pack_format.OFFSET_DELTA, b"", b"\xff" * MIB)),
        "exceeds 64 bits",
    ),
    "unknown kind": (make_pack(make_entry(5, b"x")), "unknown type 5"),
    "too few entries": (make_pack(make_entry(BLOB, b"x"), entry_count=2**32 - 1), "cannot be read"),
    "truncated": (make_pack(make_entry(BLOB, b"x"))[:-1], "checksum"),
}


@pytest.mark.parametrize("name", INVALID_PACKS)
def test_decode_pack_rejects_invalid_pack_in_bounded_memory(name):
    pack, reason = INVALID_PACKS[name]
    tracemalloc.start()
    try:
        with pytest.raises(DamageError, match=reason):
            decode_pack(pack, "pack")
        assert tracemalloc.get_traced_memory()[1] < 4 * MIB
    finally:
        tracemalloc.stop()
