"""Tests of what a checkout writes, and which directories it may replace."""

import json
import os
import stat
import subprocess

import pytest

from forgestore import ForgestoreError, NotFoundError, Store, checkout_from, verify_folder
from tests.helpers.common import make_task, run_cli, snapshot_directory

ROOT_ENTRIES = ["MANIFEST.jsonl", "SHA256SUMS", "bench.json", "tasks"]


def read_bench_manifest(directory):
    return json.loads((directory / "bench.json").read_text())


def test_checkout_writes_tasks_and_three_manifest_files(store, pool, output_directory):
    result = store.checkout("v1", output_directory)
    [bench] = store.benches()
    assert sorted(os.listdir(output_directory)) == ROOT_ENTRIES
    assert os.listdir(output_directory.parent) == ["out"]
    assert snapshot_directory(output_directory / "tasks") == snapshot_directory(pool)
    assert (result.revision, result.tasks, result.digest) == (bench.revision, 3, bench.digest)
    expected_fields = {"name": "v1", "digest": bench.digest, "tasks": 3}
    assert read_bench_manifest(output_directory).items() >= expected_fields.items()
    rows = map(json.loads, (output_directory / "MANIFEST.jsonl").read_text().splitlines())
    assert [(row["task_id"], row["digest"]) for row in rows] == [
        (task.task_id, task.digest) for task in store.ls()
    ]


def test_sha256sum_verifies_every_file(store, pool, output_directory):
    store.add(make_task(pool / "odd id\\", {"new\nline": "x", " *star": "y", "cr\r": "z"}))
    store.checkout("main", output_directory)
    process = subprocess.run(
        ["sha256sum", "--strict", "-c", "SHA256SUMS"], cwd=output_directory, stdout=subprocess.PIPE
    )
    file_kinds = [
        kind
        for kind, _ in snapshot_directory(output_directory).values()
        if kind in ("file", "exec")
    ]
    assert (process.returncode, process.stdout.count(b": OK\n")) == (0, len(file_kinds) - 1)


@pytest.mark.parametrize("umask", [0o000, 0o027, 0o077])
def test_checkout_modes_ignore_umask(store, output_directory, umask):
    run_cli("--store", store.path, "checkout", "v1", output_directory, umask=umask)
    for path in [output_directory, *output_directory.rglob("*")]:
        expected_mode = 0o755 if path.is_dir() or path.suffix == ".sh" else 0o644
        assert stat.S_IMODE(path.stat().st_mode) == expected_mode, path


def test_checkout_is_identical_from_every_store(store, output_directory, tmp_path, request):
    store.checkout("v1", output_directory)
    store.retire("beta", note="later")
    store.push(tmp_path / "remote")
    checkout_from(tmp_path / "remote", "v1", tmp_path / "cached")
    request.getfixturevalue("forced_process_pool")
    Store.clone(tmp_path / "remote", tmp_path / "clone").checkout("v1", tmp_path / "cloned")
    assert (
        snapshot_directory(output_directory)
        == snapshot_directory(tmp_path / "cached")
        == snapshot_directory(tmp_path / "cloned")
    )


def test_checkout_updates_unmodified_checkout(store, pool, output_directory, tmp_path):
    store.checkout("v1", output_directory)
    store.add(make_task(pool / "beta", {"new": "file"}))
    store.retire("alpha", note="easy")
    store.checkout("main", output_directory)
    store.checkout("main", tmp_path / "fresh")
    assert snapshot_directory(output_directory) == snapshot_directory(tmp_path / "fresh")
    assert os.listdir(output_directory.parent) == ["out"]


def test_checkout_does_not_rewrite_current_checkout(store, output_directory):
    store.checkout("v1", output_directory)
    initial_inode = (output_directory / "tasks").stat().st_ino
    assert store.checkout("v1", output_directory).tasks == 3
    assert (output_directory / "tasks").stat().st_ino == initial_inode


@pytest.mark.parametrize("ref", ["v1", "main"])
@pytest.mark.parametrize(
    "path", ["notes", "tasks/notes", "tasks/beta/task.toml", "tasks/beta/.git/HEAD", "bench.json"]
)
def test_checkout_rejects_and_preserves_modified_checkout(store, output_directory, ref, path):
    store.checkout("v1", output_directory)
    (output_directory / path).parent.mkdir(exist_ok=True)
    (output_directory / path).write_text("my work")
    initial_snapshot = snapshot_directory(output_directory.parent)
    with pytest.raises(ForgestoreError, match="was modified"):
        store.checkout(ref, output_directory)
    assert snapshot_directory(output_directory.parent) == initial_snapshot


@pytest.mark.parametrize("path", ["out", "out/.hidden", "out/tasks/mine", "out/bench.json"])
def test_checkout_rejects_and_preserves_unrelated_files(store, output_directory, path):
    (output_directory.parent / path).parent.mkdir(parents=True)
    (output_directory.parent / path).write_text("{}")
    initial_snapshot = snapshot_directory(output_directory.parent)
    with pytest.raises(ForgestoreError):
        store.checkout("v1", output_directory)
    assert snapshot_directory(output_directory.parent) == initial_snapshot


def test_checkout_follows_symlink_to_empty_directory_and_keeps_its_mode(
    store, output_directory, tmp_path
):
    output_directory.mkdir(0o700, parents=True)
    (tmp_path / "link").symlink_to(output_directory)
    store.checkout("v1", tmp_path / "link")
    assert sorted(os.listdir(output_directory)) == ROOT_ENTRIES
    assert stat.S_IMODE(output_directory.stat().st_mode) == 0o700


def test_checkout_updates_working_directory_in_place(store, output_directory, monkeypatch):
    output_directory.mkdir(parents=True)
    monkeypatch.chdir(output_directory)
    store.checkout("v1", ".")
    store.checkout("v1", ".", tasks="beta")
    assert (sorted(os.listdir(".")), os.listdir("tasks")) == (ROOT_ENTRIES, ["beta"])


def test_partial_checkout_verifies_without_bench_name_or_digest(store, output_directory):
    result = store.checkout("v1", output_directory, tasks=["gamma", "beta", "gamma"])
    assert (result.tasks, sorted(os.listdir(output_directory / "tasks"))) == (2, ["beta", "gamma"])
    assert read_bench_manifest(output_directory)["name"] is None
    assert result.digest != store.benches()[0].digest
    assert verify_folder(output_directory).ok


@pytest.mark.parametrize(("ref", "tasks"), [("v2", None), ("v1", ["beta", "delta"])])
def test_checkout_of_unknown_ref_or_task_writes_nothing(store, pool, output_directory, ref, tasks):
    store.add(make_task(pool / "delta"))
    with pytest.raises(NotFoundError):
        store.checkout(ref, output_directory, tasks=tasks)
    assert not output_directory.parent.exists()
