"""Tests of SHA256SUMS formatting and parsing, with GNU sha256sum as the oracle."""

import hashlib
import os
import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore.base import checksums

NAME_FRAGMENTS = [
    b"a",
    b"n",
    b" ",
    b"\t",
    b"*",
    b"#",
    b"\\",
    b"\n",
    b"\r",
    b"\x0c",
    b"\xff",
    b"(",
    b") = ",
]
VALID_LINE = b"0" * 64 + b"  name"


@pytest.fixture
def files(tmp_path):
    """The names and digests of files whose names contain special characters."""
    rng = random.Random(1)
    names = sorted({b"".join(rng.choices(NAME_FRAGMENTS, k=rng.randint(1, 4))) for _ in range(300)})
    for name in names:
        (tmp_path / os.fsdecode(name)).write_bytes(name)
    return [(name, hashlib.sha256(name).digest()) for name in names]


def run_sha256sum(directory, files, flag):
    return subprocess.check_output(["sha256sum", flag, *(name for name, _ in files)], cwd=directory)


def test_format_checksums_matches_sha256sum(tmp_path, files):
    assert checksums.format_checksums(files) == run_sha256sum(tmp_path, files, "--text")


@pytest.mark.parametrize("flag", ["--text", "--binary", "--tag"])
@pytest.mark.parametrize("line_ending", [b"\n", b"\r\n"])
def test_parse_checksums_reads_sha256sum_output(tmp_path, files, flag, line_ending):
    output = run_sha256sum(tmp_path, files, flag).replace(b"\n", line_ending)
    assert checksums.parse_checksums(output) == (files, [])


@given(st.lists(st.tuples(st.binary(min_size=1), st.binary(min_size=32, max_size=32))))
def test_checksums_round_trip_any_name(entries):
    assert checksums.parse_checksums(checksums.format_checksums(entries)) == (entries, [])


@pytest.mark.parametrize(
    "line",
    [
        b"garbage",
        VALID_LINE[1:],
        b"0" + VALID_LINE,
        b"g" + VALID_LINE[1:],
        VALID_LINE[:65],
        b"SHA1 (a) = " + VALID_LINE[:40],
    ],
)
def test_parse_checksums_reports_malformed_line_number_and_continues(line):
    text = b"\n".join([b"# comment", b"", VALID_LINE, line, VALID_LINE])
    assert checksums.parse_checksums(text) == ([(b"name", bytes(32))] * 2, [4])
