"""SHA-256 digests: 32 raw bytes internally, and `sha256:HEX` in text."""

import hashlib
import re
from typing import Annotated

import msgspec

from forgestore.errors import make_corruption_error

Digest = Annotated[bytes, msgspec.Meta(min_length=32, max_length=32)]

_DIGEST_PATTERN = re.compile("sha256:([0-9a-f]{64})")


def sha256(data: bytes | memoryview) -> Digest:
    return hashlib.sha256(data).digest()


def format_digest(digest: Digest) -> str:
    return f"sha256:{digest.hex()}"


def parse_digest(text: str) -> Digest:
    """Parse a stored `sha256:HEX` string. Raise `DamageError` if `text` is malformed."""
    match = _DIGEST_PATTERN.fullmatch(text)
    if match is None:
        raise make_corruption_error(text, "is not a SHA-256 digest")
    return bytes.fromhex(match[1])
