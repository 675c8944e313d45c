"""Tests that the fuzz harnesses still work with the current parsers."""

import pytest

from tests.fuzz.harnesses import HARNESSES


@pytest.mark.parametrize("name", HARNESSES)
def test_harness_accepts_seeds_and_handles_truncated_seeds(name, tmp_path):
    check_input = HARNESSES[name].check_input
    seeds = list(HARNESSES[name].generate_seeds(tmp_path))
    assert seeds
    for seed in seeds:
        assert check_input(seed)
        check_input(seed[: len(seed) // 2])
