"""Tests for the computed values of the report's plots."""

import random
import re
from collections import Counter
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import Store
from forgestore.operations.report import growth, plots
from forgestore.operations.report.formatting import format_percent
from forgestore.results.statistics import TaskScore
from tests.helpers.common import make_task


def test_pool_sizes_match_ls_at_each_revision(store, tmp_path, monkeypatch):
    rng = random.Random(0)
    revisions = []

    def add_tasks(target_store, *names):
        files = {"instruction.md": str(rng.random())}
        tasks = [make_task(tmp_path / "pool" / name, files) for name in names]
        return target_store.add(tasks).revision

    for _ in range(5):
        revisions.append(add_tasks(store, *rng.sample("abcdefgh", 3)))
    revisions.append(store.retire([task.task_id for task in store.ls()[:3]], note="three").revision)
    revisions.append(store.restore(store.retired()[0].task_id).revision)
    store.push(tmp_path / "remote")
    clone = Store.clone(tmp_path / "remote", tmp_path / "other")
    add_tasks(clone, "x", "y")
    clone.retire(clone.ls()[0].task_id, note="there")
    clone.push()
    revisions.append(add_tasks(store, "z"))
    store.pull(tmp_path / "remote")
    revisions.append(store.status().revision)
    expected_counts = [len(store.ls(revision)) for revision in revisions]

    def compute_task_counts():
        with store._open_workspace() as workspace:
            pool_sizes = growth.compute_pool_sizes(
                workspace.catalog, workspace.resolve_ref("main").revision
            )
        return [size.task_count for size in pool_sizes]

    assert compute_task_counts() == expected_counts
    monkeypatch.setattr(growth, "_MAX_POINTS", 3)
    assert compute_task_counts() == expected_counts[::4]


@given(st.lists(st.tuples(st.integers(0, 10**8), st.integers(0, 10**7)), min_size=1))
def test_growth_curve_remains_within_view_box(points):
    start_time = datetime(2026, 1, 1, tzinfo=UTC)
    pool_sizes = [
        growth.PoolSize(start_time + timedelta(seconds=seconds), task_count)
        for seconds, task_count in sorted(points)
    ]
    curve = plots.build_growth_curve(pool_sizes)
    assert all(0 <= float(coordinate) <= 100 for coordinate in re.findall(r"[-\d.]+", curve.path))
    assert 2 <= len(curve.y_ticks) <= 7


@given(st.lists(st.lists(st.booleans(), min_size=1, max_size=40), min_size=1))
def test_histogram_counts_each_task_once_and_has_exact_end_bars(outcomes_by_task):
    scores = Counter(TaskScore(sum(outcomes), len(outcomes)) for outcomes in outcomes_by_task)
    bars = plots.build_rate_histogram(scores).bars
    assert sum(bar.task_count for bar in bars) == len(outcomes_by_task)
    assert all(bar.exact_count <= bar.task_count for bar in bars)
    unsolved_count = sum(not any(outcomes) for outcomes in outcomes_by_task)
    assert bars[0].task_count == bars[0].exact_count == unsolved_count
    assert bars[-1].task_count == sum(map(all, outcomes_by_task))


@pytest.mark.parametrize(
    ("fraction", "digits", "expected"),
    [(0, 0, "0%"), (1e-5, 1, "<0.1%"), (0.01, 0, "1%"), (0.9999, 1, ">99.9%"), (1, 0, "100%")],
)
def test_format_percent_does_not_round_to_0_or_100(fraction, digits, expected):
    assert format_percent(fraction, digits) == expected
