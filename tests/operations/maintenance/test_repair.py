"""Tests of repairing a store with `verify --repair`, or by adding its sources again."""

import errno
import json
import os
import re
import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from forgestore import DamageError, Store
from forgestore.operations.ingest import package_reader
from tests.helpers.common import make_tar, make_task, run_cli, run_git, snapshot_directory
from tests.helpers.images import make_image
from tests.invariants.faults import intercept_writes
from tests.invariants.task_factory import (
    assert_store_valid,
    make_edge_case_pool,
    make_random_bytes,
    snapshot_checkout,
)
from tests.leaks.policy.support import PATCH, LeakTaskFactory, make_root_templates
from tests.operations.ingest.support import make_image_config_files

CORRUPTION_KINDS = ["flip", "truncate", "delete"]


@pytest.fixture(autouse=True)
def _fast_stat_cached_writes(monkeypatch):
    """Skip fsync, and let the stat cache accept packages that were just written."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
    monkeypatch.setattr(package_reader, "_TIMESTAMP_RESOLUTION_NS", 0)


def corrupt_file(path, corruption, relative_offset=0.5):
    data = bytearray(path.read_bytes())
    offset = int(relative_offset * (len(data) - 1))
    path.unlink()
    data[offset] ^= 0x10
    if corruption != "delete":
        path.write_bytes(data if corruption == "flip" else data[:offset])


def add_and_get_pack(store, pool):
    store.add(pool)
    [pack] = store.path.glob("packs/*.pack")
    return pack


def list_affected_ids(result):
    return sorted({name for problem in result.problems for name in problem.tasks + problem.images})


class RepairHarness:
    """A pushed store with tasks, a split tar, image layers, result reasons and traces."""

    def __init__(self, directory):
        self.directory = directory
        self.store = Store.init(directory / "store")
        make_edge_case_pool(directory / "pool")
        layer = make_tar(
            {f"lib/{index}": make_random_bytes(f"lib {index}", 9000) for index in range(4)}
        )
        make_image(directory / "image.tar", [layer], ["lib:1"])
        (directory / "trace.txt").write_bytes(make_random_bytes("trace", 3000))
        row = {"task_id": "small", "status": "failed", "reason": "Gave up", "trace": "trace.txt"}
        (directory / "night.json").write_text(json.dumps([row]))
        self.add_sources()
        self.store.pin("v1")
        self.store.push(directory / "remote")
        self.log = self.store.log()
        shutil.copytree(self.store.path, directory / "start")

    def add_sources(self):
        self.store.add(self.directory / "pool")
        self.store.image_add([self.directory / "image.tar"])
        self.store.runs_add([self.directory / "night.json"])

    def reset_and_corrupt(self, pattern, corruptions):
        shutil.rmtree(self.store.path)
        shutil.copytree(self.directory / "start", self.store.path)
        files = sorted(self.store.path.glob(pattern))
        corruptions_by_path = {
            files[index % len(files)]: corruption for index, *corruption in corruptions
        }
        for path, corruption in corruptions_by_path.items():
            corrupt_file(path, *corruption)

    def assert_repair_succeeds(self):
        result = self.store.verify(repair=True)
        assert (result.problems, result.absent, result.tasks) == ([], 0, 3)
        assert self.store.log() == self.log and not (self.store.path / "damaged").exists()
        run_git(self.store.path / "git", "fsck", "--strict")


@pytest.fixture
def harness(tmp_path):
    return RepairHarness(tmp_path)


CORRUPTION_LISTS = st.lists(
    st.tuples(st.integers(0, 23), st.sampled_from(CORRUPTION_KINDS), st.floats(0, 1)),
    min_size=1,
    max_size=3,
)


@settings(max_examples=20)
@given(corruptions=CORRUPTION_LISTS, pattern=st.sampled_from(["packs/*", "git/objects/pack/*"]))
def test_any_corruption_is_repaired_from_remote(harness, corruptions, pattern):
    harness.reset_and_corrupt(pattern, corruptions)
    harness.store.remote_add("origin", harness.directory / "remote")
    original_packs, remaining_packs = (
        {path.stem for path in harness.directory.glob(f"{store_name}/packs/*")}
        for store_name in ("start", "store")
    )
    if original_packs != remaining_packs:  # a pack with both files deleted looks evicted
        assert harness.store.verify(repair=True).ok
        harness.store.pull(everything=True)
    harness.assert_repair_succeeds()


@settings(max_examples=12)
@given(corruptions=CORRUPTION_LISTS)
def test_any_content_corruption_is_repaired_from_sources(harness, corruptions):
    harness.reset_and_corrupt("packs/*", corruptions)
    first_result = harness.store.verify(repair=True)
    assert harness.store.verify().problems == first_result.problems
    harness.add_sources()
    assert harness.store.verify().ok
    harness.assert_repair_succeeds()


@pytest.mark.parametrize("corruption", CORRUPTION_KINDS)
def test_corrupt_index_is_repaired_without_data_loss(store, tmp_path, corruption):
    pool = make_edge_case_pool(tmp_path / "pool")
    corrupt_file(add_and_get_pack(store, pool).with_suffix(".idx"), corruption)
    for index_path in store.path.glob("git/objects/pack/*.idx"):
        corrupt_file(index_path, corruption)
    corrupt_file(store.path / "git/HEAD", corruption)
    assert store.verify(repair=True).ok
    assert snapshot_checkout(store, tmp_path / "out") == snapshot_directory(pool)


@pytest.mark.parametrize("has_index", [True, False])
def test_repair_reports_only_affected_task_and_add_restores_it(store, pool, has_index):
    make_task(pool / "delta", {"tests/data.bin": make_random_bytes(1, 50_000)})
    pack = add_and_get_pack(store, pool)
    corrupt_file(pack, "flip")
    if not has_index:
        pack.with_suffix(".idx").unlink()
    assert "--repair" in run_cli("--store", store.path, "verify", status=3).stderr
    process = run_cli("--store", store.path, "verify", "--repair", status=3)
    assert "(affects delta)" in process.stdout and "add the sources" in process.stderr
    add_result = store.add(pool)
    assert (add_result.unchanged, [note.tasks for note in add_result.notes]) == (4, [("delta",)])
    assert (len(store.log()), store.add(pool).notes) == (1, [])
    assert_store_valid(store)


@pytest.mark.parametrize("corruption", ["truncate", "delete"])
def test_add_restores_content_without_prior_repair(harness, corruption):
    store = harness.store
    for pack in store.path.glob("packs/*.pack"):
        corrupt_file(pack, corruption)
    assert store.add(harness.directory / "pool").notes[0].tasks == ("chunked", "small", "tarred")
    assert store.image_add([harness.directory / "image.tar"]).notes[0].images
    assert any(note.path == "the run night" for note in store.verify(repair=True).notes)
    assert "now restored" in store.runs_add([harness.directory / "night.json"]).notes[0].reason
    harness.assert_repair_succeeds()


@pytest.mark.parametrize("ingest_method", ["given", "named", "alone"])
def test_add_restores_image_that_was_sealed_on_ingest(store, tmp_path, ingest_method):
    (roots := tmp_path / "roots").mkdir()
    task_factory = LeakTaskFactory(make_root_templates(roots), tmp_path)
    archive = tmp_path / "image.tar"
    source_id = make_image(
        archive, [task_factory.make_tar("future")], ["app:1"], WorkingDir="/repo"
    )
    task = make_task(
        tmp_path / "t", {"solution/gold.patch": PATCH} | make_image_config_files("app:1")
    )

    def add_task():
        if ingest_method != "given":
            store.image_add([archive], seal="off" if ingest_method == "named" else "auto")
        return store.add(task, image=archive if ingest_method == "given" else None)

    add_task()
    add_task()
    log = store.log()
    assert store.ls()[0].env_id != source_id
    for pack in store.path.glob("packs/*.pack"):
        corrupt_file(pack, "truncate", 0)
    assert store.ls()[0].env_id in list_affected_ids(store.verify(repair=True))
    assert add_task().notes and store.log() == log
    assert_store_valid(store)


def test_archive_restores_image_after_add_by_name(store, tmp_path):
    archive = tmp_path / "image.tar"
    task = make_task(tmp_path / "t")
    make_image(archive, [make_tar({"a": make_random_bytes(1, 20_000)})], ["app:1"])
    store.add(task, image=archive)
    max(store.path.glob("packs/*.pack"), key=lambda path: path.stat().st_size).unlink()
    store.verify(repair=True)
    store.add(task, image="app:1")
    store.add(task, image=archive)
    assert_store_valid(store)


def test_verify_reports_corrupt_content_but_not_unfetched_content(store, tmp_path):
    remote = tmp_path / "remote"
    pool = make_edge_case_pool(tmp_path / "pool")
    store.add(pool)
    store.push(remote)
    clone = Store.init(tmp_path / "clone")
    clone.pull(remote)
    clone.checkout("main", tmp_path / "out", tasks=["tarred"])
    corrupt_file(max(clone.path.glob("packs/*.pack"), key=lambda path: path.stat().st_size), "flip")
    remote.rename(tmp_path / "away")
    for result in clone.verify(repair=True), clone.verify():
        assert (list_affected_ids(result), result.absent) == (["tarred"], 2)
    with pytest.raises(DamageError, match="content is missing, so gc"):
        clone.gc()
    clone.remote_add("other", tmp_path / "away")
    result = clone.verify(repair=True)
    assert (result.ok, result.tasks, result.absent) == (True, 1, 2)


@pytest.mark.parametrize("pattern", ["packs/*.pack", "git/objects/pack/*.pack"])
def test_repair_tries_next_remote_after_unreadable_remote(harness, pattern):
    harness.reset_and_corrupt(pattern, [(0, "truncate", 0.1)])
    harness.store.remote_add("origin", harness.directory / "broken")
    harness.store.remote_add("other", harness.directory / "remote")
    (harness.directory / "broken").touch()
    result = harness.store.verify(repair=True)
    assert result.ok and any("Not a directory" in note.reason for note in result.notes)


def test_repair_works_without_hard_links(harness, monkeypatch):
    """Check that a repair succeeds when `os.link` is denied.

    Linux forbids hard links to another user's files, which a shared store may have.
    """

    def deny_link(*paths):
        raise PermissionError(errno.EPERM, os.strerror(errno.EPERM))

    harness.reset_and_corrupt("packs/*.pack", [(0, "flip", 0.5)])
    corrupt_file(next(harness.store.path.glob("git/objects/pack/*.pack")), "flip")
    harness.store.remote_add("origin", harness.directory / "remote")
    monkeypatch.setattr(os, "link", deny_link)
    harness.assert_repair_succeeds()


def test_transient_read_corruption_causes_no_data_loss(store, pool):
    pack = add_and_get_pack(store, pool)
    original_data = pack.read_bytes()
    with pack.open("r+b") as pack_file:
        pack_file.write(bytes(len(original_data)))
        pack_file.flush()
        assert list_affected_ids(store.verify(repair=True)) == ["alpha", "beta", "gamma"]
        os.pwrite(pack_file.fileno(), original_data, 0)
    assert store.verify(repair=True).ok


def test_unpushed_revisions_survive_corruption_of_shared_git_pack(harness, tmp_path):
    store = harness.store
    store.add(make_task(tmp_path / "unpushed"))
    log = store.log()
    run_git(store.path / "git", "gc", "--quiet")
    [pack] = store.path.glob("git/objects/pack/*.pack")
    rows = run_git(store.path / "git", "verify-pack", "-v", pack).splitlines()
    [offset] = [row.split()[4] for row in rows if row.startswith(harness.log[-1].revision)]
    corrupt_file(pack, "flip", (int(offset) + 9) / pack.stat().st_size)
    initial_snapshot = snapshot_directory(store.path / "git")
    assert not store.verify(repair=True).ok
    assert snapshot_directory(store.path / "git") == initial_snapshot
    store.remote_add("origin", tmp_path / "remote")
    assert store.verify(repair=True).ok and store.log() == log
    assert_store_valid(store)


def test_repair_is_recoverable_after_kill_at_any_point(store, tmp_path):
    store.add(make_task(tmp_path / "pool/pushed", {"tests/data.bin": make_random_bytes(1, 50_000)}))
    store.remote_add("origin", tmp_path / "remote")
    store.push()
    store.add(make_task(tmp_path / "pool/unpushed"))
    store.gc()
    corrupt_file(next(store.path.glob("packs/*.pack")), "flip")
    corrupt_file(next(store.path.glob("git/objects/pack/*.pack")), "flip", 1)
    states = []
    active_calls = []

    def save_crash_state(*call):
        if active_calls:
            return
        files = snapshot_directory(store.path)
        state = {path: files[path] for path in files if not re.search("tmp|cache", path)}
        if state not in states:
            active_calls.append(call)
            shutil.copytree(store.path, tmp_path / f"killed/{len(states)}", symlinks=True)
            states.append(state)
            active_calls.clear()

    with intercept_writes(save_crash_state):
        store.verify(repair=True)
    assert len(states) > 8
    for killed_store in map(Store, tmp_path.glob("killed/*")):
        assert killed_store.verify().absent == 0, killed_store.path
        result = killed_store.verify(repair=True)
        assert (result.ok, result.tasks) == (True, 2), killed_store.path
