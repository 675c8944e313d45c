"""Tests that flip a bit in, or truncate, each file of a store and of a remote."""

import shutil
from contextlib import suppress

import pytest

from forgestore import DamageError, ForgestoreError, Store, checkout_from
from tests.helpers.common import make_task, run_cli, run_cli_json, run_git, snapshot_directory
from tests.invariants.task_factory import (
    assert_store_valid,
    list_files,
    make_edge_case_pool,
    make_random_bytes,
    snapshot_checkout,
)

TASK_IDS = {"small", "tarred", "chunked"}
VERIFIED_FILE_PATTERNS = [
    "packs/*.pack",
    "packs/*.idx",
    "git/objects/pack/*.pack",
    "git/objects/pack/*.idx",
    "git/packed-refs",
    "git/HEAD",
]
SETTINGS_FILES = ("FORMAT", "config.toml")


def flip_bit(data, offset):
    return data[:offset] + bytes([data[offset] ^ 1]) + data[offset + 1 :]


def corrupt_files(files):
    """Corrupt each of `files` in several ways in turn, and yield its path and a description."""
    assert files
    for path in files:
        data = path.read_bytes()
        size = len(data)
        if size:
            flip_offsets = {0, size // 5, size // 2, max(size - 2, 0)}
            truncation_offsets = {0, size // 2, size - 1}
            if path.name == "packed-refs":  # still parses if truncated at a line end
                flip_offsets |= {data.index(b"heads/main") + 9}
                line_ends = [offset + 1 for offset in range(size - 1) if data[offset] == 10]
                # Without the checksum, truncating the last tags is the same as `git tag -d`.
                truncation_offsets |= set(line_ends if b"sha256=" in data else line_ends[:1])
            corrupt_versions = {
                f"flip at {offset}": flip_bit(data, offset) for offset in sorted(flip_offsets)
            }
            corrupt_versions |= {
                f"truncate at {offset}": data[:offset] for offset in sorted(truncation_offsets)
            }
            path.chmod(0o644)
            for description, corrupt_data in corrupt_versions.items():
                path.write_bytes(corrupt_data)
                yield path, f"{path.parent.name}/{path.name[-20:]}: {description}"
            path.write_bytes(data)


class CorruptibleStore:
    """A store with a few revisions and a bench, which is restored before each corruption."""

    def __init__(self, directory, variant):
        self.pool = make_edge_case_pool(directory / "pool")
        self.store = Store.init(directory / "store")
        for task in sorted(self.pool.iterdir()):
            self.store.add(task)
        self.store.pin("v1")
        if variant == "after git gc":
            run_git(self.store.path / "git", "gc", "--quiet")
        self.expected_snapshot = snapshot_checkout(self.store, directory / "first")
        self._revision_count = len(self.store.log())
        self._variant = variant
        self._backup_directory = directory / "start"
        shutil.copytree(self.store.path, self._backup_directory)

    def is_corruption_harmless(self, pattern):
        """Return whether the corruption changed only insignificant bytes of git's packed-refs.

        Git writes packed-refs without a checksum, so such corruption is undetectable.
        """
        if (self._variant, pattern) != ("after git gc", "git/packed-refs"):
            return False
        if len(self.store.log()) != self._revision_count:
            return False
        return [bench.name for bench in self.store.benches()] == ["v1"]

    def corrupt_matching_files(self, pattern):
        files = [path for path in list_files(self._backup_directory) if path.match(pattern)]
        for path, description in corrupt_files(files):
            shutil.rmtree(self.store.path)
            ignore_cache = shutil.ignore_patterns("cache") if self._variant != "cached" else None
            shutil.copytree(self._backup_directory, self.store.path, ignore=ignore_cache)
            yield self.store.path / path.relative_to(self._backup_directory), description


@pytest.fixture(params=["cached", "uncached", "after git gc"])
def corruptible_store(request, tmp_path):
    return CorruptibleStore(tmp_path, request.param)


def find_checkout_failure(run_checkout, directory, expected_snapshot, corrupt_path):
    """Run a checkout on corrupt data, and describe any incorrect behavior or return None."""
    directory.mkdir()
    try:
        run_checkout(directory / "out")
        actual_snapshot = snapshot_directory(directory / "out/tasks")
        return None if actual_snapshot == expected_snapshot else "wrong bytes"
    except ForgestoreError as error:
        if snapshot_directory(directory):
            return "partial output was left"
        if corrupt_path.name in SETTINGS_FILES:  # a flipped bit may change a version or a key
            return None if str(corrupt_path.parent) in str(error) else f"not named: {error}"
        if not isinstance(error, DamageError):
            return repr(error)
        matching_problems = [
            problem for problem in error.problems if corrupt_path.is_relative_to(problem.path)
        ]
        if corrupt_path.parent.name == "packs":
            matching_problems = [
                problem
                for problem in matching_problems
                if problem.path == str(corrupt_path) and problem.tasks
            ]
            if not all(set(problem.tasks) <= TASK_IDS for problem in matching_problems):
                return f"unknown tasks: {error}"
        return None if matching_problems else f"not named: {error}"
    finally:
        shutil.rmtree(directory)


def test_checkout_from_corrupt_store_is_correct_or_names_corrupt_file(tmp_path, corruptible_store):
    failures = []
    for path, description in corruptible_store.corrupt_matching_files("*"):
        for ref in ["main", "v1"] if path.name == "packed-refs" else ["v1"]:

            def run_checkout(output_directory, ref=ref):
                Store(corruptible_store.store.path).checkout(ref, output_directory)

            expected = corruptible_store.expected_snapshot
            if failure := find_checkout_failure(run_checkout, tmp_path / "to", expected, path):
                failures.append(f"{description}: {ref}: {failure}")
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("pattern", VERIFIED_FILE_PATTERNS)
def test_verify_detects_corruption(corruptible_store, pattern):
    undetected_corruptions = []
    for _, description in corruptible_store.corrupt_matching_files(f"start/{pattern}"):
        with suppress(DamageError):
            is_undetected = corruptible_store.store.verify().ok
            if is_undetected and not corruptible_store.is_corruption_harmless(pattern):
                undetected_corruptions.append(description)
    assert not undetected_corruptions, "\n".join(undetected_corruptions)


@pytest.mark.parametrize("pattern", VERIFIED_FILE_PATTERNS)
def test_gc_on_corrupt_store_drops_nothing_needed_after_restore(corruptible_store, pattern):
    failures = []
    original_contents = {
        path: path.read_bytes() for path in list_files(corruptible_store.store.path)
    }
    for path, description in corruptible_store.corrupt_matching_files(f"start/{pattern}"):
        with suppress(DamageError):
            corruptible_store.store.gc()
        if path.exists():
            path.write_bytes(original_contents[path])
        if not corruptible_store.store.verify().ok:
            failures.append(description)
    assert not failures, "\n".join(failures)


def test_gc_retains_files_of_unpushed_task_with_missing_listing(tmp_path, store, pool):
    store.add(pool)
    store.push(tmp_path / "remote")
    files = {"tests/data.bin": make_random_bytes("only here", 5000)}
    # As after an interrupted add, the data and the listing are in different packs.
    other_store = Store.init(tmp_path / "other")
    other_store.add(make_task(tmp_path / "draft", files))
    shutil.copytree(other_store.path / "packs", store.path / "packs", dirs_exist_ok=True)
    existing_indexes = set(store.path.glob("packs/*.idx"))
    store.add(make_task(tmp_path / "unpushed", files))
    [index_path] = set(store.path.glob("packs/*.idx")) - existing_indexes
    index_path.rename(tmp_path / "moved.idx")
    with suppress(DamageError):
        store.gc()
    (tmp_path / "moved.idx").rename(index_path)
    assert_store_valid(store)


@pytest.mark.parametrize("subdirectory", ["packs", "history", "heads"])
@pytest.mark.parametrize("command", ["checkout", "pull"])
def test_corrupt_remote_returns_correct_bytes_or_reports_corrupt_file(
    tmp_path, store, edge_case_pool, subdirectory, command
):
    remote = tmp_path / "remote"
    reader_path = tmp_path / "reader"
    failures = []
    for task in sorted(edge_case_pool.iterdir()):
        store.add(task)
        store.push(remote)

    def run_checkout(output_directory):
        if command == "pull":
            Store.init(reader_path).pull(remote, everything=True)
            Store(reader_path).checkout("main", output_directory)
        else:
            checkout_from(remote, "main", output_directory, store=reader_path)

    for path, description in corrupt_files(list_files(remote / subdirectory)):
        expected = snapshot_directory(edge_case_pool)
        if failure := find_checkout_failure(run_checkout, tmp_path / "to", expected, path):
            failures.append(f"{description}: {failure}")
        if reader_path.exists():
            assert Store(reader_path).verify().problems == [], description
            shutil.rmtree(reader_path)
    assert not failures, "\n".join(failures)


@pytest.mark.parametrize("location", ["store", "remote"])
def test_cli_exits_3_and_names_corrupt_pack_and_affected_task(tmp_path, store, pool, location):
    store.add(pool)
    store.push(tmp_path / "remote")
    existing_packs = set((tmp_path / location).glob("packs/*.pack"))
    store.add(make_task(tmp_path / "affected", {"tests/data.bin": make_random_bytes(1, 5000)}))
    store.push(tmp_path / "remote")
    [pack] = set((tmp_path / location).glob("packs/*.pack")) - existing_packs
    pack.write_bytes(flip_bit(pack.read_bytes(), 2000))
    checkout_arguments = ["checkout", "main", tmp_path / "out"]
    local_arguments = ["--store", store.path, *checkout_arguments]
    remote_arguments = [*checkout_arguments, "--from", tmp_path / "remote"]
    arguments = local_arguments if location == "store" else remote_arguments
    [problem] = run_cli_json(*arguments, status=3)["problems"]
    assert (problem["path"], problem["tasks"]) == (str(pack), ["affected"])
    assert not (tmp_path / "out").exists()
    if location == "store":
        assert pack.name in run_cli("--store", store.path, "verify", status=3).stdout


@pytest.mark.parametrize("pattern", ["packs/*.pack", "packs/*.idx", "packs/*", "history/*"])
@pytest.mark.parametrize("failure_mode", ["deleted", "truncated"])
def test_push_resends_deleted_or_truncated_remote_files(
    tmp_path, store, edge_case_pool, pattern, failure_mode
):
    store.add(edge_case_pool)
    store.push(tmp_path / "remote")
    for path in list((tmp_path / "remote").glob(pattern)):
        if failure_mode == "deleted":
            path.unlink()
        else:
            path.write_bytes(path.read_bytes()[:50])
    store.push(tmp_path / "remote")
    checkout_from(tmp_path / "remote", "main", tmp_path / "out")
    assert snapshot_directory(tmp_path / "out/tasks") == snapshot_directory(edge_case_pool)


def test_deleting_cache_preserves_all_data(tmp_path, store, edge_case_pool):
    store.add(edge_case_pool)
    shutil.rmtree(store.path / "cache")
    assert store.add(edge_case_pool).unchanged == 3
    shutil.rmtree(store.path / "cache")
    assert store.gc().dropped == 0
    shutil.rmtree(store.path / "cache")
    assert snapshot_checkout(store, tmp_path / "out") == snapshot_directory(edge_case_pool)
    assert_store_valid(store)
