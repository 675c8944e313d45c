"""Helpers that store a file in a task and measure the storage that it uses."""

import io
import random

from forgestore.storage.content.chunker import split_stream
from tests.helpers.common import make_task


def make_random_bytes(size, seed=0):
    """Return incompressible bytes, so that only deduplication can reduce their stored size."""
    return random.Random(seed).randbytes(size)


def split_and_verify(data):
    """Split `data`, assert that the result concatenates to it, and return the set of parts."""
    chunks = list(split_stream(io.BytesIO(data)))
    joined_data = b"".join(
        inline_bytes + volatile_prefix + part + bytes(padding_length)
        for inline_bytes, volatile_prefix, part, padding_length in chunks
    )
    is_equal = joined_data == data
    assert is_equal
    assert all(part for _, volatile_prefix, part, _ in chunks if volatile_prefix), (
        "a volatile prefix requires a part"
    )
    return {part for _, _, part, _ in chunks}


def measure_pack_bytes(store):
    return sum(file.stat().st_size for file in (store.path / "packs").iterdir())


def store_and_measure(store, data):
    """Add `data` as a file, assert that it round-trips, and return the store's growth in bytes."""
    initial_size = measure_pack_bytes(store)
    store.add(make_task(store.path.parent / "task", {"file": data}))
    is_equal = store.cat("task", "file") == data  # pytest would take minutes to diff the bytes
    assert is_equal
    return measure_pack_bytes(store) - initial_size
