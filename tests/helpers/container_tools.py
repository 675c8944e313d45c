"""Run the container tools that serve as test oracles, without network access."""

import json
import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

import pytest

from tests.helpers.common import make_tar
from tests.helpers.images import make_docker_archive_files
from tests.image.layers import make_directory, make_file, make_layer, make_symlink


def run_command(*command, input=None):
    process = subprocess.run(command, input=input, capture_output=True, timeout=180)
    assert process.returncode == 0, (command, process.stdout[-2000:], process.stderr[-2000:])
    return process.stdout


def run_offline(*command):
    if os.geteuid() != 0 or not shutil.which("unshare"):
        pytest.skip("network isolation requires root and unshare")
    return run_command("unshare", "-n", *command).decode()


class DockerCli:
    def __call__(self, *arguments, input=None):
        return run_command("docker", *arguments, input=input).decode().strip()

    def remove_all(self):
        if containers := self("ps", "-aq").split():
            self("rm", "-f", *containers)
        if self.list_image_ids():
            self("image", "prune", "-af")

    def list_image_ids(self):
        return set(self("images", "-aq", "--no-trunc").split())

    def list_tags(self):
        lines = self("images", "--no-trunc", "--format", "{{.Repository}}:{{.Tag}} {{.ID}}")
        return dict(line.split() for line in lines.splitlines())

    def inspect_image(self, name):
        return json.loads(self("image", "inspect", name))[0]

    def load_image(self, layers, tags=(), **settings):
        self("load", input=make_tar(make_docker_archive_files(layers, tags, **settings)))

    def run_container(self, name, *command):
        return self("run", "--rm", "--pull=never", "--network=none", name, *command)

    def export_filesystem(self, name):
        container = self("create", "--pull=never", "--network=none", name, "none")
        return run_command("docker", "export", container)


@cache
def make_shell_layer():
    """Return a layer with busybox and bash, the only programs that Harbor's oracle agent needs."""
    busybox = shutil.which("busybox")
    bash = shutil.which("bash")
    if not busybox:
        pytest.skip("busybox-static is not installed")
    libraries = re.findall(r"/\S+", run_command("ldd", bash).decode())
    library_files = {library_path[1:]: library_path for library_path in libraries}
    programs = {"bin/busybox": busybox, "bin/bash": bash} | library_files
    applets = set(run_command(busybox, "--list").decode().split()) - {"busybox", "bash"}
    return make_layer(
        *(make_file(name, Path(path).read_bytes(), mode=0o755) for name, path in programs.items()),
        *(make_symlink(f"bin/{name}", "busybox") for name in sorted(applets)),
        make_file("etc/passwd", b"root:x:0:0::/root:/bin/sh\n"),
        make_directory("tmp", mode=0o1777),
    )


@cache
def make_git_layer():
    """Return a layer with the host's git and its libraries, which suffice for built-in commands."""
    git_path = shutil.which("git")
    libraries = re.findall(r"/\S+", run_command("ldd", git_path).decode())
    library_files = {os.path.normpath(library_path)[1:]: library_path for library_path in libraries}
    programs = {"bin/git": git_path} | library_files
    return make_layer(
        *(make_file(name, Path(path).read_bytes(), mode=0o755) for name, path in programs.items())
    )
