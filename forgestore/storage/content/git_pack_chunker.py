"""Split a git pack at boundaries that other packs of the same history share.

An offset delta stores the distance to its base, which changes whenever a seal removes an entry
between them. Long distances are therefore extracted as volatile prefixes, and the remaining bytes
are split at entry boundaries. The pack index only supplies offsets, so an incorrect index only
increases storage use.
"""

import re
import struct
from collections.abc import Iterator
from itertools import pairwise
from typing import BinaryIO

from forgestore.git import pack_format
from forgestore.git.objects import SHA1

_MAX_INDEX_BYTES = 32 << 20
_TARGET_RUN_BYTES = 4 << 10
_BOUNDARY_THRESHOLD = 16  # the last byte of an entry's checksum is below this 1 time in 16
# The header of a delta whose base is at least 16 KiB earlier. At least one byte must follow it.
_DISTANT_DELTA_HEADER = re.compile(
    rb"(?s)(?:[\x60-\x6f]|[\xe0-\xef][\x80-\xff]*+.)[\x80-\xff]{2,9}.(?=.)"
)


def may_be_pack_index(header: bytes, size: int) -> bool:
    return header.startswith(pack_format.INDEX_MAGIC) and size <= _MAX_INDEX_BYTES


def compute_entry_sizes(index: bytes, pack_size: int) -> list[int]:
    """Return the sizes of a pack's header, entries and trailer.

    The list is empty if `index` does not match the pack.
    """
    if not may_be_pack_index(index, len(index)):
        return []
    try:
        offsets = sorted(pack_format.decode_pack_index(index, SHA1).offsets)
    except ValueError, IndexError, struct.error:
        return []
    entry_offsets = [0, *offsets, pack_size - SHA1.id_size, pack_size]
    entry_sizes = [end - start for start, end in pairwise(entry_offsets)]
    return entry_sizes if min(entry_sizes) > 0 else []


def iter_entry_runs(stream: BinaryIO, entry_sizes: list[int]) -> Iterator[tuple[bytes, bytes, int]]:
    """Yield (volatile prefix, run of entries, bytes of the last entry for the caller to read).

    A distant delta starts a new run, with its header as the prefix. A large entry is a separate
    run.
    """
    volatile_prefix = b""
    run = b""
    read = stream.read
    match_distant_delta = _DISTANT_DELTA_HEADER.match
    for size in entry_sizes:
        entry = read(min(size, _TARGET_RUN_BYTES))
        header = match_distant_delta(entry)
        if header or (run and size > _TARGET_RUN_BYTES):
            yield volatile_prefix, run, 0
            volatile_prefix = header[0] if header else b""
            run = entry[len(volatile_prefix) :]
        else:
            run += entry
        if (
            size > _TARGET_RUN_BYTES
            or len(run) >= _TARGET_RUN_BYTES
            or not entry
            or entry[-1] < _BOUNDARY_THRESHOLD
        ):
            yield volatile_prefix, run, size - len(entry)
            volatile_prefix = b""
            run = b""
    yield volatile_prefix, run, 0
