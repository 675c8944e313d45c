"""Write SHA256SUMS files in GNU sha256sum's format, and parse the GNU and BSD formats."""

import re
from binascii import hexlify, unhexlify
from collections.abc import Iterable

from forgestore.base.digest import Digest

CHECKSUMS_FILENAME = b"SHA256SUMS"

_MAX_MALFORMED_LINES = 100
_LINE = re.compile(rb"\S[^\r\n]*")
_GNU_LINE = re.compile(rb"(?P<escaped>\\?)(?P<hex>[0-9a-fA-F]{64})[ \t][ *]?(?P<name>.+)")
_BSD_LINE = re.compile(
    rb"(?P<escaped>\\?)SHA2?-?256 ?\((?P<name>.+)\) ?= ?(?P<hex>[0-9a-fA-F]{64})[ \t]*"
)
_ESCAPES = {b"\\": b"\\\\", b"\n": b"\\n", b"\r": b"\\r"}
_UNESCAPES = {escape: byte for byte, escape in _ESCAPES.items()}
_NEEDS_ESCAPE = re.compile(rb"[\\\n\r]")
_ESCAPE_SEQUENCE = re.compile(rb"\\[\\nr]")


def format_checksums(files: Iterable[tuple[bytes, Digest]]) -> bytes:
    """Return a SHA256SUMS file with one line for each (name, digest) pair."""
    lines = []
    for name, digest in files:
        if _NEEDS_ESCAPE.search(name):
            name = _NEEDS_ESCAPE.sub(lambda match: _ESCAPES[match[0]], name)
            lines.append(b"\\")
        lines.append(b"%s  %s\n" % (hexlify(digest), name))
    return b"".join(lines)


def parse_checksums(data: bytes) -> tuple[list[tuple[bytes, Digest]], list[int]]:
    """Return the (name, digest) pairs, and the line numbers of malformed lines.

    Parsing stops at the 100th malformed line.
    """
    data = data.removeprefix(b"\xef\xbb\xbf")
    files = []
    malformed_lines = list[int]()
    line_number = 1
    counted_offset = 0
    for line in _LINE.finditer(data):
        if match := _GNU_LINE.fullmatch(line[0]) or _BSD_LINE.fullmatch(line[0]):
            escape_marker, name, hex_digest = match.group("escaped", "name", "hex")
            if escape_marker:
                name = _ESCAPE_SEQUENCE.sub(lambda match: _UNESCAPES[match[0]], name)
            files.append((name, unhexlify(hex_digest)))
        elif not line[0].startswith(b"#"):
            skipped_bytes = data[counted_offset : line.start()]
            counted_offset = line.start()
            line_number += skipped_bytes.count(b"\n") + skipped_bytes.count(b"\r")
            line_number -= skipped_bytes.count(b"\r\n")
            malformed_lines.append(line_number)
            if len(malformed_lines) == _MAX_MALFORMED_LINES:
                break
    return files, malformed_lines
