"""Tests that a task is frozen only when its verifier, step and sidecar images are all stored."""

import itertools
import json
import os
import subprocess
from pathlib import Path

import pytest
from ruamel.yaml import YAML

from tests.helpers.common import make_task, snapshot_directory
from tests.operations.ingest.support import (
    COMPOSE_PATH,
    format_frozen_name,
    get_state_and_image,
    make_image_config_files,
)
from tests.task.support import checkout_tasks
from tests.task.test_harbor import HARBOR_PYTHON

VERIFIER_SETTINGS = [
    "",
    "environment_mode = 'shared'",
    "environment_mode = 'separate'",
    "environment.cpus = 2",
    "environment.docker_image = 'db:1'",
    "environment = { docker_image = 'absent:1' }",
]


def generate_verifier_cases():
    """Yield package files for each task and step verifier setting, with and without Dockerfiles."""
    for root_setting, step_setting in itertools.product(
        VERIFIER_SETTINGS, [None, *VERIFIER_SETTINGS]
    ):
        text = f"[environment]\ndocker_image = 'app:1'\n[verifier]\n{root_setting}\n"
        files = {}
        dockerfile_paths = [None, "tests/Dockerfile"]
        if step_setting is not None:
            text += f"[[steps]]\nname = 'one'\n[steps.verifier]\n{step_setting}\n"
            files = {"instruction.md": None, "steps/one/instruction.md": "Go.\n"}
            dockerfile_paths.append("steps/one/tests/Dockerfile")
        for path in dockerfile_paths:
            yield files | {"task.toml": text} | ({path: "FROM other\n"} if path else {})


def get_harbor_images(directory):
    command = [HARBOR_PYTHON, "-I", Path(__file__).with_name("harbor_oracle.py"), directory]
    offline_variables = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    return json.loads(subprocess.check_output(command, env=os.environ | offline_variables))


@pytest.mark.skipif(not HARBOR_PYTHON.exists(), reason="Harbor is not installed")
def test_task_is_frozen_exactly_when_all_harbor_images_are_stored(
    store, tmp_path, app_image, db_image
):
    for index, files in enumerate(generate_verifier_cases()):
        make_task(tmp_path / f"pool/{index}", files)
    store.add(tmp_path / "pool")
    source_images = get_harbor_images(tmp_path / "pool")
    checkout_images = get_harbor_images(checkout_tasks(store))
    frozen_names = {"app:1": format_frozen_name(app_image), "db:1": format_frozen_name(db_image)}
    assert {task.state for task in store.ls()} == {"frozen", "unbuilt"}
    for task in store.ls():
        images = source_images[task.task_id]
        is_stored = set(images) <= frozen_names.keys()
        expected = (
            ("frozen", list(map(frozen_names.get, images))) if is_stored else ("unbuilt", images)
        )
        assert (task.state, checkout_images[task.task_id]) == expected, task.task_id


def read_services(store):
    return YAML(typ="safe").load(store.cat("t", COMPOSE_PATH))["services"]


def make_compose_task(tmp_path, text):
    return make_task(
        tmp_path / "t", make_image_config_files("app:1") | {COMPOSE_PATH: f"services:\n  {text}\n"}
    )


def test_stored_sidecar_image_is_frozen(store, tmp_path, app_image, db_image):
    store.add(make_compose_task(tmp_path, "db: {image: 'db:1', pull_policy: always}"))
    assert get_state_and_image(store) == ("frozen", app_image)
    assert store.ls()[0].image_ids == sorted([app_image, db_image])
    assert read_services(store) == {
        "db": {"image": format_frozen_name(db_image), "pull_policy": "never"}
    }


def test_compose_image_takes_precedence_over_task_toml(store, tmp_path, app_image, db_image):
    store.add(make_compose_task(tmp_path, "main: {image: 'db:1'}"))
    assert get_state_and_image(store) == ("frozen", db_image)


@pytest.mark.parametrize(
    "text",
    [
        "main: {image: 'absent:1'}",
        "main: {image: '${OTHER:-absent:1}'}",
        "main: {extends: {file: other.yaml, service: main}}",
        "db: {image: 'absent:1'}",
        "db: {image: '${DB}'}",
        "db: {image: 'db:1', build: .}",
        "db: {extends: {file: other.yaml, service: db}}",
        "main: {}\ninclude: [other.yaml]",
    ],
)
def test_unresolved_service_image_leaves_task_unbuilt_and_unchanged(
    store, tmp_path, app_image, db_image, text
):
    store.add(task := make_compose_task(tmp_path, text))
    assert get_state_and_image(store)[0] == "unbuilt"
    assert snapshot_directory(checkout_tasks(store) / "t") == snapshot_directory(task)


def test_explicit_image_is_retained_until_sidecar_image_is_stored(
    store, tmp_path, app_image, request
):
    task = make_compose_task(tmp_path, "db: {image: 'db:1'}")
    assert "no image for environment/db" in str(store.add(task, image=app_image).notes)
    assert get_state_and_image(store) == ("unbuilt", app_image)
    request.getfixturevalue("db_image")
    store.add(task)
    assert get_state_and_image(store) == ("frozen", app_image)


def test_unbuilt_task_records_verifier_base_image(store, tmp_path, app_image, db_image):
    files = {"task.toml": "verifier.environment_mode = 'separate'", "tests/Dockerfile": "FROM db:1"}
    store.add(make_task(tmp_path / "t", files), image=app_image)
    assert get_state_and_image(store) == ("unbuilt", app_image)
    assert store.ls()[0].bases == {"db:1": db_image}
