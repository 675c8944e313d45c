"""Tests of which image a newly added task is frozen onto, and which files that changes."""

import hashlib

import pytest

from forgestore import ForgestoreError, verify_folder
from tests.helpers.common import make_tar, make_task, snapshot_directory
from tests.helpers.images import make_docker_archive_files
from tests.operations.ingest.support import (
    COMPOSE_PATH,
    DOCKERFILE_PATH,
    format_frozen_name,
    get_state_and_image,
    make_image_config_files,
    read_task_config,
    store_image,
    write_image_archive,
)
from tests.task.support import checkout_tasks, run_sha256sum_check


@pytest.mark.parametrize("reference_kind", ["archive", "tag", "id", "prefix", "frozen name"])
def test_explicit_image_freezes_all_tasks_in_one_revision(store, pool, tmp_path, reference_kind):
    path, image_id = write_image_archive(tmp_path, "app", "app:1")
    references = {
        "tag": "app:1",
        "id": image_id,
        "prefix": image_id[7:15],
        "frozen name": format_frozen_name(image_id),
    }
    if reference_kind in references:
        store.image_add(path)
    revision_count = len(store.log())
    result = store.add(pool, image=references.get(reference_kind, path))
    assert (result.added, result.image, len(store.log())) == (3, image_id, revision_count + 1)
    assert {(task.state, task.env_id) for task in store.ls()} == {("frozen", image_id)}
    assert read_task_config(store, "beta")["environment"] == {
        "docker_image": format_frozen_name(image_id)
    }
    images = [(image.id, image.tags, image.tasks) for image in store.image_ls()]
    assert images == [(image_id, ["app:1"], 3)]


@pytest.mark.parametrize(
    ("tag", "reference"),
    [
        ("app:latest", "app"),
        ("app:1", "library/app:1"),
        ("app:1", "docker.io/app:1"),
        ("app:1", "index.docker.io/library/app:1"),
        ("docker.io/library/app:1", "app:1"),
        ("org/app:V1.0_x", "docker.io/org/app:V1.0_x"),
        ("localhost:5000/app:latest", "localhost:5000/app"),
        ("app:1", "{id}"),
        ("app:1", "app:1@{id}"),
        ("app:1", "{frozen}"),
    ],
)
def test_stored_docker_image_freezes_task(store, tmp_path, tag, reference):
    image_id = store_image(store, "app", tag)
    reference = reference.format(id=image_id, frozen=format_frozen_name(image_id))
    store.add(make_task(tmp_path / "t", make_image_config_files(reference)))
    assert get_state_and_image(store) == ("frozen", image_id)
    assert read_task_config(store)["environment"]["docker_image"] == format_frozen_name(image_id)


@pytest.mark.parametrize(
    "reference",
    ["app", "app:2", "org/app:1", "ghcr.io/app:1", "app:1@sha256:" + "0" * 64, "{start}"],
)
def test_task_with_unknown_image_remains_unbuilt_and_unchanged(
    store, tmp_path, app_image, reference
):
    task = make_task(
        tmp_path / "t", make_image_config_files(reference.format(start=app_image[7:19]))
    )
    store.add(task)
    assert get_state_and_image(store) == ("unbuilt", None)
    assert snapshot_directory(checkout_tasks(store) / "t") == snapshot_directory(task)


def test_freezing_changes_three_files_in_stored_copy_only(store, tmp_path):
    task = make_task(tmp_path / "t", {COMPOSE_PATH: "services:\n  main:\n    build: .\n"})
    files = {path: data for path, (_, data) in snapshot_directory(task).items() if data}
    lines = [f"{hashlib.sha256(data).hexdigest()}  {path}\n" for path, data in files.items()]
    (task / "SHA256SUMS").write_text("".join(lines))
    path, _ = write_image_archive(tmp_path, "app")
    source_snapshot = snapshot_directory(task)
    archive_data = path.read_bytes()
    store.add(task, image=path)
    stored_copy = checkout_tasks(store) / "t"
    changed_paths = {
        name for name, _ in snapshot_directory(stored_copy).items() ^ source_snapshot.items()
    }
    assert changed_paths == {"task.toml", COMPOSE_PATH, "SHA256SUMS"}
    assert (snapshot_directory(task), path.read_bytes()) == (source_snapshot, archive_data)
    run_sha256sum_check(stored_copy)
    assert verify_folder(stored_copy.parent.parent).ok


def test_stale_checksum_of_file_that_freezing_edits_is_rejected(store, tmp_path, app_image):
    task = make_task(tmp_path / "t", {"SHA256SUMS": "0" * 64 + "  task.toml\n"})
    with pytest.raises(ForgestoreError, match="SHA256SUMS"):
        store.add(task, image=app_image)


def test_moved_tag_affects_digests_only_when_task_is_added_again(store, tmp_path, app_image):
    task = make_task(tmp_path / "t", make_image_config_files("app:1"))
    store.add(task)
    first_bench = store.pin("v1")
    initial_snapshot = snapshot_directory(checkout_tasks(store))
    newer_image = store_image(store, "newer", "app:1")
    assert store.pin("same").digest == first_bench.digest
    store.add(task, image="app:1")
    assert store.pin("v2").digest != first_bench.digest
    assert store.ls("v1")[0].digest != store.ls("v2")[0].digest
    assert [get_state_and_image(store, ref)[1] for ref in ("v1", "v2")] == [app_image, newer_image]
    store.checkout("v1", tmp_path / "again")
    assert snapshot_directory(tmp_path / "again/tasks") == initial_snapshot


def test_new_base_image_changes_digests_without_file_changes(store, tmp_path, app_image):
    task = make_task(tmp_path / "t", {DOCKERFILE_PATH: "FROM app:1\n"})
    store.add(task)
    first_bench = store.pin("v1")
    store_image(store, "newer", "app:1")
    store.add(task)
    [old_task] = store.ls("v1")
    [new_task] = store.ls()
    assert (old_task.listing, old_task.env_id) == (new_task.listing, app_image)
    assert old_task.digest != new_task.digest
    assert store.pin("v2").digest != first_bench.digest


@pytest.mark.parametrize(
    "scenario", ["dry run", "bad task", "no task", "truncated", "two images", "unknown"]
)
def test_failed_or_dry_run_add_leaves_store_unchanged(store, pool, tmp_path, db_image, scenario):
    def snapshot_store():
        files = snapshot_directory(store.path)
        return {
            name: files[name] for name in files if not name.startswith("cache") and name != "tmp"
        }

    path, image_id = write_image_archive(tmp_path, "app", "db:1")
    if scenario == "bad task":
        make_task(pool / "beta", {"task.toml": "= broken"})
    elif scenario == "truncated":
        path.write_bytes(path.read_bytes()[:3000])
    elif scenario == "two images":
        first_files, second_files = (
            make_docker_archive_files([make_tar({name: b"x"})]) for name in "ab"
        )
        merged_manifest = (
            first_files["manifest.json"][:-1] + b"," + second_files["manifest.json"][1:]
        )
        path.write_bytes(make_tar(first_files | second_files | {"manifest.json": merged_manifest}))
    initial_snapshot = snapshot_store()
    if scenario == "dry run":
        result = store.add(pool, image=path, dry_run=True)
        assert (result.added, result.image) == (3, image_id)
    else:
        paths = tmp_path / "nowhere" if scenario == "no task" else pool
        with pytest.raises(ForgestoreError):
            store.add(paths, image="db:2" if scenario == "unknown" else path)
    assert snapshot_store() == initial_snapshot


@pytest.mark.parametrize("text", ["services: [", "services: [main]", "services:\n  main: 3\n"])
def test_task_with_invalid_compose_file_remains_unbuilt_and_rejects_image(
    store, tmp_path, app_image, text
):
    task = make_task(tmp_path / "t", make_image_config_files("app:1") | {COMPOSE_PATH: text})
    assert "docker-compose.yaml" in str(store.add(task).notes)
    assert get_state_and_image(store) == ("unbuilt", None)
    with pytest.raises(ForgestoreError, match=r"docker-compose\.yaml"):
        store.add(task, image=app_image)


def test_worker_processes_freeze_tasks(store, pool, tmp_path, forced_process_pool):
    path, image_id = write_image_archive(tmp_path, "app")
    store.add(pool, image=path)
    assert {(task.state, task.env_id) for task in store.ls()} == {("frozen", image_id)}
    assert store.verify().ok
