"""Compute the pool's task count over time, without reading the catalog of every revision."""

from datetime import datetime
from functools import cache
from itertools import accumulate
from typing import NamedTuple

from forgestore.catalog.catalog import Catalog
from forgestore.storage.history.merkle import MerkleNode, is_file
from forgestore.storage.history.revision import Revision

_MAX_POINTS = 200
_SIZE_PRESERVING_ACTIONS = ("audit", "build", "gate", "image add", "runs add")


class PoolSize(NamedTuple):
    """The number of tasks in the pool at one time."""

    time: datetime
    task_count: int


def compute_pool_sizes(catalog: Catalog, head: Revision | None) -> list[PoolSize]:
    """Return the pool size along the first-parent history of `head`, at up to `_MAX_POINTS` points.

    The ledger records only an upper bound on the tasks that a revision added, since some may have
    replaced others. If a range of revisions reached that bound, the sizes within it are derived
    without counting.
    """
    revisions = []
    while head:
        revisions.append(head)
        head = catalog.history.read_parent(head)
    if not revisions:
        return []
    revisions.reverse()
    upper_bounds = list(accumulate(map(_get_max_size_change, revisions)))
    point_count = min(len(revisions), _MAX_POINTS)
    sampled_indexes = [
        index * (len(revisions) - 1) // max(point_count - 1, 1) for index in range(point_count)
    ]
    trees = catalog.history.trees

    @cache
    def count_rows(node: MerkleNode | None, name: str = "") -> int:
        if node and is_file(name):
            return trees.read_file(node).count(b"\n")
        return sum(
            count_rows(child, child_name) for child_name, child in trees.get_children(node).items()
        )

    def compute_sizes(indexes: list[int]) -> list[int]:
        end_indexes = indexes[0], indexes[-1]
        first_offset, last_offset = (
            count_rows(catalog.live_tasks.find_root(revisions[index])) - upper_bounds[index]
            for index in end_indexes
        )
        if first_offset == last_offset:
            return [upper_bounds[index] + first_offset for index in indexes]
        midpoint = len(indexes) // 2
        return compute_sizes(indexes[:midpoint]) + compute_sizes(indexes[midpoint:])

    # Monotonic despite clock skew.
    times = accumulate((revisions[index].time for index in sampled_indexes), max)
    return list(map(PoolSize, times, compute_sizes(sampled_indexes), strict=True))


def _get_max_size_change(revision: Revision) -> int:
    """Return an upper bound on the change in pool size that `revision` made."""
    if revision.action in _SIZE_PRESERVING_ACTIONS:
        return 0
    return -revision.tasks if revision.action == "retire" else revision.tasks
