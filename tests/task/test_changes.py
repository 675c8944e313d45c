"""Test that a repeated add reads only modified packages, and detects every modification."""

import os
import shutil
import time

import pytest

from forgestore.task import package
from tests.helpers.common import make_task, snapshot_directory
from tests.task.support import assert_rejected, checkout_tasks, create_symlinks

CLOCK_RESOLUTION_SETTING = "forgestore.operations.ingest.package_reader._TIMESTAMP_RESOLUTION_NS"


@pytest.fixture
def read_calls(monkeypatch):
    """A list with one item for each package that is read."""
    calls = []
    original_read = package.read_package

    def record_read(*arguments, **options):
        calls.append(arguments)
        return original_read(*arguments, **options)

    monkeypatch.setattr(package, "read_package", record_read)
    return calls


@pytest.fixture
def cached_pool(store, pool, read_calls, monkeypatch):
    """The `pool` directory, added to the store and verified to hit the stat cache."""
    monkeypatch.setattr(CLOCK_RESOLUTION_SETTING, 0)
    create_symlinks(pool / "alpha", {"link": "aaa"})
    time.sleep(0.02)  # one tick of the kernel clock that sets file timestamps
    store.add(pool)
    read_calls.clear()
    assert (store.add(pool).unchanged, read_calls) == (3, [])
    return pool


def edit_in_place(task):
    file = task / "instruction.md"
    original_stat = file.stat()
    with file.open("r+b") as stream:
        stream.write(b"X")
    os.utime(file, ns=(original_stat.st_atime_ns, original_stat.st_mtime_ns))


def retarget_link(task):
    (task / "link").unlink()
    (task / "link").symlink_to("bbb")


EDITS = {
    "same size and mtime": edit_in_place,
    "link": retarget_link,
    "exec bit": lambda task: (task / "tests/test.sh").chmod(0o644),
    "new directory": lambda task: (task / "tests/empty").mkdir(),
    "removed file": lambda task: (task / "solution/solve.sh").unlink(),
    "renamed directory": lambda task: (task / "solution").rename(task / "renamed"),
}


@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_add_reads_only_modified_package(store, cached_pool, read_calls, edit):
    edit(cached_pool / "alpha")
    result = store.add(cached_pool)
    assert (result.replaced, result.unchanged, len(read_calls)) == (1, 2, 1)
    assert snapshot_directory(checkout_tasks(store)) == snapshot_directory(cached_pool)


def test_add_rereads_recently_modified_files(store, pool, read_calls, monkeypatch):
    monkeypatch.setattr(CLOCK_RESOLUTION_SETTING, 3600 * 10**9)
    store.add(pool)
    assert (store.add(pool).unchanged, len(read_calls)) == (3, 6)


def test_cached_package_replaces_version_from_other_directory(store, cached_pool, tmp_path):
    store.add(make_task(tmp_path / "other/alpha", {"instruction.md": "Another."}))
    assert store.add(cached_pool).replaced == 1
    assert snapshot_directory(checkout_tasks(store)) == snapshot_directory(cached_pool)


def test_repeated_add_restores_missing_content(store, cached_pool):
    for file in (store.path / "packs").iterdir():
        file.unlink()
    store.add(cached_pool)
    assert snapshot_directory(checkout_tasks(store)) == snapshot_directory(cached_pool)


def test_repeated_add_restores_missing_files_of_stored_listing(store, pool, tmp_path, monkeypatch):
    monkeypatch.setattr(CLOCK_RESOLUTION_SETTING, 0)
    time.sleep(0.02)
    store.add(pool / "alpha")
    shared_packs = list((store.path / "packs").iterdir())
    store.add(pool / "beta")
    for file in shared_packs:
        file.unlink()
    store.add(pool / "beta")
    store.checkout("main", tmp_path / "out", tasks="beta")
    assert snapshot_directory(tmp_path / "out/tasks/beta") == snapshot_directory(pool / "beta")


@pytest.mark.parametrize(
    "corrupt_cache", [shutil.rmtree, lambda directory: next(directory.iterdir()).write_text("x")]
)
def test_corrupt_stat_cache_only_causes_reread(store, cached_pool, read_calls, corrupt_cache):
    corrupt_cache(store.path / "cache/stat")
    assert (store.add(cached_pool).unchanged, len(read_calls)) == (3, 3)


def test_update_sums_does_not_cache_stale_checksums_as_valid(store, cached_pool):
    (cached_pool / "alpha/SHA256SUMS").write_text(f"{'0' * 64}  task.toml\n")
    time.sleep(0.02)
    store.add(cached_pool, update_sums=True)
    assert "does not match" in assert_rejected(store, cached_pool)[0].reason
