"""Collect the data of a report, without reading task files or fetching content."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import get_args

import msgspec

from forgestore.base.digest import Digest, parse_digest
from forgestore.catalog import content_roots, refs
from forgestore.catalog.bench import Bench
from forgestore.catalog.task_summary import UNAUDITED, UNGATED, Assessed
from forgestore.operations.query.stats import Rates, Stats, compute_group_rates, compute_stats
from forgestore.operations.query.status import Status, get_status
from forgestore.operations.report.growth import PoolSize, compute_pool_sizes
from forgestore.operations.workspace import Workspace
from forgestore.results.statistics import TaskScore
from forgestore.results.verdicts import VERDICTS, GateVerdict
from forgestore.storage.content.reachability import ObjectWalker
from forgestore.storage.history.revision import Revision
from forgestore.task import listing, loader


class StorageUsage(msgspec.Struct, frozen=True):
    """A store's size on disk, compared with the size of its content as uncompressed files.

    If `is_complete` is false, some content has not been fetched, so no saving is reported.
    """

    status: Status
    is_complete: bool

    @property
    def saved_bytes(self) -> int:
        return max(self.status.bytes_held - self.status.bytes_stored, 0) if self.is_complete else 0


def measure_storage(workspace: Workspace) -> StorageUsage:
    store_status = get_status(workspace)
    # Content can be absent only if the store has synced with a remote.
    is_complete = not store_status.absent
    if is_complete and workspace.history.read_tracking_refs():
        is_complete = _has_all_content(workspace)
    return StorageUsage(store_status, is_complete)


def _has_all_content(workspace: Workspace) -> bool:
    """Return whether every file of the pool and its images is stored locally.

    A listing may have been fetched without its files, and a task without its image.
    """
    main = workspace.resolve_ref("main")
    content = workspace.content
    image_files = content_roots.collect_image_roots(
        workspace.catalog.images.list_rows(main.revision)
    )
    file_digests: set[Digest] = {parse_digest(file.digest) for file in image_files}
    for task in main.list_tasks():
        with workspace.translate_read_errors(task):
            file_digests.update(
                entry.digest
                for entry in listing.get_file_entries(loader.read_listing(content, task))
            )
    return ObjectWalker([content]).has_all_objects(file_digests)


class ReportData(msgspec.Struct, frozen=True):
    """The variables of the report's template.

    `log` and `pool_sizes` end at the REF's revision. Audits, gates, results and `storage` are read
    from `main`. `ready_count` counts the tasks that are frozen, clean and gated. `scores` counts
    the attempted tasks by score. `common_values` contains the model and the run if all results
    share them; otherwise they are keys of `groups`.
    """

    ref: str
    bench: Bench | None
    tasks: list[Assessed]
    ready_count: int
    state_counts: dict[str, int]
    verdict_counts: dict[str, int]
    gate_counts: dict[str, int]
    stats: Stats
    groups: dict[str, list[Rates]]
    common_values: dict[str, str]
    scores: Counter[TaskScore]
    storage: StorageUsage
    pool_sizes: list[PoolSize]
    log: list[Revision]
    benches: list[Bench]


def collect_report_data(workspace: Workspace, ref: str) -> ReportData:
    selection = workspace.resolve_ref(ref)
    history = workspace.history
    tasks = workspace.assess_tasks(selection.list_tasks())
    results = workspace.read_results()
    results_by_task = workspace.catalog.group_results_by_task(workspace.get_head(), tasks, results)
    group_keys = [key for key in ("shape", "campaign") if any(getattr(task, key) for task in tasks)]
    values_by_key = {
        key: {
            getattr(result, key)
            for task_results in results_by_task.values()
            for result in task_results
        }
        for key in ("model", "run")
    }
    group_keys += [key for key in values_by_key if len(values_by_key[key]) > 1]
    log = history.list_revisions([selection.revision.revision] if selection.revision else [])
    ancestor_ids = {revision.revision for revision in log}
    bench_selections = (
        [selection]
        if selection.bench
        else refs.list_benches(workspace.catalog, history.read_refs())
    )
    return ReportData(
        ref=ref,
        bench=selection.bench,
        tasks=tasks,
        ready_count=sum(
            (task.state, task.verdict, task.gate) == ("frozen", "clean", "pass") for task in tasks
        ),
        state_counts=_count_in_order(("frozen", "unbuilt"), (task.state for task in tasks)),
        verdict_counts=_count_in_order(
            (*VERDICTS, UNAUDITED), (task.verdict or UNAUDITED for task in tasks)
        ),
        gate_counts=_count_in_order(
            (*get_args(GateVerdict), UNGATED), (task.gate or UNGATED for task in tasks)
        ),
        stats=compute_stats(workspace, ref, None, (), ()),
        groups={
            key: compute_group_rates(workspace, tasks, results_by_task, key)
            for key in group_keys
            if results_by_task
        },
        common_values={
            key: value
            for key in values_by_key
            if key not in group_keys
            for value in values_by_key[key]
            if value
        },
        scores=Counter(TaskScore(task.solved, task.attempted) for task in tasks if task.attempted),
        storage=measure_storage(workspace),
        pool_sizes=compute_pool_sizes(workspace.catalog, selection.revision),
        log=log,
        benches=sorted(
            (
                bench_selection.bench
                for bench_selection in bench_selections
                if bench_selection.bench and bench_selection.bench.revision in ancestor_ids
            ),
            key=lambda bench: bench.time,
            reverse=True,
        ),
    )


def _count_in_order(order: Sequence[str], values: Iterable[str]) -> dict[str, int]:
    """Count `values`, with the keys in `order` first.

    `order[0]` is the successful outcome, so it is included even if its count is 0.
    """
    value_counts = Counter(values)
    return {
        value: value_counts[value]
        for value in (*order, *value_counts)
        if value_counts[value] or value == order[0]
    }
