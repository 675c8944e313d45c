"""Test that a pool is imported unchanged, with each task bound to its base image."""

import hashlib
import json
import shutil
import tarfile

import pytest

from tests.formats.taskforge import (
    MANIFEST,
    get_task_identities,
    make_hub_snapshot,
    read_envelopes,
    split_file,
    write_checksums,
)
from tests.helpers.common import run_cli, run_cli_json, snapshot_directory
from tests.operations.ingest.support import DOCKERFILE_PATH, make_image_config_files, store_image


def test_import_creates_one_revision_and_is_idempotent(store, pool_builder, tmp_path):
    first_image = pool_builder.add_image("one")
    ids = [f"synth.hips-autograd.mc4c9dcd05@{first_image[7:19]}", "with a space #1"]
    packages = [pool_builder.add_task(ids[0], "one"), pool_builder.add_task(ids[1], "two")]
    split_file(pool_builder.get_tarball_path("two"))
    arguments = "--store", store.path, "import", "task-forge", pool_builder.tasks
    result = run_cli_json(*arguments, "--environments", pool_builder.environments)
    assert (result["added"], result["notes"]) == (2, [])
    assert [(task.task_id, task.state, task.env_id) for task in store.ls()] == [
        (ids[0], "unbuilt", first_image),
        (ids[1], "unbuilt", pool_builder.image_ids["two"]),
    ]
    store.checkout("main", tmp_path / "out")
    snapshots = [snapshot_directory(tmp_path / "out/tasks" / task_id) for task_id in ids]
    assert snapshots == list(map(snapshot_directory, packages))
    assert pool_builder.import_into(store).unchanged == 2
    assert store.import_task_forge(pool_builder.tasks).unchanged == 2
    assert [row.action for row in store.log()] == ["import"]
    assert store.verify().ok


def test_envelope_change_alone_creates_revision(store, pool_builder):
    pool_builder.add_task()
    pool_builder.import_into(store)
    assert not pool_builder.import_into(store).revised
    pool_builder.add_task(judge="another")
    output = run_cli("--store", store.path, "import", "task-forge", pool_builder.tasks).stdout
    assert output == f"Revision {store.log()[0].revision[:12]}: 0 added, 0 replaced, 1 unchanged\n"


def test_results_are_preserved_by_second_import_that_adds_image(store, pool_builder):
    files = {
        "runs/h-m_20260101/result.json": '{"verdict": "SOLVED"}',
        "GATE.json": '{"empty": {"reward": 0}, "oracle": {"reward": 1}}',
    }
    pool_builder.add_task("a", files=files)
    pool_builder.add_task("b", files=files)
    store.import_task_forge(pool_builder.tasks)
    pool_builder.add_task("b", files={"instruction.md": "Do more.\n"})
    store.import_task_forge(pool_builder.tasks)
    assert pool_builder.import_into(store).replaced == 2
    assert [(task.solved, task.gate) for task in store.ls()] == [(1, "pass"), (0, None)]


def test_shape_language_and_route_become_labels(store, pool_builder):
    pool_builder.add_task("a", shape="withheld", language="python", route="synth")
    pool_builder.add_task("b", shape="repair", language={"not": "text"}, route="x" * 300)
    pool_builder.import_into(store, labels={"route": "mine"}, prefix="p.")
    assert {task.task_id: task.labels for task in store.ls()} == {
        "p.a": {"shape": "withheld", "language": "python", "route": "mine"},
        "p.b": {"shape": "repair", "route": "mine"},
    }
    matching_tasks = store.ls(where=["shape=withheld", "language=python"])
    assert [task.task_id for task in matching_tasks] == ["p.a"]
    assert store.log()[0].shapes == {"withheld": 1, "repair": 1}


def test_package_runs_and_gate_are_recorded(store, pool_builder):
    result = {"verdict": "SOLVED", "model": "m", "reward": {"reward": 1, "pass": True}}
    gate = {"empty": {"rc": 1, "reward": 0}, "oracle": {"rc": 0, "reward": 1}}
    package = pool_builder.add_task()
    (package / "runs/h-m_20260101").mkdir(parents=True)  # not covered by its SHA256SUMS
    (package / "runs/h-m_20260101/result.json").write_text(json.dumps(result))
    (package / "GATE.json").write_text(json.dumps(gate))
    pool_builder.import_into(store)
    assert [(task.solved, task.attempted, task.gate) for task in store.ls()] == [(1, 1, "pass")]


@pytest.mark.parametrize(
    ("text", "name"),
    [
        ("FROM some/other:name\n", "some/other:name"),
        ("FROM app:1\n", "app:1"),
        (f"FROM base@sha256:{'0' * 64}\n", f"base@sha256:{'0' * 64}"),
        ("ARG BASE\nFROM $BASE\n", ""),
        ("FROM tools AS t\nFROM last\n", "last"),
        ("FROM first AS t\nFROM scratch\nCOPY --from=t / /\n", "first"),
        ("FROM forge/env:base AS t\nFROM last\n", "forge/env:base"),
    ],
)
def test_envelope_determines_dockerfile_base(store, pool_builder, text, name):
    store_image(store, "app", "app:1")
    pool_builder.add_task(files={DOCKERFILE_PATH: text})
    pool_builder.import_into(store)
    assert store.ls()[0].bases == {name: pool_builder.image_ids["env"]}


def test_task_without_dockerfile_is_frozen_on_its_image(store, pool_builder):
    pool_builder.add_task(files=make_image_config_files("whatever:1") | {DOCKERFILE_PATH: None})
    pool_builder.import_into(store)
    image_id = pool_builder.image_ids["env"]
    assert [(task.state, task.env_id) for task in store.ls()] == [("frozen", image_id)]
    assert pool_builder.import_into(store).unchanged == 1


def test_import_keeps_existing_tags_and_drops_shared_tags(store, pool_builder):
    existing_image = store_image(store, "app", "app:1")
    for name in ("one", "two"):
        pool_builder.add_image(name, tags=["base:latest", "app:1", f"{name}:1"])
        pool_builder.add_task(name, name, {DOCKERFILE_PATH: "FROM base\n"})
    pool_builder.import_into(store)
    assert {task.task_id: task.env_id for task in store.ls()} == pool_builder.image_ids
    tags = {
        pool_builder.image_ids["one"]: ["one:1"],
        pool_builder.image_ids["two"]: ["two:1"],
        existing_image: ["app:1"],
    }
    assert {image.id: image.tags for image in store.image_ls()} == tags


def test_null_digest_is_computed(store, pool_builder, tmp_path):
    pool_builder.add_task(environment={"digest": None, "size": 3})
    pool_builder.import_into(store)
    store.export_task_forge(tmp_path / "out")
    environment = read_envelopes(tmp_path / "out/tasks")["a"]["environment"]
    assert environment == {"digest": pool_builder.image_ids["env"], "size": 3}


def test_declared_digest_may_be_tarball_digest(store, pool_builder):
    pool_builder.add_image()
    digest = hashlib.sha256(pool_builder.get_tarball_path().read_bytes()).hexdigest()
    pool_builder.add_task(
        f"a@{digest[:12]}", files={DOCKERFILE_PATH: "FROM x\n"}, environment={"digest": digest}
    )
    split_file(pool_builder.get_tarball_path())
    pool_builder.import_into(store)
    assert store.ls()[0].env_id == pool_builder.image_ids["env"]
    assert store.import_task_forge(pool_builder.tasks).unchanged == 1


def test_declared_digest_may_be_manifest_digest(store, pool_builder, tmp_path):
    store.image_save(image := store_image(store, "app"), path := tmp_path / "oci.tar")
    with tarfile.open(path) as archive:
        digest = json.load(archive.extractfile("index.json"))["manifests"][0]["digest"]
    pool_builder.add_task(environment={"digest": f"registry.example/app@{digest}"})
    shutil.copy(path, pool_builder.get_tarball_path())
    pool_builder.import_into(store)
    assert store.ls()[0].env_id == image != digest


def test_tag_does_not_substitute_for_digest_without_environments(store, pool_builder):
    store_image(store, "impostor", "forge/env:base")
    pool_builder.add_task()
    [note] = store.import_task_forge(pool_builder.tasks).notes
    assert (store.ls()[0].env_id, "--environments" in note.reason) == (None, True)
    assert pool_builder.import_into(store).replaced == 1
    assert store.ls()[0].env_id == pool_builder.image_ids["env"]


@pytest.mark.parametrize(
    "tarball_path", ["images/env.tar.gz", "env.tar.gz", "../../images/env.tar.gz"]
)
def test_offline_pack_produces_same_tasks(store, pool_builder, tmp_path, tarball_path):
    pool_builder.add_task("a #1", judge="suite")
    pack = pool_builder.build_pack()
    (pack / "tasks/a #1/image.json").write_text(
        json.dumps({"base_tarball": tarball_path, "odd": 1})
    )
    split_file(pack / "images/env.tar.gz")
    write_checksums(pack)
    pool_builder.import_into(store)
    expected = get_task_identities(store)
    assert store.import_task_forge(pack).unchanged == 1
    assert store.import_task_forge(pack).notes == []
    assert get_task_identities(store) == expected
    store.export_task_forge(tmp_path / "out")
    envelope = read_envelopes(tmp_path / "out/tasks")["a #1"]
    assert (envelope["image.json"]["odd"], envelope["judge"]) == (1, "suite")


def test_unused_images_are_skipped_and_counted(store, pool_builder):
    pool_builder.add_task()
    pool_builder.add_image("unused")
    write_checksums(pool_builder.environments)
    [note] = pool_builder.import_into(store).notes
    assert note.reason.endswith("left out: 1") and len(store.image_ls()) == 1


def test_hub_snapshot_is_read_through_links(store, pool_builder, tmp_path):
    package = pool_builder.add_task()
    split_file(pool_builder.get_tarball_path())
    tasks = make_hub_snapshot(pool_builder.tasks, tmp_path / "datasets--a--tasks")
    images = make_hub_snapshot(pool_builder.environments, tmp_path / "datasets--a--environments")
    assert store.import_task_forge(tasks, environments=images).added == 1
    store.checkout("main", tmp_path / "out")
    contents = [
        {path: entry[1] for path, entry in snapshot_directory(directory).items()}
        for directory in (package, tmp_path / "out/tasks/a")
    ]
    assert contents[0] == contents[1]
    assert store.ls()[0].env_id == pool_builder.image_ids["env"]


def test_manifest_with_bom_and_crlf_is_accepted(store, pool_builder):
    pool_builder.add_task("a")
    pool_builder.add_task("b")
    pool_builder.import_into(store)
    text = (pool_builder.tasks / MANIFEST).read_text()
    (pool_builder.tasks / MANIFEST).write_bytes(text.replace("\n", "\r\n\r\n").encode("utf-8-sig"))
    assert (pool_builder.import_into(store).unchanged, len(store.log())) == (2, 1)


def test_worker_processes_produce_same_pool(store, pool_builder, forced_process_pool):
    for name in "abc":
        pool_builder.add_task(name, files={DOCKERFILE_PATH: "FROM other\n"})
    pool_builder.import_into(store)
    assert [task.env_id for task in store.ls()] == [pool_builder.image_ids["env"]] * 3
