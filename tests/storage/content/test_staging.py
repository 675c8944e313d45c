"""Tests that workers deduplicate objects, and that staged packs are hidden until published."""

from collections import Counter

from forgestore.storage.backend import LocalBackend
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.content.staging import StagingArea
from tests.helpers.common import make_tar, make_task, snapshot_directory
from tests.storage.content.support import make_random_bytes


def count_object_copies(store_path):
    """Return the set of per-object copy counts in the store: `{1}` means no duplicates."""
    reader = ContentReader(LocalBackend(store_path), None)
    return set(Counter(key for key, _ in reader.index).values())


def test_worker_processes_store_no_duplicates(store, tmp_path, forced_process_pool):
    shared_files = {f"shared/{index}": make_random_bytes(2000, index) for index in range(20)}
    for index in range(12):
        files = {
            "large": make_random_bytes(700_000),
            "tree.tar": make_tar(shared_files, mtime=index),
            **shared_files,
        }
        make_task(tmp_path / "pool" / f"task{index}", files)
    store.add(tmp_path / "pool")
    assert len(list((store.path / "packs").glob("*.pack"))) > 1
    assert count_object_copies(store.path) == {1}
    store.checkout("main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(tmp_path / "pool")


def test_concurrent_writers_store_each_object_once_on_publish(store, tmp_path):
    (temp_directory := tmp_path / "temp").mkdir()
    content = ContentReader(LocalBackend(store.path), None)
    first_staging = StagingArea(content, temp_directory)
    second_staging = StagingArea(content, temp_directory)
    files = {}
    with first_staging.open_writer() as first_writer, second_staging.open_writer() as second_writer:
        for index in range(10):
            for writer, seed in ((first_writer, index), (second_writer, 9 - index)):
                data = make_random_bytes(300_000, seed)
                files[writer.put(data)] = data
    assert count_object_copies(store.path) == set()
    first_staging.publish_packs()
    assert count_object_copies(store.path) == {1}
    assert all(content.read_file(digest, len(data)) == data for digest, data in files.items())
