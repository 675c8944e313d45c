"""Tests that the merged index is only a cache of the packs' index files."""

import shutil

import pytest

from tests.helpers.common import make_task, snapshot_directory


def list_cached_tables(store):
    return list((store.path / "cache").rglob("*.idx"))


def add_tasks_separately(store, pool, task_count):
    for index in range(task_count):
        store.add(make_task(pool / f"task{index}"))


def test_many_pack_indexes_merge_into_few_tables(store, tmp_path):
    add_tasks_separately(store, tmp_path / "pool", 20)
    assert len(list((store.path / "packs").glob("*.idx"))) == 20
    assert 1 <= len(list_cached_tables(store)) <= 4


CORRUPTIONS = {
    "removed": lambda file: file.unlink(),
    "empty": lambda file: file.write_bytes(b""),
    "truncated": lambda file: file.write_bytes(file.read_bytes()[:-40]),
    "zeroed": lambda file: file.write_bytes(bytes(file.stat().st_size)),
    "duplicated": lambda file: shutil.copy(file, file.with_stem("copy" + file.stem)),
}


@pytest.mark.parametrize("corrupt_file", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_corrupt_index_cache_is_rebuilt(store, tmp_path, corrupt_file):
    add_tasks_separately(store, tmp_path / "pool", 3)
    assert list_cached_tables(store)
    for file in list_cached_tables(store):
        corrupt_file(file)
    store.checkout("main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(tmp_path / "pool")
