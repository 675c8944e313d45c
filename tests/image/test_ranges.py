"""Tests that every range of a split file equals the same slice of its bytes."""

import importlib.util
import os
import random
from contextlib import closing

import pytest

from forgestore.base.digest import sha256
from forgestore.base.progress import ignore_progress
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.seekable import SplitFile
from tests.helpers.common import make_tar
from tests.helpers.images import make_image
from tests.storage.content.support import make_random_bytes

PYC_HEADER = importlib.util.MAGIC_NUMBER + bytes(4)


def make_truncated_tar():
    return make_tar({"a": make_random_bytes(5000), "b": make_random_bytes(50_000)})[:30_001]


FILE_FACTORIES = {
    "many members": lambda: make_tar(
        {f"f{index}": make_random_bytes(index % 1100, index) for index in range(6000)}, mtime=9
    ),
    "a large member": lambda: make_tar(
        {"a": b"", "large": make_random_bytes(9_000_000), "z": b"z"}
    ),
    "compiled": lambda: make_tar(
        {f"{index}.pyc": PYC_HEADER + make_random_bytes(index * 7, index) for index in range(300)}
    ),
    "trailing data": lambda: make_tar({"a": make_random_bytes(5000)}) + make_random_bytes(70_000),
    "truncated": make_truncated_tar,
    "not a tar": lambda: make_random_bytes(5_000_000),
}


@pytest.mark.parametrize("case", FILE_FACTORIES)
def test_range_read_equals_slice(store, tmp_path, case):
    data = FILE_FACTORIES[case]()
    rng = random.Random(case)
    make_image(tmp_path / "image.tar", [data])
    store.image_add(tmp_path / "image.tar", seal="off")
    with closing(Workspace(store.path, ignore_progress)) as workspace:
        file = SplitFile(workspace.content, workspace.content.read_recipe(sha256(data)))
        assert file.seek(0, os.SEEK_END) == len(data)
        assert (file.seek(0), sha256(file.read())) == (0, sha256(data))
        for _ in range(150):
            boundary = rng.choice([rng.randrange(len(data)) // 512 * 512, len(data)])
            start = max(boundary + rng.choice([-1, 0, 1, 8, rng.randrange(-512, 512)]), 0)
            size = rng.choice([0, 1, 512, rng.randrange(2000), rng.randrange(200_000)])
            file.seek(start)
            assert sha256(file.read(size)) == sha256(data[start : start + size]), (start, size)
