"""Fixtures for the command-line tests."""

import pytest
from click.testing import CliRunner

from forgestore_cli.main import forgestore
from tests.helpers.common import make_tar, make_task
from tests.helpers.images import make_image


@pytest.fixture(autouse=True)
def _no_engine(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path_factory.getbasetemp()}/absent.sock")


@pytest.fixture
def cli(tmp_path, monkeypatch):
    """A function that runs a command in this process, in `tmp_path`, and checks its exit status."""
    monkeypatch.chdir(tmp_path)

    def invoke_command(*arguments, status=0, **options):
        result = CliRunner().invoke(
            forgestore, list(map(str, arguments)), catch_exceptions=False, **options
        )
        assert result.exit_code == status, result.output
        return result

    return invoke_command


@pytest.fixture
def populated_store(cli, pool):
    """A store in the working directory: v1 is pushed, beta changed, gamma retired, v2 unpushed."""
    cli("init")
    cli("add", "pool", "-m", "first", "--campaign", "spring", "--label", "split=train")
    cli("pin", "v1")
    cli("remote", "add", "origin", "remote")
    cli("push")
    make_task(pool / "beta", {"instruction.md": "Anew.\n"})
    cli("add", "pool", "--pipeline", "p2")
    cli("retire", "gamma", "-m", "too easy")
    cli("pin", "v2", "alpha")


@pytest.fixture
def image_id(cli, pool, tmp_path):
    """The id of app:1 from app.tar. The pool is added with this image, and pushed."""
    image_id = make_image(tmp_path / "app.tar", [make_tar({"a": b"one"})], ["app:1"])
    cli("init")
    cli("add", "pool", "--image", "app.tar")
    cli("push", "./remote")
    return image_id
