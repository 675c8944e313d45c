"""Helpers that seal a directory and check the result."""

import os
import shutil

import pytest

from forgestore import seal_target
from tests.helpers.common import PROJECT_ROOT, snapshot_directory
from tests.leaks.seal import rare_cases
from tests.leaks.seal.cases import CASES, build_case, find_leaks, find_regressions, get_seal_mode
from tests.leaks.seal.rare_cases import RARE_CASES, RECENT_GIT_CASES, SEAL_ONLY_CASES


def seal_in_place(directory, mode="history"):
    return seal_target(directory, mode=mode, in_place=True)


def assert_case_seals(directory):
    """Assert that one run seals the case completely, and that a second run changes nothing."""
    result = seal_in_place(directory, get_seal_mode(directory))
    sealed_snapshot = snapshot_directory(directory)
    second_result = seal_in_place(directory, get_seal_mode(directory))
    assert snapshot_directory(directory) == sealed_snapshot
    changed_paths = [
        repository.path for repository in second_result.repositories if repository.changed
    ]
    assert changed_paths == []
    assert (find_leaks(directory), find_regressions(directory)) == ([], [])
    return result


def use_recent_git(monkeypatch):
    bin_directory = PROJECT_ROOT / "build/git/bin"
    if not (bin_directory / "git").exists():
        pytest.skip("`make containers` installs a recent git")
    monkeypatch.setenv("PATH", str(bin_directory), prepend=os.pathsep)


def build_or_skip_case(directory, name, monkeypatch):
    """Build a common or a rare case, or skip the test if a required program is missing."""
    if name in RECENT_GIT_CASES:
        use_recent_git(monkeypatch)
    if name.startswith("lfs") and name in RARE_CASES and not shutil.which("git-lfs"):
        pytest.skip("needs git-lfs")
    if name == "another-owner" and os.geteuid():
        # Only root can change a file's owner.
        monkeypatch.setattr(rare_cases, "OWNER_UID", os.geteuid())
    return build_case(
        directory, name, cases=CASES | RARE_CASES | RECENT_GIT_CASES | SEAL_ONLY_CASES
    )
