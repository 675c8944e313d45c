"""Tests of engine selection, and of compatibility with newer engines."""

import json
import os
import tarfile

import pytest

from forgestore import ForgestoreError
from forgestore.image.engine import DockerEngine, client
from tests.helpers.common import make_tar, run_cli
from tests.helpers.images import make_docker_archive_files, make_image
from tests.image.archive_formats import BASE_LAYER
from tests.operations.jobs.support import COMPOSE_PATH


def test_build_uses_current_docker_context(harness, docker, monkeypatch):
    docker("context", "create", "desktop", "--docker", f"host={os.environ['DOCKER_HOST']}")
    docker("context", "use", "desktop")
    monkeypatch.delenv("DOCKER_HOST")
    assert (
        client.get_context_name() == docker("context", "inspect", "--format={{.Name}}") == "desktop"
    )
    harness.write_task("one", "COPY Dockerfile /")
    harness.add_pool()
    assert harness.store.build(network="none").frozen == 1
    assert docker.list_image_ids() == set()


def test_unknown_context_does_not_fall_back_to_default(monkeypatch):
    monkeypatch.setenv("DOCKER_CONTEXT", "gone")
    assert client.get_context_name() == "default"  # DOCKER_HOST takes precedence
    monkeypatch.delenv("DOCKER_HOST")
    with pytest.raises(ForgestoreError, match="no context gone"):
        client.check_context_exists()


def test_unpack_error_fails_image_load(docker, monkeypatch):
    """Check that an unpack error in the engine's output fails the load.

    The appended line is from `LoadImage` in moby's daemon/containerd/image_exporter.go.
    """
    engine = DockerEngine()
    line = "Error unpacking image localhost/a:1: no space left on device\n"
    original_load = engine.api.load_image
    monkeypatch.setattr(
        engine.api, "load_image", lambda data: [*original_load(data), {"stream": line}]
    )
    with pytest.raises(ForgestoreError, match="no space left"):
        engine.load_archive(
            iter([make_tar(make_docker_archive_files([BASE_LAYER], ["localhost/a:1"]))])
        )
    engine.close()
    assert docker.list_image_ids() == set()


@pytest.mark.parametrize(
    ("tag", "expected_name"),
    [("app:1", "docker.io/library/app:1"), ("me/app", "docker.io/me/app:latest"), ("a.b/c:1",) * 2],
)
def test_archive_has_containerd_image_name(tmp_path, tag, expected_name):
    """Check that the archive's index has the fully qualified image name.

    The expected names are those that `docker save` writes since version 25.
    """
    make_image(tmp_path / "in.tar", [BASE_LAYER])
    run_cli("seal", tmp_path / "in.tar", "-o", tmp_path / "out.tar", "--tag", tag)
    with tarfile.open(tmp_path / "out.tar") as archive:
        [entry] = json.load(archive.extractfile("index.json"))["manifests"]
    assert entry["annotations"]["io.containerd.image.name"] == expected_name


def test_service_is_built_for_its_platform(harness):
    """Check that each service's image is built for its `platform`.

    Compose would refuse to run an image for a different platform.
    """
    for name in "arm64", "amd64":
        compose = f"services: {{main: {{platform: linux/{name}}}}}"
        dockerfile = "FROM scratch\nCOPY Dockerfile /"
        harness.write_task(
            name, files={COMPOSE_PATH: compose, "environment/Dockerfile": dockerfile}
        )
    harness.add_pool()
    harness.store.build(network="none")
    platforms = {image.id: image.platform for image in harness.store.image_ls()}
    assert {task_id: platforms[task.env_id] for task_id, task in harness.get_tasks().items()} == {
        "arm64": "linux/arm64",
        "amd64": "linux/amd64",
    }
