"""Test Harbor dataset exports, with Harbor, sha256sum and skopeo as oracles."""

import json
import os
import shutil
import subprocess
import tomllib

import pytest

from forgestore import DamageError, ForgestoreError, Store, UsageError
from tests.helpers import harbor
from tests.helpers.common import PROJECT_ROOT, make_task, run_cli, snapshot_directory
from tests.helpers.container_tools import run_offline
from tests.image.registry import support
from tests.image.registry.conftest import (
    _basic_auth_proxy,  # noqa: F401
    registry,  # noqa: F401
)

COMPOSE_PATH = "environment/docker-compose.yaml"
ORACLE_SCRIPT = """
import asyncio, json, pathlib
from harbor.models.dataset.manifest import DatasetManifest
from harbor.models.job.config import DatasetConfig
from harbor.publisher.packager import Packager

def list_task_paths(**source):
    return [task.path for task in asyncio.run(DatasetConfig(**source).get_task_configs())]

manifest = DatasetManifest.from_toml_file("dataset.toml")
task_paths = list_task_paths(name=manifest.dataset.short_name, registry_path="registry.json")
assert task_paths == list_task_paths(path=".")
digests = ["sha256:" + Packager.compute_content_hash(path)[0] for path in task_paths]
assert digests == [task.digest for task in manifest.tasks]
print(json.dumps({str(path): task.name for path, task in zip(task_paths, manifest.tasks)}))
"""


def verify_with_harbor(directory):
    """Assert that Harbor agrees with the dataset's digests. Return the task names by path."""
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=directory, check=True)
    python = PROJECT_ROOT / "build/harbor/bin/python"
    offline_variables = "HARBOR_TELEMETRY=0", "LITELLM_LOCAL_MODEL_COST_MAP=True"
    return json.loads(
        run_offline("env", "-C", directory, *offline_variables, python, "-c", ORACLE_SCRIPT)
    )


@pytest.fixture
def frozen_image_ids(store, pool):
    """The ids of two stored images, which a task added to the pool references three times."""
    main, sidecar = (
        support.add_image(store, support.make_random_layer(name, 10))
        for name in ("main", "sidecar")
    )
    files = {
        "task.toml": f'[task]\nname = "own/name"\n[environment]\ndocker_image = "{main}" # kept\n',
        COMPOSE_PATH: f"services:\n  main:\n    image: {main}\n  db:\n    image: {sidecar}\n",
    }
    task = make_task(pool / "with images #1", files)
    subprocess.run("sha256sum task.toml */* > SHA256SUMS", shell=True, cwd=task, check=True)
    store.add(pool)
    return main, sidecar


def test_export_writes_stored_bytes_and_lists_images_to_load(store, frozen_image_ids, tmp_path):
    initial_state = store.log()
    result = store.export_harbor("main", tmp_path / "out")
    assert (result.tasks, result.images, store.log()) == (4, 0, initial_state)
    notes = "\n".join(map(str, result.notes))
    assert all(f"image load {image_id[7:19]}" in notes for image_id in frozen_image_ids)
    assert "for 3 of its tasks" in notes
    store.checkout("main", tmp_path / "checkout")
    exported_files = snapshot_directory(tmp_path / "out")
    for name in ("dataset.toml", "registry.json", "SHA256SUMS"):
        del exported_files[name]
    assert exported_files == snapshot_directory(tmp_path / "checkout/tasks")
    assert store.add(tmp_path / "out").unchanged == 4


@harbor.needs_harbor
def test_pushed_images_are_referenced_by_digest(store, frozen_image_ids, pool, tmp_path, registry):  # noqa: F811
    store.add(make_task(pool / "é..x"))
    store.pin("v1")
    output_directory = tmp_path / "out"
    options = {"registry": registry.repository, "name": "team/bench"}
    assert store.export_harbor("v1", output_directory, **options).images == 2
    names = verify_with_harbor(output_directory)
    assert (len(names), names["alpha"], names["with images #1"]) == (5, "team/alpha", "own/name")

    task = output_directory / "with images #1"
    settings = (task / "task.toml").read_text()
    compose = (task / COMPOSE_PATH).read_text()
    main, sidecar = (line.split()[-1] for line in compose.splitlines() if "image:" in line)
    assert main.startswith(f"{registry.repository}@sha256:") and f'"{main}" # kept' in settings
    pulled_ids = tuple(support.pull_image(registry, reference)[0] for reference in (main, sidecar))
    assert pulled_ids == frozen_image_ids
    assert "pull_policy" not in compose
    subprocess.run(["sha256sum", "--quiet", "-c", "SHA256SUMS"], cwd=task, check=True)

    log = store.log()
    assert (log[0].action, log[0].tasks) == ("export", 1)
    store.export_harbor("v1", tmp_path / "again", **options)
    assert store.log() == log
    assert snapshot_directory(tmp_path / "again") == snapshot_directory(output_directory)
    assert store.verify().ok

    duplicate = shutil.copytree(pool / task.name, pool / "twin")
    store.add(duplicate)
    store.export_harbor("main", tmp_path / "twins", **options)
    dataset_rows = tomllib.loads((output_directory / "dataset.toml").read_text())["tasks"]
    [digest] = (row["digest"] for row in dataset_rows if row["name"] == "own/name")
    result = {"task_name": "own/name", "trial_name": "t", "agent_info": {"name": "agent"}}
    result["verifier_result"] = {"rewards": {"reward": 1}}
    for name in (task.name, duplicate.name):  # same digest, both in Harbor and in the store
        (trial := tmp_path / "job" / name).mkdir(parents=True)
        (trial / "result.json").write_text(json.dumps(result))
        (trial / "lock.json").write_text(json.dumps({"task": {"name": name, "digest": digest}}))
    recorded_runs = store.runs_add(trial.parent)
    assert (recorded_runs.added, recorded_runs.unmatched) == (2, [])
    solved_counts = {
        stored_task.task_id: stored_task.solved
        for stored_task in store.ls()
        if stored_task.attempted
    }
    assert solved_counts == {task.name: 1, "twin": 1}


def test_failed_push_leaves_no_output(store, frozen_image_ids, tmp_path, registry):  # noqa: F811
    support.write_docker_config()
    initial_state = store.log(), sorted(os.listdir(tmp_path))
    with pytest.raises(ForgestoreError):
        store.export_harbor("main", tmp_path / "out", registry=registry.repository)
    assert (store.log(), sorted(os.listdir(tmp_path))) == initial_state


def test_corrupt_content_leaves_no_output(store, pool, tmp_path):
    store.add(pool)
    for pack in store.path.glob("packs/**/*.pack"):
        pack.chmod(0o644)
        pack.write_bytes(bytes(pack.stat().st_size))
    with pytest.raises(DamageError):
        store.export_harbor("main", tmp_path / "out")
    assert sorted(os.listdir(tmp_path)) == ["pool", "store"]


def test_export_requires_empty_directory_and_accepts_working_directory(store, pool, tmp_path):
    store.add(pool)
    initial_state = snapshot_directory(pool)
    for occupied_path in (pool, pool / "alpha/task.toml"):
        with pytest.raises(ForgestoreError):
            store.export_harbor("main", occupied_path)
    assert snapshot_directory(pool) == initial_state
    (output_directory := tmp_path / "out").mkdir()
    inode = output_directory.stat().st_ino
    run_cli("--store", store.path, "export", "harbor", "main", ".", cwd=output_directory)
    assert output_directory.stat().st_ino == inode and len(os.listdir(output_directory)) == 6
    dataset = tomllib.loads((output_directory / "dataset.toml").read_text())["dataset"]
    assert dataset["name"] == "forgestore/main"


def test_invalid_dataset_is_rejected(store, pool, tmp_path):
    with pytest.raises(ForgestoreError, match="has no task"):
        Store.init(tmp_path / "empty").export_harbor("main", tmp_path / "out")
    store.add(pool)
    for options in ({"name": "bare"}, {"name": "a/b..c"}, {"registry": "127.0.0.1:1/a:v1"}):
        with pytest.raises(UsageError):
            store.export_harbor("main", tmp_path / "out", **options)
    store.add(make_task(pool / "dataset.toml"))
    with pytest.raises(ForgestoreError, match="is reserved"):
        store.export_harbor("main", tmp_path / "out")
    assert not (tmp_path / "out").exists()
