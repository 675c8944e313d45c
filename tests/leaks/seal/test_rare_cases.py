"""Test sealing the rare repository layouts as directories."""

import pytest

from tests.leaks.seal.cases import find_leaks
from tests.leaks.seal.rare_cases import RARE_CASES, RECENT_GIT_CASES, SEAL_ONLY_CASES
from tests.leaks.seal.support import assert_case_seals, build_or_skip_case


@pytest.mark.parametrize("name", RARE_CASES | RECENT_GIT_CASES | SEAL_ONLY_CASES)
def test_rare_layout_is_sealed(tmp_path, monkeypatch, name):
    assert find_leaks(build_or_skip_case(tmp_path, name, monkeypatch))
    assert_case_seals(tmp_path)
