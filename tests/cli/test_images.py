"""Tests for the image commands and options when no Docker engine is available."""

import json

import pytest

from tests.helpers.common import snapshot_directory

ERRORS_BY_COMMAND = {
    "image add nowhere.tar": "nowhere.tar",
    "image add pool": "pool",
    "image add pool/alpha/task.toml": "task.toml",
    "image save app:2 -o x.tar": "did you mean app:1",
    "image save app:1 -o pool": "not a regular file",
    "image load app:2": "no image app:2",
    "add pool --image nowhere.tar": "nowhere.tar",
}
ENGINE_COMMANDS = [
    "image add docker:app:1",
    "image load app:1",
    "add pool --image docker:app:1",
    "checkout main new --load",
    "checkout main new --from ./remote --load",
    "verify --images",
    "verify out --images",
]
ERRORS_BY_COMMAND |= dict.fromkeys(ENGINE_COMMANDS, "cannot connect to a Docker engine")


@pytest.mark.parametrize("command", ERRORS_BY_COMMAND)
def test_failed_command_prints_error_and_hint_and_changes_nothing(cli, image_id, tmp_path, command):
    cli("checkout", "main", "out")

    def read_state():
        packs = snapshot_directory(tmp_path / ".forgestore/packs")
        return cli("log").stdout, packs, set(tmp_path.iterdir())

    state_before = read_state()
    result = cli(*command.split(), status=1)
    assert (result.stdout, result.stderr[:7]) == ("", "error: ")
    assert ERRORS_BY_COMMAND[command] in result.stderr
    assert "\nhint: " in result.stderr
    assert json.loads(cli(*command.split(), "--json", status=1).stdout)["error"]
    state_after = read_state()
    assert state_after == state_before


@pytest.mark.parametrize("command", ["checkout v1 out --load", "verify --images"])
def test_pool_without_images_needs_no_engine(cli, populated_store, command):
    assert "error" not in json.loads(cli(*command.split(), "--json").stdout)


def test_checkout_lists_unloaded_images(cli, image_id):
    notes = cli("checkout", "main", "out").stderr
    assert image_id[7:19] in notes
    assert "--load" in notes


def test_listings_show_image_and_task_state(cli, image_id):
    [_, row] = cli("image", "ls").stdout.splitlines()
    assert {image_id[7:19], "app:1", "3"} <= set(row.split())
    tasks = json.loads(cli("ls", "--where", "state=frozen", "--json").stdout)
    assert [task["env_id"] for task in tasks] == [image_id] * 3
    assert image_id[7:19] in cli("show", "alpha").stdout


def test_saved_image_keeps_id_in_another_store(cli, image_id):
    cli("image", "save", image_id[7:15], "-o", "saved.tar")
    cli("--store", "other", "init")
    add_result = json.loads(cli("--store", "other", "image", "add", "saved.tar", "--json").stdout)
    added_ids = [(image["id"], image["source_id"]) for image in add_result["images"]]
    assert added_ids == [(image_id, image_id)]
