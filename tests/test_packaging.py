"""Test that a wheel and a git URL install a package that works outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests.helpers.common import PROJECT_ROOT, run_git

SOURCES = ["pyproject.toml", "README.md", "LICENSE", "forgestore", "cli", "tests", "docs"]


def run_command(*command, **options):
    process = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


@pytest.fixture
def source_repository(tmp_path):
    """A repository with a copy of the project, because a build writes into the source tree."""
    repository = tmp_path / "source"
    ignore_artifacts = shutil.ignore_patterns("__pycache__", "*.egg-info")
    repository.mkdir()
    for name in SOURCES:
        if (PROJECT_ROOT / name).is_dir():
            shutil.copytree(PROJECT_ROOT / name, repository / name, ignore=ignore_artifacts)
        else:
            shutil.copy(PROJECT_ROOT / name, repository)
    run_git(repository, "init")
    run_git(repository, "add", ".")
    run_git(repository, "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "copy")
    return repository


@pytest.mark.parametrize("install_source", ["wheel", "git"])
def test_installed_package_runs_the_main_job(source_repository, tmp_path, install_source):
    pip = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
    site_directory = tmp_path / "site"
    requirement = f"git+{source_repository.as_uri()}"
    if install_source == "wheel":
        run_command(*pip, "wheel", "--no-deps", "-w", tmp_path, source_repository)
        [requirement] = tmp_path.glob("*.whl")
    run_command(
        *pip, "install", "--no-deps", "--no-compile", "--target", site_directory, requirement
    )
    names = {path.name for path in site_directory.iterdir() if path.suffix != ".dist-info"}
    assert names == {"bin", "forgestore", "forgestore_cli"}
    assert (site_directory / "forgestore" / "py.typed").is_file()

    # Without `site`, Python finds the dependencies on this path and no editable install.
    path = os.pathsep.join(
        [str(site_directory), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    )

    def run_installed(*arguments):
        command = [sys.executable, "-S", site_directory / "bin" / "forgestore", *arguments]
        return run_command(*command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": path})

    run_installed("init")
    run_installed("add", source_repository / "docs" / "examples" / "pool")
    assert json.loads(run_installed("checkout", "main", "out", "--json"))["tasks"] == 3
    assert json.loads(run_installed("report", "-o", "report.html", "--json"))["tasks"] == 3
