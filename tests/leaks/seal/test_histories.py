"""Test sealing random histories with random storage layouts, using real git as the oracle."""

import errno
import os
import random
import shutil
import signal
import threading

import pytest

from forgestore.base.concurrency import fork_map, process_pool
from forgestore.leaks.seal import pack_writer, reachability
from tests.helpers.common import snapshot_directory
from tests.leaks.seal.repository_builder import FSCK_COMMAND, list_object_ids, run_git, run_git_raw
from tests.leaks.seal.support import seal_in_place

STATE_COMMANDS = [
    "describe --always",
    "describe --tags --always",
    "status -sb",
    "log --format=raw --raw",
]


def make_random_repository(repo, seed):
    """Create a random history. Files tend to grow, so old blobs become deltas of new blobs."""
    rng = random.Random(seed)
    files = {f"d{index % 3}/f{index}": [] for index in range(6)}
    repo.mkdir()
    run_git(repo, "init -qb main --template= --object-format", rng.choice(["sha1", "sha256"]))
    marks_path = repo.with_suffix(".marks")
    for batch in range(3):
        stream = []
        for commit_number in range(15 * batch + 1, 15 * batch + 16):
            identity = f"D <d@example.invalid> {rng.randrange(10**9)} +0000"
            stream += [
                f"commit refs/heads/b{commit_number}",
                f"mark :{commit_number}",
                f"committer {identity}",
                "data 0",
            ]
            parents = rng.sample(
                range(max(commit_number - 4, 1), commit_number),
                min(rng.choice([1, 1, 2, 3]), commit_number - 1),
            )
            stream += [
                f"{'merge' if index else 'from'} :{parent}" for index, parent in enumerate(parents)
            ]
            for name in rng.sample(sorted(files), 2):
                insert_index = rng.randint(0, len(files[name]))
                files[name][insert_index : insert_index + 2] = [
                    rng.randbytes(20).hex() for _ in range(12)
                ]
                text = "\n".join(files[name])
                stream += [f"M 100644 inline {name}", f"data {len(text)}", text]
            if rng.random() < 0.2:
                stream += [
                    f"tag v{commit_number}",
                    f"from :{commit_number}",
                    f"tagger {identity}",
                    "data 0",
                ]
            if rng.random() < 0.2:
                stream += [f"reset refs/tags/light{commit_number}", f"from :{commit_number}"]
        limit_setting = f"fastimport.unpackLimit={rng.choice([0, 1000])}"
        options = f"--import-marks-if-exists={marks_path}", f"--export-marks={marks_path}"
        fast_import_input = "\n".join([*stream, ""]).encode()
        run_git_raw(repo, "-c", limit_setting, "fast-import", *options, data=fast_import_input)
        if repack := rng.choice(["", "-adf", "-adf --depth=3", "-af", "-d"]):
            offset_setting = f"repack.useDeltaBaseOffset={rng.random() < 0.7}"
            run_git(repo, f"-c {offset_setting} -c pack.threads=1 repack -q {repack}")
    run_git(
        repo,
        rng.choice(["checkout -qB main", "checkout -q --detach"]),
        f"b{rng.randint(5, 35)}",
    )
    if rng.random() < 0.5:
        run_git(repo, "pack-refs --all")
    return repo


def list_reachable_objects(repo, *revisions):
    return set(run_git(repo, "rev-list --objects --no-object-names", *revisions).split())


@pytest.mark.parametrize("seed", range(12))
def test_seal_retains_exactly_the_reachable_objects(tmp_path, seed):
    repo = make_random_repository(tmp_path / "repo", seed)
    tags = run_git(repo, "tag --merged HEAD").split()
    outputs = [run_git(repo, command) for command in STATE_COMMANDS]
    reachable_ids = list_reachable_objects(repo, "HEAD", *tags)
    tree_ids = list_reachable_objects(repo, "HEAD^{tree}")
    all_ids = list_object_ids(repo)
    [report] = seal_in_place(repo).repositories
    assert list_object_ids(repo) == reachable_ids
    assert report.objects == len(reachable_ids)
    assert report.dropped_objects == len(all_ids - reachable_ids)
    assert run_git(repo, "tag").split() == report.tags == tags
    assert [run_git(repo, command) for command in STATE_COMMANDS] == outputs
    assert run_git(repo, FSCK_COMMAND) == ""
    run_git(repo, "verify-pack", *repo.glob(".git/objects/pack/*.idx"))
    seal_in_place(repo, "squash")
    assert list_object_ids(repo) == list_reachable_objects(repo, "--all")
    assert list_reachable_objects(repo, "HEAD^{tree}") == tree_ids
    assert run_git(repo, "rev-list --count --all") == "1"
    assert run_git(repo, FSCK_COMMAND) == run_git(repo, "status --porcelain") == ""


@pytest.fixture
def child_pids(monkeypatch):
    """The ids of forked workers. Forking is enabled, with three cores."""
    pids = []
    fork = os.fork
    monkeypatch.setattr(os, "fork", lambda: pids.append(fork()) or pids[-1])
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    monkeypatch.setattr(process_pool, "get_core_count", lambda: 3)
    return pids


@pytest.mark.parametrize("seed", range(4))
def test_forking_does_not_change_output(tmp_path, monkeypatch, child_pids, seed):
    repo = make_random_repository(tmp_path / "repo", seed)
    run_git(repo, "-c pack.threads=1 repack -qadf")
    repo_copy = shutil.copytree(repo, tmp_path / "copy")
    with monkeypatch.context() as single_core_patch:
        single_core_patch.setattr(process_pool, "get_core_count", lambda: 1)
        seal_in_place(repo)
    monkeypatch.setattr(reachability, "_MIN_TREES_PER_WORKER", 1)
    monkeypatch.setattr(pack_writer, "_MIN_ORPHANS_PER_WORKER", 1)
    seal_in_place(repo_copy)
    assert len(child_pids) > 2
    assert snapshot_directory(repo_copy) == snapshot_directory(repo)


def test_parent_redoes_work_of_crashed_child(child_pids):
    parent_pid = os.getpid()
    results = fork_map.map_in_forks(
        lambda batch_items: list(batch_items) if os.getpid() == parent_pid else os._exit(1),
        range(6),
        1,
    )
    assert (results, len(child_pids)) == ([[0, 1], [2, 3], [4, 5]], 2)


def test_parent_does_work_if_fork_fails(child_pids, monkeypatch):
    def fail_fork():
        raise OSError(errno.EAGAIN, "too many processes")

    monkeypatch.setattr(os, "fork", fail_fork)
    assert fork_map.map_in_forks(sum, range(6), 1) == [1, 5, 9]


def test_no_child_is_forked_if_sigchld_is_ignored(child_pids):
    previous_handler = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert (fork_map.map_in_forks(sum, range(6), 1), child_pids) == ([15], [])
    finally:
        signal.signal(signal.SIGCHLD, previous_handler)
