"""Tests that Harbor runs a frozen task's pinned image."""

from tests.helpers import harbor
from tests.helpers.common import make_tar, make_task
from tests.helpers.container_tools import make_shell_layer
from tests.helpers.images import make_image

TASK_FILES = {
    "environment/docker-compose.yaml": "services: {main: {image: localhost/app:1, build: .}}\n",
    "solution/solve.sh": "#!/bin/sh\ncp /word /tmp/answer\n",
    "tests/test.sh": "#!/bin/sh\ngrep -c pinned /tmp/answer > /logs/verifier/reward.txt\n",
}


@harbor.needs_harbor
def test_frozen_image_overrides_compose_file_image(docker, store, tmp_path):
    make_image(tmp_path / "image.tar", [make_shell_layer(), make_tar({"word": b"pinned"})])
    docker.load_image([make_shell_layer(), make_tar({"word": b"drifted"})], ["localhost/app:1"])
    store.add(make_task(tmp_path / "task", TASK_FILES), image=tmp_path / "image.tar")
    store.checkout("main", tmp_path / "out", load=True)
    tags = docker.list_tags()

    rewards = harbor.run_job(tmp_path / "harbor", tmp_path / "out/tasks", "oracle")
    assert rewards == {"task": {"reward": 1}}
    assert docker.list_tags() == tags
