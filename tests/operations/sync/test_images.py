"""Tests of images in push, pull, merge, gc and verify."""

import random
import shutil

import pytest

from forgestore import ConflictError, DamageError, Store
from tests.helpers.common import make_tar, make_task
from tests.helpers.images import make_image
from tests.operations.ingest.support import DOCKERFILE_PATH, make_image_config_files, store_image

FILE_SIZE = 100_000


def make_random_bytes(seed):
    return random.Random(seed).randbytes(FILE_SIZE)


def add_image(store, name, *files):
    """Store the image NAME:1, with a random file for `name` and for each of `files`."""
    path = store.path.parent / f"{name}.tar"
    layer = make_tar({file_name: make_random_bytes(file_name) for file_name in (name, *files)})
    image_id = make_image(path, [layer], [f"{name}:1"])
    store.image_add(path)
    return image_id


def read_saved_archive(store, image_id):
    store.image_save(image_id, path := store.path.parent / "saved.tar")
    return path.read_bytes()


def get_image_ids_by_tag(store):
    return {tag: listed_image.id for listed_image in store.image_ls() for tag in listed_image.tags}


@pytest.fixture
def image_ids(store, tmp_path):
    """Pushed images by name. The bench v1 runs `app` and builds on `base`. No task uses `spare`."""
    ids_by_name = {name: add_image(store, name) for name in ("app", "base", "other", "spare")}
    make_task(tmp_path / "pool/runs", make_image_config_files("app:1"))
    make_task(tmp_path / "pool/builds", {DOCKERFILE_PATH: "FROM base:1\n"})
    make_task(tmp_path / "pool/outside", make_image_config_files("other:1"))
    store.add(tmp_path / "pool")
    store.pin("v1", ["runs", "builds"])
    store.remote_add("origin", tmp_path / "remote")
    store.push()
    return ids_by_name


@pytest.fixture
def clone(image_ids, tmp_path):
    return Store.clone(tmp_path / "remote", tmp_path / "clone")


def test_pull_everything_fetches_every_image(store, clone, image_ids, tmp_path):
    clone.pull(everything=True)
    shutil.rmtree(tmp_path / "remote")
    assert (clone.image_ls(), clone.ls()) == (store.image_ls(), store.ls())
    assert all(
        read_saved_archive(clone, image_id) == read_saved_archive(store, image_id)
        for image_id in image_ids.values()
    )


def test_clone_lists_unfetched_images_and_verifies(store, clone):
    result = clone.verify()
    assert (result.ok, result.images, result.absent) == (True, 0, 3 + 4)
    assert get_image_ids_by_tag(clone) == get_image_ids_by_tag(store)
    assert clone.gc().dropped == 0


def test_pull_of_bench_fetches_only_its_images_and_bases(store, clone, image_ids, tmp_path):
    assert 2 * FILE_SIZE < clone.pull(benches="v1").bytes < 2.5 * FILE_SIZE
    shutil.rmtree(tmp_path / "remote")
    assert clone.verify().images == 2
    assert all(
        read_saved_archive(clone, name) == read_saved_archive(store, name)
        for name in ("app:1", "base:1")
    )


def test_checkout_without_load_fetches_no_image(clone, tmp_path):
    clone.checkout("v1", tmp_path / "out")
    assert clone.verify().images == 0


def test_image_save_in_clone_fetches_only_that_image(store, clone):
    assert read_saved_archive(clone, "spare:1") == read_saved_archive(store, "spare:1")
    assert clone.verify().images == 1


def test_similar_image_transfers_only_new_files(store, clone):
    clone.pull(everything=True)
    add_image(store, "similar", "app", "base", "other")
    assert FILE_SIZE < store.push().bytes < 1.2 * FILE_SIZE
    assert FILE_SIZE < clone.pull(everything=True).bytes < 1.2 * FILE_SIZE
    assert read_saved_archive(clone, "similar:1") == read_saved_archive(store, "similar:1")


def test_clone_pushes_task_on_unfetched_image(store, clone, image_ids, tmp_path):
    clone.add(make_task(tmp_path / "new"), image="spare:1")
    assert clone.push().bytes < FILE_SIZE / 10
    store.pull(everything=True)
    assert store.show("new").env_id == image_ids["spare"]


def test_gc_keeps_images_without_task_or_tag(store):
    first_image = add_image(store, "app")
    initial_archive = read_saved_archive(store, first_image)
    add_image(store, "app", "more")
    assert store.gc().dropped == 0
    assert (read_saved_archive(store, first_image), store.verify().images) == (initial_archive, 2)


def test_gc_drops_image_of_rejected_pull(store, clone):
    add_image(store, "app", "theirs")
    store.push()
    local_image_id = add_image(clone, "app", "ours")
    with pytest.raises(ConflictError):
        clone.pull(everything=True)
    assert 0.9 * FILE_SIZE < clone.gc().freed < 1.2 * FILE_SIZE
    assert clone.verify().ok
    assert read_saved_archive(clone, "app:1") == read_saved_archive(clone, local_image_id)


def test_merge_combines_images_and_accepts_tag_moved_on_one_side(store, clone):
    expected = get_image_ids_by_tag(store)
    for side, name in [(store, "theirs"), (store, "app"), (clone, "ours"), (clone, "base")]:
        expected[f"{name}:1"] = store_image(side, name, f"{name}:1")
    for side in (store, clone):
        expected["both:1"] = store_image(side, "both", "both:1")
    store.push()
    assert clone.pull().merged
    clone.push()
    store.pull(everything=True)
    assert get_image_ids_by_tag(store) == get_image_ids_by_tag(clone) == expected
    assert (store.verify().ok, store.verify().images) == (True, 9)


@pytest.mark.parametrize("prefer", ["ours", "theirs"])
def test_tag_moved_on_both_sides_is_conflict(store, clone, image_ids, prefer):
    images_by_side = {
        "theirs": store_image(store, "theirs", "app:1"),
        "ours": store_image(clone, "ours", "app:1"),
    }
    store.push()
    with pytest.raises(ConflictError) as exc_info:
        clone.pull()
    assert [problem.path for problem in exc_info.value.problems] == ["app:1"]
    clone.pull(prefer=prefer)
    assert get_image_ids_by_tag(clone)["app:1"] == images_by_side[prefer]
    assert {listed_image.id for listed_image in clone.image_ls()} >= set(images_by_side.values())
    assert clone.show("runs").env_id == image_ids["app"]


def test_task_frozen_onto_different_images_is_conflict(store, clone, tmp_path):
    store.add(tmp_path / "pool/builds", image="app:1")
    store.push()
    clone.add(tmp_path / "pool/builds", image="spare:1")
    with pytest.raises(ConflictError, match="builds"):
        clone.pull()


def corrupt_image_file(directory, name):
    """Flip a bit of the random file `name`, which its pack stores uncompressed."""
    chunk = make_random_bytes(name)[FILE_SIZE // 2 :][:16]
    [pack] = [path for path in directory.glob("packs/*.pack") if chunk in path.read_bytes()]
    pack.chmod(0o644)
    pack.write_bytes(pack.read_bytes().replace(chunk, bytes([chunk[0] ^ 1]) + chunk[1:]))


def get_affected_ids(problems):
    image_ids = {image_id for problem in problems for image_id in problem.images}
    task_ids = {task_id for problem in problems for task_id in problem.tasks}
    return image_ids, task_ids


@pytest.mark.parametrize("name", ["app", "base", "spare"])
def test_corrupt_layer_reports_corrupt_images_and_their_tasks(store, image_ids, tmp_path, name):
    """Check that `verify` reports exactly the unreadable images and their tasks.

    An entire frame is corrupt, and other images may share objects in it.
    """
    corrupt_image_file(store.path, name)
    corrupt_images = set()
    for image_id in image_ids.values():
        try:
            store.image_save(image_id, tmp_path / image_id)
        except DamageError:
            corrupt_images.add(image_id)
            assert not (tmp_path / image_id).exists()
    assert image_ids[name] in corrupt_images
    affected_tasks = {task.task_id for task in store.ls() if task.env_id in corrupt_images}
    assert get_affected_ids(store.verify().problems) == (corrupt_images, affected_tasks)


def test_corruption_reports_retired_task_that_a_bench_contains(store, image_ids):
    store.retire("runs", note="flaky")
    corrupt_image_file(store.path, "app")
    assert "runs" in get_affected_ids(store.verify().problems)[1]


def test_corrupt_remote_layer_fails_pull_of_its_bench(clone, image_ids, tmp_path):
    corrupt_image_file(tmp_path / "remote", "app")
    with pytest.raises(DamageError) as exc_info:
        clone.pull(benches="v1")
    affected_images, affected_tasks = get_affected_ids(exc_info.value.problems)
    assert image_ids["app"] in affected_images
    assert "runs" in affected_tasks
    assert clone.verify().ok
