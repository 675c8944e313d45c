"""Parse tar header fields like Go's archive/tar. Malformed input raises ValueError."""

import re

from isal.isal_zlib import adler32

from forgestore.base.encoding import to_text

_PAX_RECORD = re.compile(rb"([0-9]{1,8}) ([^=]+)=")
_ADLER_MODULUS = 65521
_BLANK_CHECKSUM = 8 * ord(" ")


def is_checksum_valid(header: bytes) -> bool:
    """Return whether the checksum field of `header` matches its bytes.

    The low half of Adler-32 is the byte sum plus one, and is much faster to compute than `sum`.
    """
    field = header[148:156]
    try:
        declared_sum = parse_number(field) + sum(field) - _BLANK_CHECKSUM
    except ValueError:
        return False
    if (declared_sum + 1) % _ADLER_MODULUS == adler32(header) & 0xFFFF:
        return True
    return declared_sum == sum(memoryview(header).cast("b"))  # old tars sum signed bytes


def parse_number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU base-256 encoding
        return int.from_bytes(field, signed=True) if field[0] & 0x40 else int.from_bytes(field[1:])
    return int(field.strip(b"\0 ").partition(b"\0")[0] or b"0", 8)


def parse_string(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="surrogateescape")


def parse_name(header: bytes) -> str:
    name = parse_string(header[:100])
    has_prefix = header[345] and header[257:263] == b"ustar\0"
    return f"{parse_string(header[345:500])}/{name}" if has_prefix else name


def parse_pax_records(data: bytes) -> dict[str, str]:
    records = {}
    offset = 0
    while offset < len(data):
        match = _PAX_RECORD.match(data, offset)
        end = offset + int(match[1]) if match else 0
        if match is None or end <= match.end() or data[end - 1 : end] != b"\n":
            raise ValueError(f"PAX record at offset {offset} is malformed")
        records[parse_string(match[2])] = to_text(data[match.end() : end - 1])
        offset = end
    return records
