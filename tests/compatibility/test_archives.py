"""Tests that a store and a remote in every released format still open with all their data.

A failure means that existing stores would become unreadable: increment the format version and add a
migration. Never regenerate an archive.
"""

import json
import subprocess
from pathlib import Path

import pytest

from forgestore import Store
from forgestore.storage.layout import FORMAT_VERSION
from tests.compatibility.write_archive import describe_store, hash_directory
from tests.helpers.common import make_task


@pytest.fixture(params=range(1, FORMAT_VERSION + 1))
def expected_contents(request, tmp_path):
    """Extract the archive of one format into `tmp_path`, and return its expected.json."""
    archive = Path(__file__).with_name(f"format-{request.param}.tar.gz")
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    return json.loads((tmp_path / "expected.json").read_text())


@pytest.fixture(params=["store", "remote"])
def archived_store(request, expected_contents, tmp_path):
    """The archived store, or a full clone of the archived remote."""
    if request.param == "store":
        return Store(tmp_path / "store")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone", trust=tmp_path / "allowed_signers")
    clone.pull(everything=True)
    return clone


def test_archived_store_verifies_and_returns_original_contents(
    archived_store, expected_contents, tmp_path
):
    verification = archived_store.verify()
    assert (verification.ok, verification.absent) == (True, 0)
    assert describe_store(archived_store) == expected_contents["store"]
    archived_store.checkout("whole", tmp_path / "out")
    assert hash_directory(tmp_path / "out/tasks") == expected_contents["whole"]
    with archived_store.trace("night", "plain") as trace:
        assert trace.read() == b"a trace"
    archived_store.export_task_forge(tmp_path / "forge")
    assert '"judge": "kept"' in (tmp_path / "forge/tasks/MANIFEST.jsonl").read_text()


def test_archived_store_and_remote_accept_new_writes(expected_contents, tmp_path):
    store = Store(tmp_path / "store")
    store.add(make_task(tmp_path / "new"))
    store.gc()
    store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "clone")
    clone.pull(everything=True)
    assert clone.verify().ok
    assert {task.task_id for task in clone.ls()} == {"new", *expected_contents["store"]["tasks"]}
