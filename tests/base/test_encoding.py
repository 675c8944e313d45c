"""Tests that text and JSON encoding preserve non-UTF-8 names."""

import json

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore.base import encoding

NAME_FRAGMENTS = [
    b"\xff",
    b"\xed\xb2\x80",
    b"\\udc80",
    b"\\",
    b'"',
    b"\n",
    b"\x7f",
    "é😀\u2028".encode(),
]
raw_names = st.lists(st.sampled_from(NAME_FRAGMENTS) | st.binary(max_size=3), max_size=5).map(
    b"".join
)
names = raw_names.map(encoding.to_text)


class SampleRow(msgspec.Struct):
    name: str
    labels: dict[str, str]
    sizes: tuple[int, ...]


rows = st.builds(
    SampleRow, names, st.dictionaries(names, names, max_size=2), st.tuples(st.integers(0, 9))
)


@given(raw_names)
def test_text_round_trips_any_bytes(data):
    assert encoding.to_bytes(encoding.to_text(data)) == data


@given(rows)
def test_json_round_trips_any_name_on_one_line(row):
    line = encoding.to_json(row)
    assert b"\n" not in line
    assert json.loads(line.decode())["name"] == row.name
    assert encoding.from_json(line, SampleRow) == row


@given(st.lists(rows, max_size=3))
def test_json_lines_round_trip_as_list(expected_rows):
    data = b"".join(encoding.to_json(row) + b"\n" for row in expected_rows)
    assert encoding.from_json_lines(data, list[SampleRow]) == expected_rows


def test_to_json_escapes_only_non_utf8_bytes():
    assert encoding.to_json(encoding.to_text("任务".encode() + b"\xe9")) == '"任务\\udce9"'.encode()


@pytest.mark.parametrize("name", [b'"plain"', b'"\\udce9"'])
@pytest.mark.parametrize(
    "template",
    [b"[%s", b"[%s, 1]", b'{"a": %s}', b"[%s] x", b'[%s, "\xff"]', b"[" * 100_000 + b"%s"],
    ids=["truncated", "wrong item", "wrong type", "trailing data", "not UTF-8", "too deep"],
)
def test_from_json_raises_value_error_for_invalid_document(template, name):
    with pytest.raises(ValueError):
        encoding.from_json(template % name, list[str])
