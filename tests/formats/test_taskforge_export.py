"""Test that an export is usable with `sha256sum`, `cat` and `docker`, and overwrites nothing."""

import json
import os
import re
import subprocess

import pytest

from forgestore import DamageError, ForgestoreError, Store
from forgestore.formats.taskforge import split_archive
from tests.formats.taskforge import get_task_identities, read_envelopes
from tests.helpers.common import make_task, run_cli_json, snapshot_directory
from tests.leaks.seal.images.support import read_images
from tests.operations.ingest.support import (
    DOCKERFILE_PATH,
    format_frozen_name,
    read_task_config,
    write_image_archive,
)

REPOSITORIES = ["benches", "environments", "tasks"]


def run_shell(script, directory):
    process = subprocess.run(["sh", "-ec", script], cwd=directory, check=True, capture_output=True)
    return process.stdout


def test_sha256sum_verifies_every_exported_file(store, pool_builder, tmp_path):
    pool_builder.add_task("a #1")
    pool_builder.add_task("b")
    pool_builder.import_into(store)
    pinned_bench = store.pin("team/v1", ["b"])
    output_directory = tmp_path / "deep/out"
    result = run_cli_json("--store", store.path, "export", "task-forge", output_directory)
    assert (result["tasks"], result["images"], result["notes"]) == (2, 1, [])
    assert os.listdir(output_directory.parent) == ["out"]
    assert sorted(os.listdir(output_directory)) == REPOSITORIES
    for directory in (output_directory / name for name in REPOSITORIES):
        output = run_shell("sha256sum --check --strict SHA256SUMS", directory)
        output_lines = output.decode().splitlines()
        files = {
            str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
        }
        assert {line.removesuffix(": OK") for line in output_lines} == files - {"SHA256SUMS"}
    exported_files = snapshot_directory(output_directory / "tasks/tasks")
    assert exported_files == snapshot_directory(pool_builder.tasks / "tasks")
    bench = json.loads((output_directory / "benches/team%2Fv1.json").read_text())
    assert (bench["task_ids"], bench["pool_revision"]) == (["b"], pinned_bench.revision[:12])
    store.export_task_forge(tmp_path / "again")
    assert snapshot_directory(tmp_path / "again") == snapshot_directory(output_directory)


def test_envelopes_preserve_unknown_fields_or_are_generated(store, pool_builder, tmp_path):
    pool_builder.add_task(
        judge={"kind": "suite"}, provenance={"é": [1, None]}, future=2**70, shape="old"
    )
    pool_builder.import_into(store, labels={"shape": "new"}, prefix="p.")
    path, image = write_image_archive(tmp_path, "app")
    store.add(make_task(tmp_path / "own", metadata='shape = "plain"'), image=path)
    store.export_task_forge(tmp_path / "out")
    exported_envelopes = read_envelopes(tmp_path / "out/tasks")
    assert exported_envelopes["p.a"].pop("forgestore")["digest"] == store.show("p.a").digest
    assert exported_envelopes["p.a"] == pool_builder.envelopes["a"] | {
        "task_id": "p.a",
        "shape": "new",
    }
    generated_envelope = exported_envelopes["own"]
    assert (generated_envelope["schema"], generated_envelope["shape"]) == ("forge-task.v1", "plain")
    [saved_image] = read_images(
        tmp_path / "out/environments" / generated_envelope["env_id"] / "image.tar.gz"
    )
    assert generated_envelope["environment"]["digest"] == saved_image.id == image


def test_readme_has_tables_and_escapes_notes(store, pool_builder, tmp_path):
    result = json.dumps({"verdict": "SOLVED", "reward": {"reward": 1}})
    pool_builder.add_task(files={"runs/h-m_20260101/result.json": result}, shape="withheld")
    revision = pool_builder.import_into(store, note="<b>|{x}").revision
    pool_builder.add_task("b", provenance={"repo": "hips/<b>"}, route="synth")
    pool_builder.add_task("c", route="synth")
    pool_builder.import_into(store)
    store.export_task_forge(tmp_path / "out")
    text = (tmp_path / "out/tasks/README.md").read_text()
    assert f"| withheld: 1 | 1/1 | {revision[:12]} |" in text and "<b>" not in text
    assert "| hips/&#60;b&#62; | 1 |  |\n| synth | 1 |  |\n| unknown | 1 | 1/1 |" in text


def test_large_image_is_split_into_parts(store, pool_builder, tmp_path, monkeypatch):
    monkeypatch.setattr(split_archive, "PART_SIZE", 300)
    pool_builder.add_task()
    pool_builder.import_into(store)
    store.export_task_forge(output_directory := tmp_path / "out")
    *full_parts, _ = sorted((output_directory / "environments/env").iterdir())
    assert full_parts[0].name == "image.tar.gz.part00"
    assert {part.stat().st_size for part in full_parts} == {300}
    run_shell(
        f"sha256sum -c SHA256SUMS; cat env/* | gzip -d > {tmp_path}/joined.tar",
        output_directory / "environments",
    )
    assert [image.id for image in read_images(tmp_path / "joined.tar")] == [
        pool_builder.image_ids["env"]
    ]
    new_store = Store.init(tmp_path / "fresh")
    new_store.import_task_forge(
        output_directory / "tasks", environments=output_directory / "environments"
    )
    assert get_task_identities(new_store) == get_task_identities(store)


def test_outdated_bench_is_noted_and_exportable_alone(store, pool_builder, tmp_path):
    pool_builder.add_task("a")
    pool_builder.add_task("b", "two")
    pool_builder.import_into(store)
    store.pin("old", ["b"])
    store.retire(["b"], note="Broken")
    [note] = store.export_task_forge(tmp_path / "now").notes
    assert (note.path, "--at" in note.reason) == ("the bench old", True)
    assert store.export_task_forge(tmp_path / "old", at="old").notes == []
    assert list(read_envelopes(tmp_path / "old/tasks")) == ["b"]
    environment_directories = (tmp_path / "old/environments").glob("*/")
    assert [path.name for path in environment_directories if path.is_dir()] == ["two"]


def test_unresolvable_base_name_is_noted(store, pool_builder, tmp_path):
    pool_builder.add_task("a", "one", {DOCKERFILE_PATH: "FROM base\n"})
    pool_builder.add_task("b", "two", {DOCKERFILE_PATH: "FROM base\n"})
    pool_builder.add_task("c", "two", {DOCKERFILE_PATH: f"FROM base@sha256:{'0' * 64}\n"})
    pool_builder.import_into(store)
    notes = store.export_task_forge(tmp_path / "out").notes
    assert [note.tasks for note in notes] == [("a", "b"), ("c",)]
    text = (tmp_path / "out/tasks/README.md").read_text()
    assert "means several images" in text
    assert format_frozen_name(pool_builder.image_ids["two"]) in text


@pytest.mark.parametrize("env_id", ["README.md", "a/b", ".git"])
def test_invalid_env_id_falls_back_to_image_id(store, pool_builder, tmp_path, env_id):
    pool_builder.add_task(env_id=env_id)
    (pool_builder.environments / env_id).parent.mkdir(exist_ok=True)
    (pool_builder.environments / "env").rename(pool_builder.environments / env_id)
    pool_builder.import_into(store)
    store.export_task_forge(tmp_path / "out")
    assert (
        read_envelopes(tmp_path / "out/tasks")["a"]["env_id"] == pool_builder.image_ids["env"][7:]
    )


def test_export_never_overwrites_concurrently_created_files(
    store, pool_builder, tmp_path, monkeypatch
):
    with pytest.raises(ForgestoreError, match="no task"):
        store.export_task_forge(tmp_path / "out")
    pool_builder.add_task()
    pool_builder.import_into(store)
    (output_directory := tmp_path / "out").mkdir()
    original_write = split_archive.write_archive
    monkeypatch.setattr(
        split_archive,
        "write_archive",
        lambda *arguments: (output_directory / "mine").touch() or original_write(*arguments),
    )
    for occupied_path in (output_directory, output_directory, output_directory / "mine"):
        with pytest.raises(ForgestoreError, match="not an empty directory"):
            store.export_task_forge(occupied_path)
        assert os.listdir(output_directory) == ["mine"]


def test_export_to_working_directory_succeeds(store, pool_builder, tmp_path, monkeypatch):
    pool_builder.add_task()
    pool_builder.import_into(store)
    (tmp_path / "out").mkdir()
    monkeypatch.chdir(tmp_path / "out")
    store.export_task_forge(".")
    assert sorted(os.listdir()) == REPOSITORIES


def test_stale_results_do_not_apply_to_current_version(store, pool_builder, tmp_path):
    files = {
        "runs/h-m_20260101/result.json": json.dumps({"verdict": "SOLVED"}),
        "GATE.json": json.dumps({"empty": {"reward": 0}, "oracle": {"reward": 1}}),
    }
    pool_builder.add_task("kept", files=files)
    pool_builder.add_task("edited", files=files)
    pool_builder.import_into(store)
    later_results = {"runs/h-m_20260202/result.json": json.dumps({"verdict": "NOT SOLVED"})}
    pool_builder.add_task("edited", files=later_results | {"instruction.md": "Do more.\n"})
    pool_builder.import_into(store)
    for name in ("second", "third"):
        store.export_task_forge(output_directory := tmp_path / f"to-{name}")
        store = Store.init(tmp_path / name)
        result = store.import_task_forge(
            output_directory / "tasks", environments=output_directory / "environments"
        )
        [note] = result.notes
        assert (note.path, "earlier version" in note.reason) == ("edited", True)
        assert [(task.solved, task.attempted, task.gate) for task in store.ls()] == [
            (0, 1, None),
            (1, 1, "pass"),
        ]


def test_build_rejects_empty_from_without_imported_base(store, tmp_path):
    store.add(make_task(tmp_path / "t", {DOCKERFILE_PATH: "ARG BASE\nFROM $BASE\n"}))
    assert "give its ARG a default" in store.build(network="none").failed[0].reason


def test_corrupt_image_leaves_no_output(store, pool_builder, tmp_path):
    store.image_add(write_image_archive(tmp_path, "app", "app:1")[0])
    packs = [path for path in store.path.glob("packs/*") if path.suffix == ".pack"]
    store.add(make_task(tmp_path / "t", {DOCKERFILE_PATH: "FROM app:1\n"}))
    for pack in packs:
        pack.chmod(0o644)
        pack.write_bytes(bytes(pack.stat().st_size))
    with pytest.raises(DamageError):
        store.export_task_forge(tmp_path / "exports/out")
    assert os.listdir(tmp_path / "exports") == []


def test_docker_resolves_each_name_after_readme_commands(
    store, pool_builder, tmp_path, monkeypatch, docker
):
    monkeypatch.setattr(split_archive, "PART_SIZE", 600)
    pool_builder.add_task(
        files={DOCKERFILE_PATH: "FROM example/unlike:1\nADD tree.tar /workspace/\n"}
    )
    pool_builder.import_into(store)
    path, image = write_image_archive(tmp_path, "app")
    store.add(make_task(tmp_path / "t"), image=path)
    store.export_task_forge(output_directory := tmp_path / "out")
    readme = (output_directory / "environments/README.md").read_text()
    [script] = re.findall("```sh\n(.*?)```", readme, re.S)
    run_shell(script, output_directory / "environments")
    image_name = read_task_config(store)["environment"]["docker_image"]
    assert docker.inspect_image(image_name)["Id"] == image
    assert docker.inspect_image("example/unlike:1")["Id"] == pool_builder.image_ids["env"]
    docker("build", "--network=none", "-t", "built", output_directory / "tasks/tasks/a/environment")
    assert b"workspace/main.py" in docker.export_filesystem("built")
