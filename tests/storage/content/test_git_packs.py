"""Tests that git packs of one history at different commits deduplicate and round-trip."""

import random
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import seal_target
from forgestore.git import pack_format
from forgestore.git.objects import SHA1
from forgestore.storage.content.chunker import MAX_PART_BYTES
from tests.helpers.common import make_tar, run_git
from tests.storage.content.support import make_random_bytes, split_and_verify, store_and_measure

COMMIT_COUNT = 400
FILE_COUNT = 150


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository with three changed files per commit, so recent changes span the entire pack."""
    directory = tmp_path_factory.mktemp("history")
    rng = random.Random(1)
    script = []
    files = [[rng.randbytes(40).hex() for _ in range(100)] for _ in range(FILE_COUNT)]
    for commit_index in range(COMMIT_COUNT):
        script.append(f"commit refs/heads/main\ncommitter A <a@a> {commit_index} +0000\ndata 0\n")
        for file_index in rng.sample(range(FILE_COUNT), 3) if commit_index else range(FILE_COUNT):
            files[file_index][rng.randrange(100)] = rng.randbytes(40).hex()
            text = "\n".join(files[file_index])
            script.append(f"M 644 inline {file_index % 9}/{file_index}\ndata {len(text)}\n{text}\n")
    run_git(directory, "init", "-qb", "main")
    subprocess.run(
        ["git", "-C", directory, "fast-import"], input="".join(script).encode(), check=True
    )
    run_git(directory, "repack", "-adfq")
    return directory


def test_history_sealed_at_earlier_commit_is_mostly_deduplicated(store, repository, tmp_path):
    added_sizes = []
    for commits_back in (0, 10):
        clone = tmp_path / str(commits_back)
        run_git(tmp_path, "clone", "-qn", repository, clone)
        run_git(clone, "update-ref", "HEAD", f"HEAD~{commits_back}")
        seal_target(clone, in_place=True)
        tar = make_tar(
            {path.name: path.read_bytes() for path in sorted(clone.glob(".git/objects/pack/*"))}
        )
        assert len(tar) > MAX_PART_BYTES
        added_sizes.append(store_and_measure(store, tar))
    assert added_sizes[1] < added_sizes[0] / 2


@given(
    st.lists(st.integers(0, 3 * MAX_PART_BYTES), max_size=30),
    st.lists(st.tuples(st.integers(0, 29), st.integers(0, 6))),
    st.none() | st.integers(0, 3 * MAX_PART_BYTES),
)
def test_split_preserves_bytes_with_invalid_index_or_truncated_pack(
    offsets, distant_deltas, length
):
    pack = bytearray(make_random_bytes(3 * MAX_PART_BYTES))
    for entry_index, size in distant_deltas if offsets else ():
        offset = offsets[entry_index % len(offsets)]
        pack[offset : offset + 4] = b"\x65\x81\x82\x03"
        offsets = [*offsets, offset + size]
    ids = [entry_index.to_bytes(20) for entry_index in range(len(offsets))]
    index = pack_format.encode_pack_index(
        pack_format.GitPackIndex(ids, offsets, bytes(20)), [0] * len(ids), SHA1
    )
    files = {"a.idx": index, "a.pack": bytes(pack), "after": make_random_bytes(100)}
    tar = make_tar(files)[:length]
    assert max(map(len, split_and_verify(tar))) <= MAX_PART_BYTES
