"""Confidence intervals and pass@k for solve rates."""

from collections import Counter
from math import comb, sqrt
from typing import NamedTuple

_Z_SCORE = 1.959964  # for a 95% interval
_REPORTED_K_VALUES = (1, 2, 3, 4, 5, 8, 10, 16, 20, 32, 50, 64, 100)


class TaskScore(NamedTuple):
    """The numbers of solved and total attempts at one task."""

    solved: int
    attempted: int


def compute_wilson_interval(scores: Counter[TaskScore]) -> tuple[float, float]:
    """Return the 95% Wilson interval for the proportion of attempts that solved their task.

    Attempts at one task are correlated, so this uses the effective sample size: the number of
    independent attempts with the same variance. With one attempt per task, it equals the attempt
    count.
    """
    solved_count = sum(score.solved * score_count for score, score_count in scores.items())
    attempt_count = sum(score.attempted * score_count for score, score_count in scores.items())
    rate = solved_count / attempt_count
    squared_error = sum(
        score_count * (score.solved - rate * score.attempted) ** 2
        for score, score_count in scores.items()
    )
    variance = squared_error / attempt_count**2
    if solved_count in (0, attempt_count):
        effective_size = float(scores.total())
    else:
        effective_size = rate * (1 - rate) / max(variance, rate * (1 - rate) / attempt_count)
    correction = _Z_SCORE**2 / effective_size
    center = (rate + correction / 2) / (1 + correction)
    standard_error = sqrt(rate * (1 - rate) / effective_size + correction / (4 * effective_size))
    half_width = _Z_SCORE * standard_error / (1 + correction)
    return (
        0.0 if solved_count == 0 else center - half_width,
        1.0 if solved_count == attempt_count else center + half_width,
    )


def compute_pass_at_k(scores: Counter[TaskScore]) -> dict[int, tuple[float, int]]:
    """Return the unbiased pass@k and its task count, over the tasks with at least k attempts."""
    max_attempts = max((score.attempted for score in scores), default=0)
    k_values = sorted({k for k in (*_REPORTED_K_VALUES, max_attempts) if 0 < k <= max_attempts})
    return {k: _compute_mean_pass_rate(scores, k) for k in k_values}


def _compute_mean_pass_rate(scores: Counter[TaskScore], k: int) -> tuple[float, int]:
    probabilities = [
        (1 - comb(score.attempted - score.solved, k) / comb(score.attempted, k), score_count)
        for score, score_count in scores.items()
        if score.attempted >= k
    ]
    task_count = sum(score_count for _, score_count in probabilities)
    probability_sum = sum(probability * score_count for probability, score_count in probabilities)
    return probability_sum / task_count, task_count
