"""Compute git deltas by line.

dulwich diffs by byte, which is far slower on large changes and does not detect moved blocks.
"""

from itertools import accumulate

from dulwich.pack import apply_delta

from forgestore.git.objects import TREE
from forgestore.git.pack_format import encode_size

_MAX_INSERT_BYTES = 127
_MAX_COPY_BYTES = 0xFFFF
_MIN_COPY_BYTES = 12


def compute_verified_delta(base: bytes, target: bytes, object_type: int) -> bytes | None:
    """Return a verified delta from `base` to `target`, or None if it saves less than 25%."""
    delta = create_delta(base, target, b"\0" if object_type == TREE else b"\n")
    is_usable = 4 * len(delta) < 3 * len(target) and b"".join(apply_delta(base, delta)) == target
    return delta if is_usable else None


def create_delta(base: bytes, target: bytes, separator: bytes) -> bytes:
    lines = base.split(separator)
    offsets = accumulate([len(line) + 1 for line in lines], initial=0)
    line_offsets = dict(zip(lines, offsets, strict=False))
    instructions = [encode_size(len(base)), encode_size(len(target))]
    encoded_length = 0
    offset = 0
    while offset < len(target):
        end = _find_line_end(target, separator, offset)
        start = line_offsets.get(target[offset:end]) if offset else 0
        length = 0 if start is None else _measure_common_prefix(base, start, target, offset)
        if start is not None and length >= _MIN_COPY_BYTES:
            # Extend the match backwards over a changed line's tail and repeated lines.
            preceding_bytes = base[max(start - offset + encoded_length, 0) : start]
            backward_length = _measure_common_prefix(
                preceding_bytes[::-1], 0, target[encoded_length:offset][::-1], 0
            )
            instructions += (
                _encode_inserts(target[encoded_length : offset - backward_length]),
                _encode_copies(start - backward_length, length + backward_length),
            )
            encoded_length = offset + length
            end = _find_line_end(target, separator, encoded_length)
        offset = end + 1
    return b"".join([*instructions, _encode_inserts(target[encoded_length:])])


def _find_line_end(data: bytes, separator: bytes, offset: int) -> int:
    end = data.find(separator, offset)
    return len(data) if end < 0 else end


def _measure_common_prefix(base: bytes, base_offset: int, target: bytes, target_offset: int) -> int:
    """Return the common prefix length of `base[base_offset:]` and `target[target_offset:]`."""
    max_length = min(len(base) - base_offset, len(target) - target_offset)
    length = 0
    step = 64
    is_growing = True
    while step:
        end = length + step
        chunk = target[target_offset + length : target_offset + end] if end <= max_length else b""
        if chunk and base.startswith(chunk, base_offset + length):
            length = end
        else:
            is_growing = False
        step = step * 2 if is_growing else step // 2
    return length


def _encode_inserts(data: bytes) -> bytes:
    chunks = (
        data[offset : offset + _MAX_INSERT_BYTES]
        for offset in range(0, len(data), _MAX_INSERT_BYTES)
    )
    return b"".join([bytes([len(chunk)]) + chunk for chunk in chunks])


def _encode_copies(start: int, length: int) -> bytes:
    instructions = bytearray()
    for offset in range(start, start + length, _MAX_COPY_BYTES):
        copy_length = min(start + length - offset, _MAX_COPY_BYTES)
        fields = offset.to_bytes(4, "little") + copy_length.to_bytes(2, "little")
        instructions.append(128 | sum([1 << bit for bit, byte in enumerate(fields) if byte]))
        instructions += fields.replace(b"\0", b"")
    return bytes(instructions)
