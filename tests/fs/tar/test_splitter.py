"""Tests that any tar round-trips byte for byte, and that its members are deduplicated."""

import gzip
import io
import os
import subprocess
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import Store
from forgestore.fs.tar import splitter
from forgestore.storage.content.chunker import MAX_PART_BYTES
from tests.helpers.common import make_tar, make_task, snapshot_directory
from tests.storage.content.support import make_random_bytes, split_and_verify, store_and_measure

MEMBERS = {f"src/file{index}": make_random_bytes(3000 + 997 * index, index) for index in range(20)}
VALID_TAR = make_tar(MEMBERS)
FORMATS = {"ustar": tarfile.USTAR_FORMAT, "GNU": tarfile.GNU_FORMAT, "PAX": tarfile.PAX_FORMAT}


def patch_tar(offset, value):
    return VALID_TAR[:offset] + value + VALID_TAR[offset + len(value) :]


@pytest.fixture(scope="module")
def tree(tmp_path_factory):
    """A directory with each file type that needs an unusual tar header, before `MEMBERS`."""
    directory = tmp_path_factory.mktemp("tree")
    unusual_files = {
        "a/empty": b"",
        "a/caf\udce9": b"x",
        f"a/{'d' * 90}/{'f' * 90}": make_random_bytes(100),
    }
    for name, data in (unusual_files | MEMBERS).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    (directory / "a/hard").hardlink_to(directory / "a/empty")
    (directory / "a/soft").symlink_to("t" * 99)
    os.mkfifo(directory / "a/fifo")
    with (directory / "a/sparse").open("wb") as sparse_file:
        for index in range(30):  # more ranges than a header and one extension block can list
            sparse_file.seek(index << 14)
            sparse_file.write(b"data")
    return directory


@pytest.mark.parametrize(
    "flags",
    [
        "--format=ustar",
        "--format=gnu --sparse",
        "--format=oldgnu --sparse",
        "--format=gnu --blocking-factor=1",
        "--format=gnu --incremental",
        "--format=pax --sparse --sparse-version=0.0",
        "--format=pax --sparse --sparse-version=1.0",
        "--format=pax --pax-option=comment=global,SCHILY.xattr.user.key:=value",
    ],
)
def test_gnu_tar_round_trips_and_splits_at_members(store, tree, flags):
    data = subprocess.check_output(
        ["tar", "-c", "--sort=name", *flags.split(), "a", "src"], cwd=tree
    )
    store_and_measure(store, data)
    assert sum(member in split_and_verify(data) for member in MEMBERS.values()) == len(MEMBERS)


@pytest.mark.parametrize("flag", ["--format=v7", "--label=volume"])
def test_tar_without_leading_magic_round_trips(store, tree, flag):
    store_and_measure(store, subprocess.check_output(["tar", "-c", flag, "src"], cwd=tree))
    assert store.verify().problems == []


members = st.tuples(
    st.text("ab/é", min_size=1, max_size=3) | st.just("long/" * 30 + "name"),
    st.sampled_from([tarfile.REGTYPE, tarfile.LNKTYPE, tarfile.SYMTYPE, tarfile.DIRTYPE]),
    st.sampled_from([0, 1, 63, 64, 511, 512, 513, 5000]),
    st.sampled_from([{}, {"SCHILY.xattr.user.key": "v" * 600}]),
)


@given(st.lists(members, max_size=8), st.sampled_from(list(FORMATS.values())))
def test_member_offsets_match_tarfile(member_specs, tar_format):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, type_flag, size, attributes in member_specs:
            member = tarfile.TarInfo(name)
            member.type = type_flag
            member.pax_headers = attributes
            if member.isreg():
                member.size = size
            else:
                member.linkname = "target"
            archive.addfile(member, io.BytesIO(make_random_bytes(member.size)))
    stream = io.BytesIO(buffer.getvalue())
    data_ranges = []
    for _, size in splitter.iter_member_data(stream):
        data_ranges.append((stream.tell(), size))
        stream.read(size + -size % splitter.BLOCK_SIZE)
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue())) as archive:
        expected = [(member.offset_data, member.size) for member in archive if member.size >= 64]
    assert [data_range for data_range in data_ranges if data_range[1]] == expected


@given(st.integers(0, len(VALID_TAR)), st.integers(0, 511), st.binary(max_size=12), st.binary())
def test_split_preserves_bytes_of_corrupt_truncated_tar(end, offset, value, trailing_bytes):
    parts = split_and_verify(patch_tar(offset, value)[:end] + trailing_bytes)
    assert max(map(len, parts)) <= MAX_PART_BYTES


@given(st.integers(0, len(VALID_TAR)), st.integers(0, 511), st.binary(max_size=24), st.binary())
def test_corrupt_truncated_tar_round_trips(tmp_path_factory, end, offset, value, trailing_bytes):
    store = Store.init(tmp_path_factory.mktemp("corrupt") / "store")
    store_and_measure(store, patch_tar(offset, value)[: 20_000 + end] + trailing_bytes)


UNUSUAL_TARS = {
    "truncated in a header": VALID_TAR[: VALID_TAR.index(b"src/file9") + 300],
    "truncated in a member": VALID_TAR[:100_001],
    "truncated in a large member": make_tar({"large": make_random_bytes(1 << 20)})[:700_000],
    "no end blocks": VALID_TAR.rstrip(b"\0"),
    "data after the end": VALID_TAR + make_random_bytes(600_000),
    "data in the padding": patch_tar(512 + 3000, b"junk"),
    "truncated in the padding": VALID_TAR[: VALID_TAR.index(b"src/file9") - 5],
    "wrong checksum": patch_tar(148, b"\xff" * 8),
    "base 256 time": make_tar(MEMBERS, mtime=-1),
    "concatenated": VALID_TAR + VALID_TAR,
    "compressed": gzip.compress(VALID_TAR, 1),
    "only the magic": make_random_bytes(257) + b"ustar" + make_random_bytes(50_000),
    "magic throughout": b"..ustar".ljust(15, b"\1") * 4000,
    "negative size": patch_tar(124, b"-0000000001"),
    "non-numeric size": patch_tar(124, b"zzzzzzzzzzz"),
    "size past the end": patch_tar(124, b"77777777777"),
    "largest base 256 size": patch_tar(124, b"\x80" + b"\xff" * 11),
    "unterminated sparse map": patch_tar(156, b"S")[:482] + b"\1" * (2 << 20),
    "huge PAX record": patch_tar(156, b"x")[:124] + b"77777777777" + patch_tar(156, b"x")[135:],
    "headers only": make_tar({"a": b""})[:512] * 9000,
}


@pytest.mark.parametrize("name", UNUSUAL_TARS)
def test_malformed_tar_or_tar_like_file_round_trips(store, name):
    store_and_measure(store, UNUSUAL_TARS[name])
    assert store.verify().problems == []


@pytest.mark.parametrize("tar_format", FORMATS.values(), ids=FORMATS)
def test_tar_with_new_mtimes_and_one_new_member_is_deduplicated(store, tar_format):
    first_growth = store_and_measure(store, VALID_TAR)
    second_tar = make_tar(
        {"new": make_random_bytes(500, 99), **MEMBERS}, mtime=1_700_000_000, tar_format=tar_format
    )
    assert store_and_measure(store, second_tar) < first_growth / 20


def test_tar_members_deduplicate_against_unpacked_files(store, tmp_path):
    store.add(make_task(tmp_path / "unpacked", MEMBERS))
    assert store_and_measure(store, VALID_TAR) < len(VALID_TAR) / 20


@pytest.mark.parametrize("inner_first", [True, False])
@pytest.mark.parametrize("size", [20_000, 2 * MAX_PART_BYTES])
def test_nested_tar_round_trips_after_gc(store, tmp_path, inner_first, size):
    inner_tar = make_tar({"file": make_random_bytes(size)})
    files = {
        "inner": inner_tar,
        "outer": make_tar({"layer.tar": inner_tar, "other": make_random_bytes(100)}),
    }
    for name in sorted(files, reverse=not inner_first):
        store.add(make_task(tmp_path / "pool" / name, {"tree.tar": files[name]}))
    store.gc()
    store.checkout("main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(tmp_path / "pool")
    assert store.verify().problems == []
