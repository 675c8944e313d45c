"""Tests of adding a frozen task's source, or its checkout, a second time."""

import shutil

import pytest

from forgestore import Store
from forgestore.operations.ingest import package_reader
from tests.helpers.common import make_task
from tests.operations.ingest.support import (
    COMPOSE_PATH,
    DOCKERFILE_PATH,
    get_state_and_image,
    make_image_config_files,
    read_task_config,
    store_image,
    write_image_archive,
)
from tests.task.support import checkout_tasks, create_symlinks

COMPOSE_WITH_BUILD = "services:\n  main:\n    build:\n      context: .\n      args: {V: one}\n"


@pytest.fixture(autouse=True, params=["cold", "warm"])
def _stat_cache(request, monkeypatch):
    """Disable or enable the stat cache, which skips files newer than the timestamp resolution."""
    monkeypatch.setattr(
        package_reader, "_TIMESTAMP_RESOLUTION_NS", 10**18 if request.param == "cold" else 0
    )


@pytest.fixture(params=["source", "checkout"])
def get_package(request, store):
    return lambda task: task if request.param == "source" else checkout_tasks(store) / task.name


@pytest.fixture
def package_directory(store, tmp_path, app_image, get_package):
    """A task that was added with the image app:1, and then added a second time."""
    source = make_task(
        tmp_path / "t", {COMPOSE_PATH: COMPOSE_WITH_BUILD, "environment/data": "one"}
    )
    store.add(source, image=app_image)
    store.add(directory := get_package(source))
    return directory


def test_unchanged_task_creates_no_revision(store, package_directory, app_image):
    assert store.add(package_directory).unchanged == 1
    assert store.add(package_directory, image=app_image).unchanged == 1
    assert (get_state_and_image(store), len(store.log())) == (("frozen", app_image), 2)


@pytest.mark.parametrize("path", ["instruction.md", "tests/test.sh", "task.toml", COMPOSE_PATH])
def test_edit_outside_build_inputs_keeps_image(store, package_directory, app_image, path):
    (package_directory / path).write_text((package_directory / path).read_text() + "# more\n")
    assert store.add(package_directory).replaced == 1
    assert get_state_and_image(store) == ("frozen", app_image)
    assert b"# more" in store.cat("t", path)


@pytest.mark.parametrize(
    "change",
    [
        lambda directory: (directory / DOCKERFILE_PATH).write_text("FROM other\n"),
        lambda directory: (directory / "environment/new").write_text(""),
        lambda directory: (directory / "environment/data").unlink(),
        lambda directory: (directory / "environment/data").chmod(0o755),
    ],
    ids=["dockerfile", "new file", "deleted file", "mode"],
)
def test_changed_build_inputs_unfreeze_task_and_restore_its_build_config(
    store, package_directory, change
):
    change(package_directory)
    assert "build inputs changed" in str(store.add(package_directory).notes)
    assert get_state_and_image(store) == ("unbuilt", None)
    assert "docker_image" not in read_task_config(store).get("environment", {})
    compose = store.cat("t", COMPOSE_PATH)
    assert (b"V: one" in compose, b"image" in compose, b"never" in compose) == (True, False, False)


def test_unfrozen_task_remains_unbuilt_when_added_again(store, package_directory):
    (package_directory / DOCKERFILE_PATH).write_text("FROM other\n")
    store.add(package_directory)
    assert store.add(package_directory).unchanged == 1
    assert get_state_and_image(store) == ("unbuilt", None)


def test_changed_build_argument_unfreezes_task(store, package_directory):
    (package_directory / COMPOSE_PATH).write_text(COMPOSE_WITH_BUILD.replace("one", "two"))
    store.add(package_directory)
    assert get_state_and_image(store) == ("unbuilt", None)


def test_explicit_image_is_recorded_with_new_build_inputs(store, tmp_path, app_image):
    for value in ("one", "two"):
        task = make_task(tmp_path / "t", {COMPOSE_PATH: COMPOSE_WITH_BUILD.replace("one", value)})
        store.add(task, image=app_image)
    store.add(task)
    assert get_state_and_image(store) == ("frozen", app_image)


def test_second_explicit_image_replaces_first_and_is_retained(store, tmp_path, app_image, db_image):
    store.add(directory := make_task(tmp_path / "t"), image=app_image)
    assert store.add(directory, image=db_image).replaced == 1
    assert (store.add(directory).unchanged, get_state_and_image(store)) == (1, ("frozen", db_image))


def test_explicit_image_is_retained_when_its_tag_moves(store, package_directory, app_image):
    store_image(store, "newer", "app:1")
    assert store.add(package_directory).unchanged == 1
    assert get_state_and_image(store) == ("frozen", app_image)


def test_source_follows_moved_tag_but_checkout_does_not(store, tmp_path, app_image, get_package):
    source = make_task(tmp_path / "t", make_image_config_files("app:1"))
    store.add(source)
    store.add(directory := get_package(source))
    newer_image = store_image(store, "newer", "app:1")
    store.add(directory)
    expected_image = newer_image if directory == source else app_image
    assert get_state_and_image(store) == ("frozen", expected_image)


def test_unbuilt_task_freezes_once_its_image_is_stored(store, tmp_path):
    store.add(task := make_task(tmp_path / "t", make_image_config_files("app:1")))
    image = store_image(store, "app", "app:1")
    assert get_state_and_image(store) == ("unbuilt", None)
    assert (store.add(task).replaced, get_state_and_image(store)) == (1, ("frozen", image))


def test_symlinked_compose_file_is_not_a_changed_input(store, tmp_path, app_image, get_package):
    task = create_symlinks(
        make_task(tmp_path / "t", {"environment/c.yaml": COMPOSE_WITH_BUILD}),
        {COMPOSE_PATH: "c.yaml"},
    )
    store.add(task, image=app_image)
    assert store.add(get_package(task)).unchanged == 1
    assert get_state_and_image(store) == ("frozen", app_image)


def test_retired_task_remains_retired_until_its_files_change(store, package_directory, app_image):
    store.retire("t", note="flaky")
    assert (
        store.add(package_directory).still_retired
        == store.add(package_directory, image=app_image).still_retired
        == ["t"]
    )
    (package_directory / "instruction.md").write_text("Anew.\n")
    assert store.add(package_directory).added == 1
    assert get_state_and_image(store) == ("frozen", app_image)


def test_only_explicit_image_restores_retired_unbuilt_task(store, tmp_path):
    store.add(task := make_task(tmp_path / "t", make_image_config_files("app:1")))
    store.retire("t", note="flaky")
    image = store_image(store, "app", "app:1")
    assert store.add(task).still_retired == ["t"]
    assert store.add(task, image=image).added == 1
    assert get_state_and_image(store) == ("frozen", image)


def test_clone_retains_build_inputs(store, package_directory, tmp_path, app_image):
    store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    assert clone.add(package_directory).unchanged == 1
    assert get_state_and_image(clone) == ("frozen", app_image)


def test_checkout_has_same_digest_in_other_store_with_the_image(store, tmp_path, app_image):
    store.add(make_task(tmp_path / "t", {COMPOSE_PATH: COMPOSE_WITH_BUILD}), image=app_image)
    directory = shutil.copytree(checkout_tasks(store) / "t", tmp_path / "far/t")
    other_store = Store.init(tmp_path / "other")
    other_store.add(directory)
    assert get_state_and_image(other_store) == ("unbuilt", None)
    other_store.image_add(write_image_archive(tmp_path, "app")[0])
    other_store.add(directory)
    assert get_state_and_image(other_store) == ("frozen", app_image)
    assert other_store.pin("v1").digest == store.pin("v1").digest
