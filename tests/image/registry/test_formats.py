"""Tests for image references and blob compression, which make no requests."""

import io
import random
import tracemalloc
import zlib
from itertools import pairwise, repeat
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import UsageError
from forgestore.base.concurrency import process_pool
from forgestore.image.registry import gzip
from forgestore.image.registry.reference import ImageReference
from forgestore.image.registry.repository import BlobDescriptor
from forgestore.image.registry.request import is_loopback
from tests.helpers.images import compute_digest


@pytest.mark.parametrize(
    ("text", "expected_fields"),
    [
        ("app", "docker.io library/app latest"),
        ("team/app:V1.0", "docker.io team/app V1.0"),
        ("index.docker.io/app", "docker.io library/app latest"),
        ("app:5000", "docker.io library/app 5000"),
        ("localhost/app", "localhost app latest"),
        ("Builder/app", "Builder app latest"),
        ("a.test:5000/a__b/c--d.e:_1", "a.test:5000 a__b/c--d.e _1"),
        ("[::1]:5000/app", "[::1]:5000 app latest"),
    ],
)
def test_reference_parsing_matches_docker(text, expected_fields):
    assert ImageReference.from_text(text) == ImageReference(*expected_fields.split())


@pytest.mark.parametrize(
    "text",
    [
        *("", "App", "a/", "a//b", "a/../b", "a:", "a:-1", "a b", "a\n", "a:é", "a___b", "a?x=1"),
        *("https://a.test/b", "a.test:0/b", "a.test:65536/b", "-a.test/b", "a" * 256),
        *("a:" + "1" * 129, "f" * 64, f"a@sha256:{'f' * 64}", "me:secret@a.test/b"),
    ],
)
def test_invalid_reference_raises_usage_error(text):
    with pytest.raises(UsageError) as exc_info:
        ImageReference.from_text(text)
    assert "secret" not in str(exc_info.value)


def test_only_loopback_hosts_are_exempt_from_tls():
    assert all(
        is_loopback(f"http://{host}/") for host in ("localhost:1", "127.1.2.3", "[::1]:5000")
    )
    assert not any(
        is_loopback(f"http://{host}/") for host in ("localhost.test", "127.0.0.1.test", "[")
    )


def compress_with_cores(chunks, core_count):
    with mock.patch.object(process_pool, "get_core_count", lambda: core_count):
        blob = gzip.compress_layer(chunks, file := io.BytesIO())
    assert blob == BlobDescriptor(compute_digest(file.getvalue()), len(file.getvalue()))
    return file.getvalue()


@given(st.integers(0, 40), st.lists(st.integers(0, 2_500_000), max_size=4))
def test_blob_is_one_gzip_member_regardless_of_chunks_and_cores(seed, split_offsets):
    rng = random.Random(seed)
    words = [rng.randbytes(rng.randrange(300)) for _ in range(99)]
    data = b"".join(rng.choices(words, k=seed * 400))
    chunks = [data[start:end] for start, end in pairwise([0, *sorted(split_offsets), None])]
    blob = compress_with_cores([data], 1)
    decompressor = zlib.decompressobj(31)
    assert compress_with_cores(chunks, 3) == blob
    assert decompressor.decompress(blob) == data
    assert (decompressor.eof, decompressor.unused_data) == (True, b"")


def test_compression_memory_is_bounded():
    tracemalloc.start()
    try:
        compress_with_cores(repeat(bytes(1 << 18), 800), 2)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()
