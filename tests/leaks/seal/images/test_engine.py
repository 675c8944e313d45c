"""Test sealing the images and running containers of a real engine."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from forgestore import ForgestoreError, NotFoundError, seal_target
from tests.helpers.common import PROJECT_ROOT, run_cli, snapshot_directory
from tests.helpers.container_tools import make_git_layer, make_shell_layer, run_command
from tests.helpers.images import compute_digest
from tests.image.layers import make_layer
from tests.leaks.seal.images.support import read_members
from tests.leaks.seal.repository_builder import run_git

INSPECT_SCRIPT = """git fsck --full; git status --porcelain; git describe; git log --all --format=%s
find . ! -user $(id -u); git -c user.name=a -c user.email=a@b commit -q --allow-empty -m more"""


def load_image(docker, root, uid=0):
    layers = [
        make_shell_layer(),
        make_git_layer(),
        make_layer(*read_members(root, uid=uid, gid=uid)),
    ]
    docker.load_image(layers, ["app:1"], WorkingDir="/repo", User=f"{uid}:{uid}")


def start_container(docker, *options):
    arguments = "run", "-d", "--pull=never", "--network=none", "--name=box", *options
    docker(*arguments, "app:1", "sleep", "600")


def assert_git_works(output):
    description, *log = output.split("\n")
    assert description.startswith("v1.0-1-g") and log == ["Add tests", "Add calc", "Start"]


def inspect_repository(docker):
    return docker("exec", "box", "sh", "-ec", INSPECT_SCRIPT)


def test_engine_image_is_sealed_under_new_tag(docker, project, tmp_path):
    load_image(docker, project.root, uid=1000)
    initial_state = docker.list_tags()
    [image] = seal_target("docker:app:1", tag="app:sealed").images
    assert docker.list_tags() == initial_state | {"app:sealed": image.id}
    sealed_layer_ids = docker.inspect_image("app:sealed")["RootFS"]["Layers"]
    assert sealed_layer_ids[0] == compute_digest(make_shell_layer())
    assert_git_works(docker.run_container("app:sealed", "sh", "-ec", INSPECT_SCRIPT))
    assert project.find_leaked_markers(run_command("docker", "save", "app:1"))
    assert project.find_leaked_markers(run_command("docker", "save", "app:sealed")) == set()

    run_cli("seal", "docker:app:1", "-o", tmp_path / "out.tar.gz", "--tag", "app:file")
    assert "app:file" not in docker.list_tags()
    docker.remove_all()
    docker("load", "-i", tmp_path / "out.tar.gz")
    assert docker.list_tags() == {"app:file": image.id}
    assert_git_works(docker.run_container("app:file", "sh", "-ec", INSPECT_SCRIPT))


@pytest.mark.parametrize(
    ("uid", "options"), [(0, []), (1000, ["-v", "/repo"]), (1000, []), (1000, ["--cap-drop=ALL"])]
)
def test_container_is_modified_only_with_in_place(docker, project, root, uid, options):
    run_git(root / "repo", "clone -q --mirror . ../srv/mirror")
    load_image(docker, root, uid)
    start_container(docker, *options)
    assert not seal_target("container:box").applied
    assert docker("exec", "box", "git", "rev-parse", "next~1") == project.fix
    report = seal_target("container:box", in_place=True)
    assert [repository.action for repository in report.repositories] == ["history", "removed"]
    second_report = seal_target("container:box")
    assert [repository.changed for repository in second_report.repositories] == [False]
    exported_tar = run_command("docker", "exec", "box", "tar", "-c", "/repo", "/srv")
    assert project.find_leaked_markers(exported_tar) == set()
    assert_git_works(inspect_repository(docker))


def test_mounted_git_directory_is_refused(docker, root):
    load_image(docker, root)
    start_container(docker, "-v", f"{root}/repo/.git:/repo/.git")
    initial_state = snapshot_directory(root)
    with pytest.raises(ForgestoreError, match="is a mount"):
        seal_target("container:box", in_place=True)
    assert snapshot_directory(root) == initial_state


@pytest.mark.parametrize("option", ["--tmpfs=/tmp", "--mount=type=tmpfs,dst=/tmp"])
def test_repository_on_tmpfs_is_not_ignored(docker, root, option):
    load_image(docker, root)
    start_container(docker, option)
    assert seal_target("container:box").repositories
    docker("exec", "box", "cp", "-a", "/repo", "/tmp/copy")
    with pytest.raises(ForgestoreError, match="/tmp/copy"):
        seal_target("container:box", in_place=True)


def test_error_names_missing_container_or_image(docker, tmp_path):
    with pytest.raises(NotFoundError, match="no container box"):
        seal_target("container:box", in_place=True)
    with pytest.raises(NotFoundError, match="no image app:1"):
        seal_target("docker:app:1", output=tmp_path / "out.tar")


def test_hook_runs_command_only_after_sealing(docker, project):
    def run_hook(*arguments):
        path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        options = {"env": os.environ | {"PATH": path}, "capture_output": True, "text": True}
        process = subprocess.run(
            [PROJECT_ROOT / "hooks/seal-at-start", "container:box", *arguments], **options
        )
        return process.returncode, process.stdout

    assert run_hook("echo", "started") == (1, "")
    load_image(docker, project.root)
    start_container(docker)
    assert run_hook("docker", "exec", "box", "git", "branch") == (0, "* main\n")
    assert run_hook() == (0, "")
    assert_git_works(inspect_repository(docker))
