"""Decode base64, hex and UTF-16, and find archives that are appended to a program."""

import binascii
import re
from collections.abc import Iterator
from typing import Any

import hyperscan

_BASE64_DIGIT = rb"[A-Za-z0-9+/]"
# In source code, each line of encoded data may be quoted, continued or commented out.
_LINE_SEPARATOR = rb"""["', \\]{0,3}(?:\r?\n|\\r\\n|\\n)[ \t"'#]{0,16}"""
# Digests and long identifiers are shorter than these patterns, and every patch is longer.
_RUN_START_PATTERNS = [
    rb"(?:^|[^A-Za-z0-9+/])%s{120}" % _BASE64_DIGIT,
    rb"%s{60}%s%s{20}" % (_BASE64_DIGIT, _LINE_SEPARATOR, _BASE64_DIGIT),
]
_MAX_LOOKBEHIND_BYTES = 170
_PAYLOAD_MAGIC = re.compile(rb"\n(?:\x1f\x8b\x08|\xfd7zXZ\0|BZh[1-9]1AY&SY|\x28\xb5\x2f\xfd)")
_UTF16_PREFIX = re.compile(rb"(?P<le>\xff\xfe|(?:[\t-~]\0){16})|(?P<be>\xfe\xff|(?:\0[\t-~]){16})")
_BASE64_RUN = re.compile(
    rb"[\w+/-]{60,}+(?:%s[\w+/-]{60,}+)*+(?:%s[\w+/-]++)?" % (_LINE_SEPARATOR, _LINE_SEPARATOR)
)
_URL_SAFE_TO_STANDARD = bytes.maketrans(b"-_", b"+/")


class EmbeddedDataDecoder:
    """Finds and decodes encoded data inside other files."""

    def __init__(self) -> None:
        self._run_start_database: Any = hyperscan.Database()
        self._run_start_database.compile(_RUN_START_PATTERNS)
        # This prefilter scans seven times faster, and most files do not match it.
        self._prefilter_database: Any = hyperscan.Database()
        prefilter_patterns = [_BASE64_DIGIT + b"{60}"]
        self._prefilter_database.compile(prefilter_patterns, flags=hyperscan.HS_FLAG_SINGLEMATCH)

    def decode_chunk(
        self, data: bytes, *, is_first_chunk: bool = True
    ) -> Iterator[tuple[str, bytes]]:
        """Yield the encoding name and the decoded bytes of each encoded range in `data`."""
        if utf16_match := _UTF16_PREFIX.match(data):
            yield "UTF-16", data.decode(f"utf-16-{utf16_match.lastgroup}", "ignore").encode()
        if data.startswith(b"#!") and (payload := _PAYLOAD_MAGIC.search(data)):
            yield "appended payload", data[payload.start() + 1 :]
        elif data[-22:-18] == b"PK\5\6" and (start := data.find(b"PK\3\4")) > 0:
            yield "appended payload", data[start:]
        match_ends: list[int] = []
        if len(data) >= 80:
            self._prefilter_database.scan(data, _record_match_end, context=match_ends)
        if match_ends:
            match_ends.clear()
            self._run_start_database.scan(data, _record_match_end, context=match_ends)
        consumed_offset = 0
        for end in match_ends:
            if end <= consumed_offset:
                continue
            if run := _BASE64_RUN.search(data, max(end - _MAX_LOOKBEHIND_BYTES, consumed_offset)):
                consumed_offset = run.end()
                start = run.start()
                digits = re.sub(_LINE_SEPARATOR, b"", run[0]).translate(_URL_SAFE_TO_STANDARD)
                if start == 0 and not is_first_chunk:  # the run started in the previous chunk
                    yield from (_decode_digits(digits[alignment:]) for alignment in range(4))
                elif data[start - 1 : start + 1] == b"\\n":  # this `n` is part of an escape
                    yield _decode_digits(digits[1:])
                else:
                    yield _decode_digits(digits)


def _decode_digits(digits: bytes) -> tuple[str, bytes]:
    if hex_match := re.match(rb"(?:[0-9a-fA-F]{2}){50,}+", digits):
        return "hex", binascii.a2b_hex(hex_match[0])
    if len(digits) % 4 == 1:  # a single trailing digit does not encode a byte
        digits = digits[:-1]
    return "base64", binascii.a2b_base64(digits + b"==")


def _record_match_end(
    pattern_id: int, start: int, end: int, flags: int, match_ends: list[int]
) -> None:
    match_ends.append(end)
