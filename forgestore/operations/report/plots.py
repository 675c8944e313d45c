"""Compute the geometry of the plots. Positions are percentages, so a plot fits any width."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from forgestore.operations.query.stats import Rates
from forgestore.operations.report.growth import PoolSize
from forgestore.results.statistics import TaskScore

_MAX_HISTOGRAM_STEPS = 10
_MAX_Y_INTERVALS = 6
_MAX_VISIBLE_GROUPS = 8
_MAX_GROUPS = 500


class AxisTick(NamedTuple):
    position: float
    label: str


class GrowthCurve(NamedTuple):
    """A step curve with its axis ticks. `path` is an SVG path in a 100 by 100 view box."""

    path: str
    y_ticks: list[AxisTick]
    x_ticks: list[AxisTick]


class HistogramBar(NamedTuple):
    """One bar of the histogram. `exact_count` excludes the tasks that were rounded to `rate`."""

    rate: float
    task_count: int
    exact_count: int


class RateHistogram(NamedTuple):
    """The distribution of tasks by solve rate.

    `mid_range_count` counts the tasks with a rate from 20% to 80%, and `single_attempt_count` those
    with one attempt.
    """

    bars: list[HistogramBar]
    mid_range_count: int
    single_attempt_count: int


class GroupRanking(NamedTuple):
    """Groups, partitioned by whether the page shows, collapses or omits them."""

    visible_groups: list[Rates]
    collapsed_groups: list[Rates]
    omitted_count: int


def build_growth_curve(pool_sizes: Sequence[PoolSize]) -> GrowthCurve:
    """Plot `sizes` against time, or at even spacing if they span less than an hour."""
    start_time = pool_sizes[0].time
    duration = pool_sizes[-1].time - pool_sizes[0].time
    if duration < timedelta(hours=1):
        positions = [100 * index / len(pool_sizes) for index in range(len(pool_sizes))]
        end_ticks = [AxisTick(0, "first revision"), AxisTick(positions[-1], "latest")]
        x_ticks = end_ticks[: len(pool_sizes)]
    else:
        last_position = 98  # below 100, so that the last step has a visible width
        positions = [
            last_position * ((pool_size.time - start_time) / duration) for pool_size in pool_sizes
        ]
        x_ticks = [
            AxisTick(
                last_position * index / 4,
                _format_tick_time(start_time + duration * index / 4, duration),
            )
            for index in range(5)
        ]
    max_task_count = max(1, *(pool_size.task_count for pool_size in pool_sizes))
    candidate_intervals = (digit * 10**power for power in range(12) for digit in (1, 2, 5))
    interval = next(
        interval
        for interval in candidate_intervals
        if interval * _MAX_Y_INTERVALS >= max_task_count
    )
    y_values = range(0, max_task_count + interval, interval)
    path_segments = (
        f"H{position:.2f}V{100 - 100 * pool_size.task_count / y_values[-1]:.2f}"
        for position, pool_size in zip(positions, pool_sizes, strict=True)
    )
    return GrowthCurve(
        f"M0 100{''.join(path_segments)}H100",
        [AxisTick(100 - 100 * y_value / y_values[-1], f"{y_value:,}") for y_value in y_values],
        x_ticks,
    )


def build_rate_histogram(scores: Counter[TaskScore]) -> RateHistogram:
    """Build a histogram with one bar for each rate that the most common attempt count allows.

    Any other bin width would cause aliasing. The first and last bars contain only rates of exactly
    0 and 1.
    """
    tasks_by_attempt_count = Counter[int]()
    for score, task_count in scores.items():
        tasks_by_attempt_count[score.attempted] += task_count
    step_count = min(max(tasks_by_attempt_count.most_common(1)[0][0], 2), _MAX_HISTOGRAM_STEPS)
    task_counts = Counter[int]()
    exact_counts = Counter[int]()
    mid_range_count = 0
    for (solved_count, attempt_count), task_count in scores.items():
        nearest_index = round(step_count * solved_count / attempt_count)
        bar_index = nearest_index
        if 0 < solved_count < attempt_count:
            bar_index = min(max(nearest_index, 1), step_count - 1)
        task_counts[bar_index] += task_count
        if nearest_index * attempt_count == step_count * solved_count:
            exact_counts[nearest_index] += task_count
        if 0.2 <= solved_count / attempt_count <= 0.8:
            mid_range_count += task_count
    bars = [
        HistogramBar(index / step_count, task_counts[index], exact_counts[index])
        for index in range(step_count + 1)
    ]
    return RateHistogram(bars, mid_range_count, tasks_by_attempt_count[1])


def rank_groups(groups: Sequence[Rates]) -> GroupRanking:
    """Partition `groups` by attempt count, and sort each partition by descending rate."""
    groups_by_size = sorted(groups, key=lambda group: (-group.attempted, -group.tasks))
    visible_groups, collapsed_groups = (
        sorted(partition, key=lambda group: (group.rate is None, -(group.rate or 0)))
        for partition in (
            groups_by_size[:_MAX_VISIBLE_GROUPS],
            groups_by_size[_MAX_VISIBLE_GROUPS:_MAX_GROUPS],
        )
    )
    return GroupRanking(visible_groups, collapsed_groups, len(groups_by_size[_MAX_GROUPS:]))


def _format_tick_time(time: datetime, duration: timedelta) -> str:
    return f"{time:%Y-%m-%d}" if duration > timedelta(days=4) else f"{time:%m-%d %H:%M}"
