"""Format a pool's summary, benches and ledger as Markdown tables, escaping user text."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

from forgestore.base.encoding import replace_unprintable
from forgestore.base.formatting import (
    abbreviate_id,
    format_counts,
    format_ratio,
    format_time,
    truncate_text,
)
from forgestore.catalog.bench import Bench
from forgestore.catalog.task_summary import UNAUDITED, UNGATED, Assessed
from forgestore.storage.history.revision import Revision

MAX_ROWS = 100
_MAX_CELL_CHARS = 200
# Characters that start HTML, emphasis, code, a link, a table cell or a formula.
_MARKUP_CHARACTER = re.compile(
    r"[<>&\\`*\[\]|~$@]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.", re.I
)


def format_summary(tasks: Sequence[Assessed], retired_count: int) -> str:
    """Return a one-row table with the counts of `tasks` by state, audit verdict and gate."""
    columns: dict[str, Callable[[Sequence[Assessed]], object]] = {
        "Tasks": len,
        "States": lambda tasks: _format_counts(task.state for task in tasks),
        "Audits": lambda tasks: _format_counts(task.verdict or UNAUDITED for task in tasks),
        "Gates": lambda tasks: _format_counts(task.gate or UNGATED for task in tasks),
        "Solved": _format_solve_ratio,
        "Images": lambda tasks: len({image for task in tasks for image in task.image_ids}),
        "Retired": lambda _: retired_count,
    }
    return format_table([tasks], columns)


def format_sources(source_task_pairs: Iterable[tuple[str | None, Assessed]]) -> str:
    """Return a table with the task count and solve ratio of each source, largest first."""
    tasks_by_source = defaultdict[str, list[Assessed]](list)
    for source, task in source_task_pairs:
        tasks_by_source[source or "unknown"].append(task)
    columns: dict[str, Callable[[str], object]] = {
        "Sources": str,
        "Tasks": lambda source: len(tasks_by_source[source]),
        "Solved": lambda source: _format_solve_ratio(tasks_by_source[source]),
    }
    return format_table(
        sorted(tasks_by_source, key=lambda source: (-len(tasks_by_source[source]), source)),
        columns,
        "largest",
    )


def format_benches(benches: Iterable[Bench]) -> str:
    """Return a table of `benches`, newest first, with their verdict counts at pin time."""
    columns: dict[str, Callable[[Bench], object]] = {
        "Bench": lambda bench: bench.name,
        "Pinned (UTC)": lambda bench: format_time(bench.time),
        "Tasks": lambda bench: bench.tasks,
        "Unbuilt": lambda bench: bench.unbuilt,
        "Unproven": lambda bench: bench.unproven,
        "Leaks": lambda bench: bench.leaks,
        "Ungated": lambda bench: bench.ungated,
        "Failed": lambda bench: bench.failed,
        "Revision": lambda bench: abbreviate_id(bench.revision),
        "Digest": lambda bench: bench.digest,
    }
    return format_table(sorted(benches, key=lambda bench: bench.time, reverse=True), columns)


def format_ledger(log: Sequence[Revision]) -> str:
    """Return a table with one row for each revision in `log`."""
    columns: dict[str, Callable[[Revision], object]] = {
        "When (UTC)": lambda revision: format_time(revision.time),
        "Action": lambda revision: (
            revision.action + (f" (allowed {revision.allowed})" if revision.allowed else "")
        ),
        "Campaign": lambda revision: revision.campaign,
        "Pipeline": lambda revision: revision.pipeline,
        "Tasks": lambda revision: revision.tasks,
        "Shapes": lambda revision: ", ".join(
            f"{shape}: {task_count}" for shape, task_count in revision.shapes.items()
        ),
        "Solved": lambda revision: format_ratio(revision.solved, revision.attempted),
        "Revision": lambda revision: abbreviate_id(revision.revision),
        "Note": lambda revision: revision.note,
    }
    return format_table(log, columns)


def format_table[Row](
    rows: Sequence[Row], columns: Mapping[str, Callable[[Row], object]], order_label: str = "newest"
) -> str:
    """Return a table of the first `MAX_ROWS` rows, followed by the total if any are omitted."""
    body_rows = (
        [escape_markdown(get_value(row)) for get_value in columns.values()]
        for row in rows[:MAX_ROWS]
    )
    lines = [f"| {' | '.join(cells)} |" for cells in (columns, ["---"] * len(columns), *body_rows)]
    if len(rows) > MAX_ROWS:
        lines.append(f"\nThese are the {order_label} {MAX_ROWS} of {len(rows)}.")
    return "\n".join(lines)


def escape_markdown(value: object) -> str:
    """Return `value` on one line, with Markdown syntax replaced by character references."""
    truncated_text = "" if value is None else truncate_text(str(value), _MAX_CELL_CHARS)
    line = replace_unprintable(truncated_text)
    return _MARKUP_CHARACTER.sub(lambda match: f"&#{ord(match[0])};", line)


def _format_solve_ratio(tasks: Sequence[Assessed]) -> str | None:
    return format_ratio(sum(task.solved for task in tasks), sum(task.attempted for task in tasks))


def _format_counts(names: Iterable[str]) -> str:
    return format_counts(Counter(names))
