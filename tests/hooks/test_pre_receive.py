"""Tests for hooks/pre-receive, using real pushes to a bare repository."""

import shutil
import subprocess

import pytest

from tests.git.signing.support import SshKeyPair, write_signers_file
from tests.helpers.common import PROJECT_ROOT, run_git

ALL_REFS = ("main", "refs/tags/*")


@pytest.fixture
def server(tmp_path):
    run_git(tmp_path, "init", "--bare", "--initial-branch=unborn", "server")
    shutil.copy(PROJECT_ROOT / "hooks/pre-receive", tmp_path / "server/hooks")
    return tmp_path / "server"


@pytest.fixture
def push_refs(store, server):
    """A function that pushes with standard git, and returns the hook's rejection messages."""

    def run_push(*refs):
        original_refs = run_git(server, "for-each-ref")
        command = ["git", "-C", store.path / "git", "push", "--force", server, *refs]
        process = subprocess.run(command, capture_output=True, text=True)
        messages = [
            line.strip()
            for line in process.stderr.splitlines()
            if line.startswith("remote: forgestore:")
        ]
        assert bool(messages) == bool(process.returncode), process.stderr
        assert not messages or run_git(server, "for-each-ref") == original_refs
        return "\n".join(messages)

    return run_push


@pytest.fixture
def owner_key(store, pool, server, push_refs, tmp_path):
    """The key of the only allowed signer, who has pushed a revision and the bench v1."""
    key = SshKeyPair(tmp_path / "owner")
    signers_file = write_signers_file(tmp_path / "signers", key)
    run_git(server, "config", "forgestore.allowedSigners", signers_file)
    key.configure_store(store).add(pool)
    store.pin("v1")
    assert push_refs(*ALL_REFS) == ""
    return key


def test_hook_rejects_history_rewrites_and_bench_changes(store, pool, push_refs):
    first_revision = store.add(pool).revision
    store.pin("v1")
    assert push_refs(*ALL_REFS, "main:content") == ""
    store.retire("alpha", note="easy")
    store.pin("team/v2")
    assert push_refs(*ALL_REFS, "main:content", "main:topic") == ""
    for ref, message in {
        f"{first_revision}:main": "main cannot be rewritten",
        f"{first_revision}:content": "content cannot be rewritten",
        ":main": "main cannot be deleted",
        ":content": "content cannot be deleted",
        "team/v2:refs/tags/v1": "v1 cannot be moved",
        ":refs/tags/team/v2": "team/v2 cannot be deleted",
    }.items():
        assert message in push_refs(ref)
    assert push_refs(f"{first_revision}:topic") == push_refs(":topic") == ""


def test_replace_ref_does_not_hide_rewrite(store, pool, push_refs):
    git_directory = store.path / "git"
    store.add(pool)
    orphan = run_git(git_directory, "commit-tree", "-m", "anew", "main^{tree}").strip()
    run_git(git_directory, "replace", "--graft", orphan, "main")
    assert push_refs("main", "refs/replace/*") == ""
    assert "cannot be rewritten" in push_refs(f"{orphan}:main")


@pytest.mark.parametrize("scenario", ["unsigned", "by an unknown key", "as another allowed signer"])
def test_new_revisions_and_benches_must_be_signed(store, owner_key, push_refs, tmp_path, scenario):
    other_key = SshKeyPair(tmp_path / "other")
    other_key.configure_store(store, owner_key.email)
    if scenario == "unsigned":
        store.config("signing.key", "")
    elif scenario == "as another allowed signer":
        write_signers_file(tmp_path / "signers", owner_key, other_key)
    store.pin("v2")
    invalid_revision = store.retire("alpha", note="easy").revision
    valid_revision = owner_key.configure_store(store).retire("beta", note="easy").revision
    store.pin("v3")
    assert push_refs("main:topic", "main:content") == ""
    assert "the bench v2 is not signed" in push_refs("v2")
    for message in (push_refs("main"), push_refs("v3")):
        assert invalid_revision in message
        assert valid_revision not in message


def test_bench_requires_tag_signed_under_its_name(owner_key, push_refs):
    assert "signed under another name" in push_refs("v1:refs/tags/v2")
    assert "v2 is not signed" in push_refs("main:refs/tags/v2")


@pytest.mark.parametrize("email", ["", "anyone@example.org"])
def test_hook_parses_allowed_signers_like_store(store, owner_key, push_refs, tmp_path, email):
    line = f'\ufeff"x y,*@example.org" namespaces="git" {owner_key.public_key}\r\n'
    (tmp_path / "signers").write_bytes(line.encode())
    owner_key.configure_store(store, email).retire("alpha", note="easy")
    store.pin("v2")
    assert push_refs(*ALL_REFS) == ""


def test_missing_allowed_signers_file_rejects_push(store, owner_key, push_refs, tmp_path):
    (tmp_path / "signers").unlink()
    store.retire("alpha", note="easy")
    assert "cannot be read" in push_refs("main")
