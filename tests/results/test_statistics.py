"""Test intervals and pass@k against published values, enumeration and simulation."""

import random
from collections import Counter
from itertools import combinations
from statistics import mean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore.results.statistics import TaskScore, compute_pass_at_k, compute_wilson_interval

scores = st.lists(
    st.integers(1, 7).flatmap(
        lambda total_count: st.builds(TaskScore, st.integers(0, total_count), st.just(total_count))
    ),
    min_size=1,
)


@pytest.mark.parametrize(
    # Newcombe, Statistics in Medicine 17 (1998), table II
    ("solved_count", "total_count", "lower_bound", "upper_bound"),
    [(81, 263, 0.2553, 0.3662), (15, 148, 0.0624, 0.1605), (0, 20, 0, 0.1611)],
)
def test_single_attempt_interval_matches_published_wilson_values(
    solved_count, total_count, lower_bound, upper_bound
):
    actual = compute_wilson_interval(
        +Counter({TaskScore(1, 1): solved_count, TaskScore(0, 1): total_count - solved_count})
    )
    assert actual == pytest.approx((lower_bound, upper_bound), abs=1e-4)


def test_repeated_outcomes_do_not_narrow_interval():
    single_attempt_interval = compute_wilson_interval(
        Counter({TaskScore(1, 1): 5, TaskScore(0, 1): 15})
    )
    repeated_attempt_interval = compute_wilson_interval(
        Counter({TaskScore(8, 8): 5, TaskScore(0, 8): 15})
    )
    assert repeated_attempt_interval == pytest.approx(single_attempt_interval)


def test_interval_covers_true_rate_for_heterogeneous_tasks():
    rng = random.Random(0)
    covered_count = 0
    for _ in range(400):
        rates = [rng.betavariate(0.4, 0.6) for _ in range(60)]
        lower_bound, upper_bound = compute_wilson_interval(
            Counter(TaskScore(sum(rng.random() < rate for _ in range(8)), 8) for rate in rates)
        )
        covered_count += lower_bound <= 0.4 <= upper_bound
    assert 0.92 <= covered_count / 400 <= 0.98


@given(scores)
def test_interval_contains_observed_rate(tasks):
    lower_bound, upper_bound = compute_wilson_interval(Counter(tasks))
    rate = sum(score.solved for score in tasks) / sum(score.attempted for score in tasks)
    assert 0 <= lower_bound <= rate <= upper_bound <= 1


@given(scores)
def test_pass_at_k_matches_enumeration(tasks):
    for k, (rate, task_count) in compute_pass_at_k(Counter(tasks)).items():
        sample_outcomes = [
            [min(sample) < task.solved for sample in combinations(range(task.attempted), k)]
            for task in tasks
            if task.attempted >= k
        ]
        assert rate == pytest.approx(mean(map(mean, sample_outcomes)))
        assert task_count == len(sample_outcomes)
