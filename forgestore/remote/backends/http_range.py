"""Helpers for HTTP range requests, independent of the client library."""

import io
from collections.abc import Iterable


def build_range_headers(offset: int, length: int) -> dict[str, str]:
    """Return the headers for a range request, disabling compression because it shifts offsets."""
    return {"Range": f"bytes={offset}-{offset + length - 1}", "Accept-Encoding": "identity"}


def extract_range(chunks: Iterable[bytes], offset: int, length: int) -> bytes:
    """Return `length` bytes at `offset` of a streamed body, buffering only that range.

    A body that ends with the range is read to EOF, which releases the connection.
    """
    buffer = io.BytesIO()
    position = 0
    for chunk in chunks:
        buffer.write(chunk[max(offset - position, 0) : offset + length - position])
        position += len(chunk)
        if position > offset + length:
            break
    return buffer.getvalue()
