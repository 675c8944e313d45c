import os
import tempfile
from pathlib import Path

import pytest
from click.testing import CliRunner

from forgestore_cli.main import forgestore
from tests.image.archive_formats import save_and_read_image
from tests.leaks.policy.support import LeakTaskFactory, make_root_templates
from tests.leaks.seal.images.support import unpack_layers


@pytest.fixture(autouse=True)
def _disabled_fsync(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


@pytest.fixture(scope="session")
def root_templates(tmp_path_factory):
    return make_root_templates(tmp_path_factory.mktemp("roots"))


@pytest.fixture
def task_factory(root_templates, tmp_path):
    return LeakTaskFactory(root_templates, tmp_path)


@pytest.fixture
def unpack_agent_files(store, tmp_path):
    """A function that extracts the file system that a stored task's agent can read."""

    def unpack_task_image(task_id="a"):
        layers = save_and_read_image(store, store.show(task_id).env_id)[1]
        return unpack_layers(layers, Path(tempfile.mkdtemp(dir=tmp_path), "root"))

    return unpack_task_image


@pytest.fixture
def run_cli(store):
    """A function that runs a command on the store in this process and checks its exit status."""

    def invoke_command(*arguments, status=0):
        command_line = list(map(str, ["--store", store.path, *arguments]))
        result = CliRunner().invoke(forgestore, command_line, catch_exceptions=False, color=False)
        assert result.exit_code == status, result.output
        return result

    return invoke_command
