"""Build swe-task-forge repositories and packs without using the code under test."""

import gzip
import hashlib
import json
import os
import shutil

import pytest

from forgestore import ForgestoreError
from tests.helpers.common import make_tar, make_task
from tests.helpers.images import make_image

MANIFEST = "MANIFEST.jsonl"
SUMS = "SHA256SUMS"


def write_checksums(directory, exclude=()):
    files = sorted(
        str(path.relative_to(directory)) for path in directory.rglob("*") if path.is_file()
    )
    names = (name for name in files if name not in (SUMS, *exclude))
    lines = (
        f"{hashlib.sha256((directory / path).read_bytes()).hexdigest()}  ./{path}\n"
        for path in names
    )
    (directory / SUMS).write_text("".join(lines))


def split_file(file, part_count=3):
    data = file.read_bytes()
    part_size = -(-file.stat().st_size // part_count)
    for part_index in range(part_count):
        file.with_name(f"{file.name}.part{part_index:02}").write_bytes(
            data[part_index * part_size :][:part_size]
        )
    file.unlink()


def read_envelopes(directory):
    return {
        envelope["task_id"]: envelope
        for envelope in map(json.loads, (directory / MANIFEST).read_bytes().splitlines())
    }


def get_task_identities(store):
    """Return the fields of each task that a round trip must preserve."""
    fields = "digest", "listing", "state", "env_id", "image_ids", "bases", "labels", "campaign"
    return {task.task_id: [getattr(task, name) for name in fields] for task in store.ls()}


def assert_import_rejected(store, *arguments, error_type=ForgestoreError, **options):
    """Assert that the import fails and leaves `store` unchanged. Return the error text."""
    initial_state = store.log(), store.image_ls()
    with pytest.raises(error_type) as exc_info:
        store.import_task_forge(*arguments, **options)
    assert (store.log(), store.image_ls()) == initial_state
    return str(exc_info.value)


class TaskforgeBuilder:
    """Builds the `tasks` and `environments` repositories in one directory."""

    def __init__(self, directory):
        self.directory = directory
        self.image_ids = {}
        self.envelopes = {}
        self.tasks = directory / "pool-tasks"
        self.environments = directory / "pool-environments"
        self.environments.mkdir(parents=True)

    def get_tarball_path(self, env_id="env"):
        return self.environments / env_id / "image.tar.gz"

    def add_image(self, env_id="env", layers=None, tags=None, **settings):
        (path := self.get_tarball_path(env_id)).parent.mkdir(exist_ok=True)
        layers = layers or [make_tar({"name": env_id.encode()})]
        tags = [f"forge/{env_id}:base"] if tags is None else tags
        self.image_ids[env_id] = make_image(path, layers, tags, **settings)
        path.write_bytes(gzip.compress(path.read_bytes(), 1))
        return self.image_ids[env_id]

    def add_task(self, task_id="a", env="env", files=None, **fields):
        if env not in self.image_ids:
            self.add_image(env)
        default_files = {
            "environment/Dockerfile": f"FROM forge/{env}:base\nADD tree.tar /workspace/\n",
            "environment/tree.tar": make_tar({"main.py": b"pass\n"}),
        }
        package = make_task(self.tasks / "tasks" / task_id, default_files | (files or {}))
        write_checksums(package)
        default_fields = {
            "schema": "forge-task.v1",
            "task_id": task_id,
            "env_id": env,
            "environment": {"digest": self.image_ids[env]},
        }
        self.envelopes[task_id] = default_fields | fields
        (self.tasks / MANIFEST).write_text(
            "".join(f"{json.dumps(envelope)}\n" for envelope in self.envelopes.values())
        )
        return package

    def import_into(self, store, **options):
        return store.import_task_forge(self.tasks, environments=self.environments, **options)

    def assert_rejected(self, store, **options):
        return assert_import_rejected(store, self.tasks, environments=self.environments, **options)

    def build_pack(self):
        pack = self.directory / "pack"
        (pack / "images").mkdir(parents=True)
        for task_id, envelope in self.envelopes.items():
            name = f"images/{envelope['env_id']}.tar.gz"
            shutil.copytree(self.tasks / "tasks" / task_id, pack / "tasks" / task_id / "task")
            shutil.copy(self.get_tarball_path(envelope["env_id"]), pack / name)
            (pack / "tasks" / task_id / "image.json").write_text(json.dumps({"base_tarball": name}))
        write_checksums(pack)
        return pack


def make_hub_snapshot(directory, cache):
    """Copy a repository into the Hub client's cache layout, and return the snapshot's path."""
    (cache / "blobs").mkdir(parents=True)
    snapshot = cache / "snapshots" / ("c" * 40)
    for file in (path for path in directory.rglob("*") if path.is_file()):
        blob = cache / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest()
        blob.write_bytes(file.read_bytes())
        (link := snapshot / file.relative_to(directory)).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(os.path.relpath(blob, link.parent))
    return snapshot
