"""Test that an import always seals its images, and that a round trip is lossless."""

import shutil

import pytest

from forgestore import LeakError, Store
from tests.formats.taskforge import get_task_identities, make_hub_snapshot, read_envelopes
from tests.helpers.common import make_tar, make_task, snapshot_directory
from tests.image.archive_formats import save_and_read_image
from tests.leaks.policy.support import (
    PATCH,
    SOLVED_SOURCE,
    LeakTaskFactory,
    contains_solution,
    make_root_templates,
)
from tests.leaks.seal.images.support import BASE_LAYER, unpack_layers
from tests.operations.ingest.support import (
    COMPOSE_PATH,
    DOCKERFILE_PATH,
    make_image_config_files,
    store_image,
)

SOLUTION_FILES = {"solution/gold.patch": PATCH}


@pytest.fixture(scope="module")
def root_templates(tmp_path_factory):
    return make_root_templates(tmp_path_factory.mktemp("roots"))


@pytest.fixture
def task_factory(root_templates, tmp_path):
    return LeakTaskFactory(root_templates, tmp_path)


def unpack_agent_image(store, directory):
    return unpack_layers(
        save_and_read_image(store, store.ls()[0].env_id)[1], directory / "agent-root"
    )


def import_export(store, directory, **options):
    return store.import_task_forge(
        directory / "tasks", environments=directory / "environments", **options
    )


def test_base_is_sealed_and_still_matches_source_digest(
    store, pool_builder, task_factory, tmp_path
):
    source_id = pool_builder.add_image(
        layers=[BASE_LAYER, task_factory.make_tar("future")], WorkingDir="/repo"
    )
    pool_builder.add_task(
        f"a@{source_id[7:19]}", files=SOLUTION_FILES | {DOCKERFILE_PATH: "FROM other\n"}
    )
    pool_builder.import_into(store)
    image_ids = [(image.id, image.source_id) for image in store.image_ls()]
    assert image_ids == [(store.ls()[0].env_id, source_id)]
    assert store.ls()[0].env_id != source_id
    assert not contains_solution(unpack_agent_image(store, tmp_path) / "repo")
    assert pool_builder.import_into(store).unchanged == 1
    assert store.import_task_forge(pool_builder.tasks).unchanged == 1
    assert len(store.log()) == 1
    pool_builder.import_into(store, seal="off")
    assert store.ls()[0].env_id == source_id and store.verify().ok


def test_reimport_preserves_frozen_and_retired_state(store, pool_builder, task_factory):
    pool_builder.add_image(layers=[BASE_LAYER, task_factory.make_tar("future")], WorkingDir="/repo")
    package = pool_builder.add_task("a")
    pool_builder.add_task("b")
    pool_builder.import_into(store)
    store.add(package, image=task_factory.make_image("nowhere"))
    store.retire(["b"], note="Broken")
    expected = get_task_identities(store)
    result = pool_builder.import_into(store)
    assert result.unchanged == 1
    assert result.still_retired == ["b"]
    assert get_task_identities(store) == expected


def test_git_directory_moved_to_root_home_is_sealed(store, pool_builder, task_factory, tmp_path):
    root = task_factory.copy_root("future")
    (root / "root").mkdir()
    shutil.move(root / "repo/.git", root / "root/.forge-sealed-git")
    pool_builder.add_image(layers=[BASE_LAYER, task_factory.make_tar(root)], WorkingDir="/repo")
    pool_builder.add_task(files=SOLUTION_FILES)
    pool_builder.import_into(store)
    assert not list(unpack_agent_image(store, tmp_path).glob("root/.forge-sealed-git/objects/*"))


def test_pin_rejects_unbuilt_task_whose_base_head_has_solution(store, pool_builder, task_factory):
    pool_builder.add_image(layers=[BASE_LAYER, task_factory.make_tar("head")], WorkingDir="/repo")
    pool_builder.add_task(files=SOLUTION_FILES)
    pool_builder.import_into(store)
    with pytest.raises(LeakError):
        store.pin("bench")


def test_final_image_with_hidden_solution_script_is_rejected(store, pool_builder, task_factory):
    hidden_layer = make_tar(
        {"root/.forge-hidden/setup.sh": f"cat <<END\n{SOLVED_SOURCE}END\n".encode()}
    )
    pool_builder.add_image(
        layers=[BASE_LAYER, task_factory.make_tar("nowhere"), hidden_layer], WorkingDir="/repo"
    )
    pool_builder.add_task(files=SOLUTION_FILES | make_image_config_files("app:1"))
    assert "/root/.forge-hidden/setup.sh" in pool_builder.assert_rejected(
        store, error_type=LeakError
    )
    assert pool_builder.import_into(store, allow_leaks=True).verdicts == {"leak": 1}


def test_exported_images_are_sealed_on_import(store, task_factory, tmp_path):
    sidecar = {COMPOSE_PATH: "services:\n  db:\n    image: app:1\n"}
    store.add(
        task_factory.make_task(files=sidecar),
        image=task_factory.make_image("future"),
        seal="off",
        allow_leaks=True,
    )
    store.export_task_forge(tmp_path / "out")
    new_store = Store.init(tmp_path / "fresh")
    result = import_export(new_store, tmp_path / "out")
    assert "the digest has changed since the export" in result.notes[-1].reason
    assert [task.state for task in new_store.ls()] == ["frozen"] and new_store.verify().ok
    assert store.ls()[0].env_id not in [image.id for image in new_store.image_ls()]
    assert not contains_solution(unpack_agent_image(new_store, tmp_path) / "repo")


def test_round_trip_is_lossless(store, pool_builder, task_factory, tmp_path):
    store.add(make_task(tmp_path / "unbuilt", {DOCKERFILE_PATH: "FROM db:1\n"}, 'shape = "plain"'))
    source_id = pool_builder.add_image(
        layers=[BASE_LAYER, task_factory.make_tar("future")], WorkingDir="/repo"
    )
    pool_builder.add_task(
        f"based #1@{source_id[7:19]}", shape="withheld", judge={"odd": [1.5, None]}
    )
    pool_builder.import_into(store, campaign="first")
    store_image(store, "db", "db:1")
    store_image(store, "tools", "tools:1")
    store.add(make_task(tmp_path / "staged", {DOCKERFILE_PATH: "FROM tools:1 AS t\nFROM db:1\n"}))
    sidecar = {COMPOSE_PATH: "services:\n  db:\n    image: db:1\n"}
    store.add(
        task_factory.make_task("squashed", sidecar),
        image=task_factory.make_image("head"),
        labels={"a": "b"},
    )
    store.add(task_factory.make_task("named", {DOCKERFILE_PATH: None}, image="forge/env:base"))
    store.add(make_task(tmp_path / "unproven"), image=task_factory.make_image("past", tag="past:1"))
    partly_built_files = {
        DOCKERFILE_PATH: None,
        COMPOSE_PATH: "services:\n  db:\n    image: absent:1\n",
    }
    store.add(make_task(tmp_path / "half", partly_built_files), image="tools:1")
    expected = get_task_identities(store)
    revision_count = len(store.log())
    assert sorted(task.state for task in store.ls()) == ["frozen"] * 3 + ["unbuilt"] * 4

    store.export_task_forge(output_directory := tmp_path / "out")
    assert import_export(store, output_directory).unchanged == 7
    assert store.import_task_forge(output_directory / "tasks").unchanged == 7
    assert (get_task_identities(store), len(store.log())) == (expected, revision_count)

    new_store = Store.init(tmp_path / "fresh")
    notes = import_export(new_store, output_directory).notes
    assert [note.reason[:10] for note in notes] == ["is unbuilt"]
    assert import_export(new_store, output_directory).unchanged == 7
    assert get_task_identities(new_store) == expected
    new_store.export_task_forge(second_export := tmp_path / "again")
    assert read_envelopes(second_export / "tasks") == read_envelopes(output_directory / "tasks")
    reexported_files = snapshot_directory(second_export / "environments")
    assert reexported_files == snapshot_directory(output_directory / "environments")

    hub_store = Store.init(tmp_path / "third")
    for name in ("tasks", "environments"):
        (tmp_path / "hub").mkdir(exist_ok=True)
        snapshot = make_hub_snapshot(output_directory / name, tmp_path / f"cache-{name}")
        (tmp_path / "hub" / name).symlink_to(snapshot)
    import_export(hub_store, tmp_path / "hub")
    assert get_task_identities(hub_store) == expected


def test_reimport_restores_missing_content(store, pool_builder, task_factory):
    pool_builder.add_image(layers=[BASE_LAYER, task_factory.make_tar("future")], WorkingDir="/repo")
    pool_builder.add_task("a", files=SOLUTION_FILES)
    pool_builder.import_into(store)
    for pack in store.path.glob("packs/*.pack"):
        pack.unlink()
    note = pool_builder.import_into(store).notes[-1]
    assert (note.tasks, note.images) == (("a",), (store.ls()[0].env_id,))
    assert len(store.log()) == 1 and store.verify(repair=True).ok
