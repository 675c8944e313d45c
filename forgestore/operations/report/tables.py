"""Encode the report's long tables as columns, which tables.js displays one page at a time."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal

import msgspec

from forgestore.base.formatting import abbreviate_id, format_ratio, format_time
from forgestore.catalog.bench import Bench
from forgestore.catalog.task_summary import UNAUDITED, UNGATED, Assessed
from forgestore.operations.report.formatting import format_percent, sanitize_text
from forgestore.storage.history.revision import Revision

ColumnKind = Literal["name", "text", "choice", "verdict", "code", "number", "rate"]

_MAX_LISTED_SHAPES = 5


class ReportColumn(msgspec.Struct, frozen=True):
    """A dictionary-encoded column.

    `texts` contains the distinct values in sort order. `codes` contains each row's index into
    `texts`, or -1 for no value. The script therefore sorts integers, and searches each distinct
    text only once.
    """

    title: str
    kind: ColumnKind
    texts: list[str]
    codes: list[int]


def build_task_columns(tasks: Sequence[Assessed]) -> list[ReportColumn]:
    return _drop_empty_columns(
        _build_column("Task", "name", (task.task_id for task in tasks)),
        _build_column("Shape", "choice", (task.shape for task in tasks)),
        _build_column("Campaign", "choice", (task.campaign for task in tasks)),
        _build_column("State", "verdict", (task.state for task in tasks)),
        _build_column(
            "Audit",
            "verdict",
            (
                task.verdict or UNAUDITED + _format_stale_suffix(task.stale_verdict)
                for task in tasks
            ),
        ),
        _build_column(
            "Gate",
            "verdict",
            (task.gate or UNGATED + _format_stale_suffix(task.stale_gate) for task in tasks),
        ),
        _build_column("Rate", "rate", (task.solve_rate for task in tasks), format_percent),
        _build_ratio_column(tasks),
        _build_count_column("Stops", (task.stopped or None for task in tasks)),
        _build_count_column("Errors", (task.errors or None for task in tasks)),
        _build_column("Labels", "text", map(_format_labels, tasks)),
        _build_column("Digest", "code", (abbreviate_id(task.digest) for task in tasks)),
    )


def build_ledger_columns(revisions: Sequence[Revision]) -> list[ReportColumn]:
    actions = (
        revision.action + (f" (allowed {revision.allowed})" if revision.allowed else "")
        for revision in revisions
    )
    return _drop_empty_columns(
        _build_column("When (UTC)", "code", (revision.time for revision in revisions), format_time),
        _build_column("Action", "choice", actions),
        _build_column("Campaign", "choice", (revision.campaign for revision in revisions)),
        _build_column("Pipeline", "text", (revision.pipeline for revision in revisions)),
        _build_count_column("Tasks", (revision.tasks for revision in revisions)),
        _build_ratio_column(revisions),
        _build_column("Shapes", "text", map(_format_shapes, revisions)),
        _build_column("Note", "text", (revision.note for revision in revisions)),
        _build_column(
            "Revision", "code", (abbreviate_id(revision.revision) for revision in revisions)
        ),
    )


def build_bench_columns(benches: Sequence[Bench]) -> list[ReportColumn]:
    count_fields = ("tasks", "unbuilt", "unproven", "leaks", "ungated", "failed")
    return _drop_empty_columns(
        _build_column("Bench", "name", (bench.name for bench in benches)),
        _build_column("Pinned (UTC)", "code", (bench.time for bench in benches), format_time),
        *(
            _build_count_column(field.title(), [getattr(bench, field) for bench in benches])
            for field in count_fields
        ),
        _build_column("Revision", "code", (abbreviate_id(bench.revision) for bench in benches)),
        _build_column("Digest", "code", (abbreviate_id(bench.digest) for bench in benches)),
    )


def _build_column(
    title: str,
    kind: ColumnKind,
    cell_values: Iterable[Any],
    format_value: Callable[[Any], str] = sanitize_text,
) -> ReportColumn:
    cells = list(cell_values)
    codes_by_value = {value: code for code, value in enumerate(sorted(set(cells) - {None, ""}))}
    return ReportColumn(
        title,
        kind,
        list(map(format_value, codes_by_value)),
        [codes_by_value.get(cell, -1) for cell in cells],
    )


def _build_count_column(title: str, cell_values: Iterable[int | None]) -> ReportColumn:
    return _build_column(title, "number", cell_values, "{:,}".format)


def _build_ratio_column(rows: Sequence[Assessed] | Sequence[Revision]) -> ReportColumn:
    solve_ratios = ((row.solved, row.attempted) if row.attempted else None for row in rows)
    return _build_column(
        "Solved", "number", solve_ratios, lambda solve_ratio: format_ratio(*solve_ratio) or ""
    )


def _drop_empty_columns(*columns: ReportColumn) -> list[ReportColumn]:
    return [column for column in columns if column.texts]


def _format_stale_suffix(stale_verdict: str | None) -> str:
    return f" (stale: {stale_verdict})" if stale_verdict else ""


def _format_shapes(revision: Revision) -> str:
    shape_texts = [f"{shape}: {task_count:,}" for shape, task_count in revision.shapes.items()]
    return ", ".join(
        [*shape_texts[:_MAX_LISTED_SHAPES], "…"]
        if len(shape_texts) > _MAX_LISTED_SHAPES
        else shape_texts
    )


def _format_labels(task: Assessed) -> str:
    return ", ".join(f"{key}={value}" for key, value in task.labels.items() if key != "shape")
