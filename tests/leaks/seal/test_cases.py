"""Test sealing the common cases as directories."""

import shutil

import pytest

from tests.helpers.common import snapshot_directory
from tests.leaks.seal.cases import CASES, build_case, find_leaks, find_regressions, get_seal_mode
from tests.leaks.seal.support import assert_case_seals, seal_in_place


@pytest.mark.parametrize("name", CASES)
def test_case_is_sealed_deterministically(tmp_path, name):
    directory = build_case(tmp_path / "case", name)
    backup = tmp_path / "backup"
    assert bool(find_leaks(directory)) == (name != "clean")
    shutil.copytree(directory, backup, symlinks=True)
    assert_case_seals(directory)
    first_snapshot = snapshot_directory(directory)
    shutil.rmtree(directory)
    seal_in_place(backup.rename(directory), get_seal_mode(directory))
    assert snapshot_directory(directory) == first_snapshot


def test_oracle_detects_regressions(tmp_path):
    build_case(tmp_path, "clean")
    assert find_regressions(tmp_path) == []
    (tmp_path / "repo/.git/refs/tags/v1.0").unlink()
    (tmp_path / "repo/README").write_text("changed")
    subjects = [line.split()[1] for line in find_regressions(tmp_path)]
    assert subjects == ["describe", "status", "tree:"]
