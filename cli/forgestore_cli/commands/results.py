"""The `runs`, `stats`, `compare` and `report` commands."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import click

import forgestore
from forgestore.base.formatting import (
    escape_controls,
    format_count,
    format_counts,
    format_size,
    truncate_text,
)
from forgestore_cli import options, tables
from forgestore_cli.app import EXIT_CHECK_FAILED, App, command

_MAX_REASON_LENGTH = 60


@command("add")
@options.paths
@click.option(
    "--name", metavar="RUN", help="The run to add to. The default name is derived from PATH."
)
@click.option("--at", type=options.REF, help="The bench or revision that was run.")
@options.note
def add_results(
    app: App, paths: Sequence[Path], name: str | None, at: str | None, note: str | None
) -> None:
    """Record agents' results, as one revision.

    A PATH contains Harbor jobs, swe-task-forge runs, mini-swe-agent trajectories with SWE-bench
    reports, or generic result records. Within a run, a later record of the same task and attempt
    replaces the earlier record. Harbor's oracle and nop jobs are recorded as a gate.
    """
    result = app.store.runs_add(paths, name=name, at=at, note=note)
    app.print_notes(result.notes)
    result_count = result.added - sum(result.gates.values())
    line = f"Recorded {format_count(result_count, 'result')}"
    if result.runs:
        line += f" in {escape_controls(', '.join(result.runs))}"
    if result.replaced:
        line += f"; {result.replaced:,} in place of earlier results"
    if result.gates:
        line += f"; gates: {format_counts(result.gates)}"
    if result.unmatched:
        line += f"; {format_count(len(result.unmatched), 'id')} unmatched"
    app.print_result(result, [line])


@command("ls")
def list_runs(app: App) -> None:
    """List the runs."""
    runs = app.store.runs()
    app.print_result(runs, _format_rates("RUN", runs))


@command("trace")
@click.argument("run", type=options.RUN)
@options.task_id
@click.option(
    "--attempt",
    metavar="NAME",
    help="The attempt, if there are several. `forgestore show` lists them.",
)
def print_trace(app: App, run: str, task_id: str, attempt: str | None) -> None:
    """Verify and print the trace of an attempt."""
    with app.store.trace(run, task_id, attempt=attempt) as file:
        if app.as_json:
            app.print_result({"trace": file.read().decode(errors="surrogateescape")}, [])
        else:
            app.print_file(file)


runs_group = click.Group(
    "runs",
    [add_results, list_runs, print_trace],
    help="Record and list agents' results, and print their traces.",
)


@command("stats")
@click.argument("ref", default="main", type=options.REF)
@click.option("--by", metavar="FIELD", help="Group by run, model, agent, or any key of --where.")
@click.option("--run", "names", multiple=True, type=options.RUN, help="Only this run.")
@options.where
def show_stats(
    app: App, ref: str, by: str | None, names: Sequence[str], where: Sequence[str]
) -> None:
    """Show the solve rates of the tasks of REF.

    An attempt that exceeded its budget counts as unsolved. An infrastructure error is not counted.
    """
    from msgspec.structs import replace

    result = app.store.stats(ref, by=by, runs=names, where=where)
    if result.stale:
        stale_text = format_count(result.stale, "result")
        app.print_note(f"excluded {stale_text} for other versions of these tasks")
    total = replace(result, value="(all)") if by else result
    lines = _format_rates((by or "").upper(), [*result.groups, total])
    pass_at_text = ", ".join(
        _format_pass_at(result, attempt_count) for attempt_count in result.pass_at
    )
    app.print_result(result, [*lines, pass_at_text] if pass_at_text else lines)


@command("compare")
@click.argument("before", type=options.RUN, metavar="RUN")
@click.argument("after", type=options.RUN, metavar="RUN")
def compare_runs(app: App, before: str, after: str) -> int:
    """Show the tasks whose status or reason differs between two runs.

    It exits with status 4 if a task that was solved in the first run is unsolved or missing in the
    second run.
    """
    result = app.store.compare(before, after)
    lines = tables.format_table(
        result.changed,
        {
            "TASK": lambda change: change.task_id,
            "BEFORE": lambda change: _format_status(change.before),
            "EARLIER REASON": lambda change: truncate_reason(change.before.reason),
            "AFTER": lambda change: _format_status(change.after),
            "REASON": lambda change: truncate_reason(change.after.reason),
            "NOTE": _format_change_notes,
        },
    )
    regressions_text = format_count(len(result.regressions), "regression")
    summary = (
        f"{len(result.changed):,} changed, {regressions_text}, "
        f"{len(result.missing):,} missing, {result.unchanged:,} unchanged"
    )
    app.print_result(result, [*lines, summary])
    return EXIT_CHECK_FAILED if result.regressions else 0


@command("report")
@click.argument("ref", default="main", type=options.REF)
@click.option(
    "-o",
    "--output",
    required=True,
    type=options.PATH,
    metavar="FILE",
    help="The HTML file to write.",
)
def write_report(app: App, ref: str, output: Path) -> None:
    """Write one self-contained HTML page about REF. It shows no solution."""
    result = app.store.report(output, ref)
    app.print_result(result, [f"Wrote {escape_controls(output)} ({format_size(result.bytes)})"])


def truncate_reason(reason: str | None) -> str | None:
    return reason and truncate_text(reason, _MAX_REASON_LENGTH)


def _format_status(task_result: forgestore.Standing) -> str:
    if task_result.attempted > 1:
        return f"{task_result.status} {task_result.solved}/{task_result.attempted}"
    return task_result.status


def _format_change_notes(change: forgestore.Change) -> str | None:
    note_flags = {"regression": change.regression, "other version": not change.same_version}
    return ", ".join(note for note, is_set in note_flags.items() if is_set) or None


def _format_pass_at(rates: forgestore.Rates, attempt_count: int) -> str:
    line = f"pass@{attempt_count} {rates.pass_at[attempt_count]:.1%}"
    task_count = rates.pass_at_tasks[attempt_count]
    if task_count < rates.pass_at_tasks[1]:
        return f"{line} (of {format_count(task_count, 'task')})"
    return line


def _format_rates(title: str, rows: Sequence[forgestore.Rates]) -> Iterator[str]:
    return tables.format_table(
        rows,
        {
            title: lambda row: row.value,
            ">TASKS": lambda row: f"{row.tasks:,}",
            ">SOLVED": lambda row: f"{row.solved:,}/{row.attempted:,}",
            ">RATE": lambda row: f"{row.rate:.1%}" if row.attempted else None,
            ">95% INTERVAL": lambda row: (
                f"{row.low:.1%} to {row.high:.1%}" if row.attempted else None
            ),
            ">STOPPED": lambda row: f"{row.stopped:,}",
            ">ERRORS": lambda row: f"{row.errors:,}",
            ">NO RECORD": lambda row: f"{row.unrecorded:,}",
        },
    )
