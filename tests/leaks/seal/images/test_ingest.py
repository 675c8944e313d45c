"""Test that images are sealed when they are added to a store."""

import pytest

from forgestore import ForgestoreError, Store, UsageError
from forgestore.storage.backend import LocalBackend
from forgestore.storage.content.reader import ContentReader
from tests.helpers.common import make_task, snapshot_directory
from tests.helpers.images import make_image
from tests.image.archive_formats import save_and_read_image
from tests.leaks.seal.images.support import BASE_LAYER, unpack_layers
from tests.leaks.seal.repository_builder import run_git
from tests.operations.ingest.support import make_image_config_files


@pytest.fixture(params=["in process", "in workers"])
def execution_mode(request):
    if request.param == "in workers":
        request.getfixturevalue("forced_process_pool")


@pytest.fixture
def archive(tmp_path):
    return tmp_path / "app.tar"


@pytest.fixture(autouse=True)
def source_id(project, archive):
    return make_image(archive, [BASE_LAYER, project.layer], ["app:1"], WorkingDir="/repo")


def make_task_with_mode(tmp_path, name, mode="history", test_command="true", image=None):
    toml = make_image_config_files(image)["task.toml"] if image else ""
    toml += f'[metadata.forgestore]\nseal = "{mode}"\n' if mode else ""
    files = {
        "task.toml": toml or 'version = "1.0"\n',
        "tests/test.sh": f"#!/bin/sh\n{test_command}\n",
    }
    return make_task(tmp_path / "tasks" / name, files)


def read_all_contents(directory):
    """Yield the bytes of each file in a store or remote, and of each object in its packs."""
    yield from (path.read_bytes() for path in directory.rglob("*") if path.is_file())
    content = ContentReader(LocalBackend(directory), None)
    for frame in {frame for _, frame in content.index}:
        [pack] = directory.glob(f"packs/{frame.pack}*.pack")
        frame_data = pack.read_bytes()[frame.offset :][: frame.length]
        objects, _ = content.decode_frame(frame, frame_data)
        yield from (
            bytes(stored_object)
            for stored_object in objects
            if isinstance(stored_object, memoryview)
        )


def count_image_commits(store, image, output_directory):
    repo = unpack_layers(save_and_read_image(store, image)[1], output_directory) / "repo"
    return int(run_git(repo, "rev-list --all --count")) if (repo / ".git").exists() else 0


def count_commits_by_task(store, tmp_path):
    return {
        task.task_id: count_image_commits(store, task.env_id, tmp_path / task.task_id)
        for task in store.ls()
    }


def test_image_is_sealed_by_default(store, project, archive, source_id, tmp_path, execution_mode):
    add_result = store.image_add(archive)
    [image] = add_result.images
    assert image.source_id == source_id != image.id
    assert {store.image_view(name).image.id for name in ("app:1", source_id)} == {image.id}
    assert count_image_commits(store, image.id, tmp_path / "x") == 3
    assert store.image_add(archive).revision == add_result.revision
    store.push(tmp_path / "remote")
    for directory in store.path, tmp_path / "remote":
        assert any(b"def times_7" in content for content in read_all_contents(directory))
        assert project.find_leaked_markers(*read_all_contents(directory)) == set()
    assert store.verify().ok


def test_off_mode_stores_image_unchanged(store, project, archive, source_id):
    assert [image.id for image in store.image_add(archive, seal="off").images] == [source_id]
    assert project.find_leaked_markers(*read_all_contents(store.path))
    with pytest.raises(UsageError, match="squash"):
        store.image_add(archive, seal="sqash")


def test_adding_saved_sealed_image_keeps_its_id(store, archive, source_id, tmp_path):
    add_result = store.image_add(archive)
    store.image_save("app:1", tmp_path / "saved.tar")
    second_add_result = store.image_add(tmp_path / "saved.tar")
    assert len(store.image_ls()) == 1
    readded_ids = [(image.id, image.source_id) for image in second_add_result.images]
    assert readded_ids == [(add_result.images[0].id, source_id)]


@pytest.mark.parametrize("ingest_path", ["archive", "stored", "named"])
def test_each_task_gets_its_own_mode(
    store, project, archive, source_id, tmp_path, ingest_path, execution_mode
):
    for mode in "history", "squash", "remove", None:
        make_task_with_mode(
            tmp_path, mode or "unset", mode, image="app:1" if ingest_path == "named" else None
        )
    if ingest_path != "archive":
        store.image_add(archive)
    image = {"archive": archive, "stored": "app:1", "named": None}[ingest_path]
    add_result = store.add(tmp_path / "tasks", image=image, seal="squash")
    commit_counts = count_commits_by_task(store, tmp_path)
    assert commit_counts == {"history": 3, "squash": 1, "remove": 0, "unset": 1}
    assert [image.source_id for image in store.image_ls()] == [source_id] * 3
    assert store.image_view("app:1").image.id == store.ls()[0].env_id
    store.push(tmp_path / "remote")
    leaked_markers = project.find_leaked_markers(
        *read_all_contents(store.path), *read_all_contents(tmp_path / "remote")
    )
    assert leaked_markers == set()

    store.checkout("main", tmp_path / "out")
    assert store.add(tmp_path / "tasks", image=image, seal="squash").revision == add_result.revision
    assert store.add(tmp_path / "tasks", seal="squash").revision == add_result.revision
    assert store.add(tmp_path / "out/tasks", seal="squash").revision == add_result.revision
    assert store.verify().ok


@pytest.mark.parametrize("modes", [("squash", "remove"), ("remove", "squash")])
def test_tag_resolves_to_image_with_most_history(store, archive, tmp_path, modes):
    for name, mode in zip("ab", modes, strict=True):
        make_task_with_mode(tmp_path, name, mode)
    store.add(tmp_path / "tasks", image=archive)
    assert count_image_commits(store, "app:1", tmp_path / "x") == 1


def test_task_keeps_history_after_another_is_squashed(store, archive, tmp_path):
    store.add(make_task_with_mode(tmp_path, "a", image="app:1"), image=archive)
    store.add(make_task_with_mode(tmp_path, "b", "squash"), image=archive)
    store.add(tmp_path / "tasks/a")
    assert count_commits_by_task(store, tmp_path) == {"a": 3, "b": 1}


def test_squashed_task_does_not_move_tag_from_history_image(store, archive, tmp_path):
    store.image_add(archive)
    store.add(make_task_with_mode(tmp_path, "a", "squash"), image=archive)
    store.add(make_task_with_mode(tmp_path, "b", "history", image="app:1"))
    assert count_commits_by_task(store, tmp_path) == {"a": 1, "b": 3}


def test_adding_task_seals_image_stored_unsealed(store, archive, tmp_path):
    store.image_add(archive, seal="off")
    make_task_with_mode(tmp_path, "a", image="app:1")
    make_task_with_mode(tmp_path, "b", "off", image="app:1")
    store.add(tmp_path / "tasks")
    assert count_commits_by_task(store, tmp_path) == {"a": 3, "b": 5}


def test_dry_run_reports_image_and_stores_nothing(store, archive, tmp_path, execution_mode):
    initial_snapshot = [snapshot_directory(store.path / name) for name in ("packs", "git")]
    dry_run_result = store.add(make_task_with_mode(tmp_path, "a"), image=archive, dry_run=True)
    final_snapshot = [snapshot_directory(store.path / name) for name in ("packs", "git")]
    assert final_snapshot == initial_snapshot
    assert dry_run_result.added == 1
    assert dry_run_result.image == store.add(tmp_path / "tasks", image=archive).image


@pytest.mark.parametrize("is_stored", [False, True])
def test_task_broken_by_seal_is_refused(
    store, project, archive, tmp_path, is_stored, execution_mode
):
    image = store.image_add(archive).images[0].id if is_stored else archive
    make_task_with_mode(tmp_path, "good", test_command=f"git checkout {project.base} -- tests")
    make_task_with_mode(tmp_path, "bad", test_command=f"git checkout {project.fix} -- tests")
    pattern = r"bad/tests/test\.sh:2: needs the object"
    with pytest.raises(ForgestoreError, match=pattern) as exc_info:
        store.add(tmp_path / "tasks", image=image)
    assert "[metadata.forgestore]" in exc_info.value.hint
    assert (store.ls(), len(store.image_ls())) == ([], is_stored)
    add_result = store.add(tmp_path / "tasks", image=image, skip_invalid=True)
    assert ([task.task_id for task in store.ls()], len(add_result.skipped)) == (["good"], 1)
    assert project.find_leaked_markers(*read_all_contents(store.path)) <= {project.fix.encode()}


def test_clone_fetches_image_to_seal(store, archive, tmp_path, execution_mode):
    store.image_add(archive)
    store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    make_task_with_mode(tmp_path, "a", "squash", image="app:1")
    assert clone.add(tmp_path / "tasks", dry_run=True).added == 1
    clone.add(tmp_path / "tasks")
    clone.push()
    second_clone = Store.clone(tmp_path / "remote", tmp_path / "c")
    assert count_commits_by_task(second_clone, tmp_path) == {"a": 1}


@pytest.mark.parametrize("setting", ['seal = "sqash"', "seal = false", 'seel = "off"'])
def test_invalid_seal_setting_is_refused(store, archive, tmp_path, setting):
    directory = make_task(tmp_path / "a", {"task.toml": f"[metadata.forgestore]\n{setting}\n"})
    with pytest.raises(ForgestoreError, match=r"metadata\.forgestore"):
        store.add(directory, image=archive)
