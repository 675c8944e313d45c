"""Test the digests by which waivers identify history that the audit cannot read."""

import hashlib

import pytest

from forgestore.git.repository import GitRepository
from tests.leaks.audit.support import audit_layers

UNSUPPORTED_CONFIG = "[core]\nrepositoryformatversion = 9\n"
# The scanner reports any repository. The history check reports only the task's checkouts.
UNREADABLE_REPOSITORIES = {
    "unsupported format": ("opt/cache.git", {"config": UNSUPPORTED_CONFIG}),
    "invalid HEAD": ("app/.git", {"refs/heads/main": "not an object id\n"}),
}


@pytest.fixture(params=UNREADABLE_REPOSITORIES)
def repository(request):
    """The path of an unreadable repository in the image, and its files by path."""
    directory, invalid_files = UNREADABLE_REPOSITORIES[request.param]
    files = {
        "HEAD": "ref: refs/heads/main\n",
        "config": "[core]\nrepositoryformatversion = 0\n",
        "refs/tags/.keep": "",
        "objects/info/packs": "\n",
    }
    return directory, {
        f"{directory}/{name}": text for name, text in (files | invalid_files).items()
    }


def compute_expected_digest(files):
    entries = sorted(f"/{path}\0{len(text)}\0".encode() for path, text in files.items())
    return f"sha256:{hashlib.sha256(b''.join(entries)).hexdigest()}"


def format_waiver(directory, files):
    digest = compute_expected_digest(files)
    waiver = f'{{path = "/{directory}", digest = "{digest}", reason = "test data"}}'
    return f"[metadata.forgestore]\nwaive = [{waiver}]\n"


def test_unreadable_repository_digest_covers_paths_and_sizes(tmp_path, repository):
    directory, files = repository
    findings = audit_layers(tmp_path, files).findings
    assert len(findings) == (2 if directory == "app/.git" else 1)
    assert {(finding.path, finding.kind, finding.digest) for finding in findings} == {
        (f"/{directory}", "unopened", compute_expected_digest(files))
    }


def test_waiver_applies_after_error_message_changes(tmp_path, repository, monkeypatch):
    def raise_other_error(self):
        raise ValueError("a reworded message")

    monkeypatch.setattr(GitRepository, "check_format", raise_other_error)
    directory, files = repository
    result = audit_layers(tmp_path, files, metadata=format_waiver(directory, files))
    assert any("a reworded message" in finding.detail for finding in result.findings)
    assert result.verdict == "clean"


def test_waiver_does_not_apply_to_other_repository_with_same_error(tmp_path, repository):
    directory, files = repository
    other_files = files | {f"{directory}/objects/info/packs": "P pack-1.pack\n"}
    result = audit_layers(tmp_path, other_files, metadata=format_waiver(directory, files))
    assert result.verdict == "unproven"
    assert not any(finding.waived for finding in result.findings)


def test_other_vcs_history_digest_covers_paths_and_sizes(tmp_path):
    files = {"app/.hg/requires": "store\n", "app/.hg/store/00changelog.i": "revisions"}
    [finding] = audit_layers(tmp_path, files).findings
    assert (finding.path, finding.digest) == ("/app/.hg", compute_expected_digest(files))
