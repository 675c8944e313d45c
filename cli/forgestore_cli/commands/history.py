"""The `log`, `diff` and `status` commands."""

import sys
from collections.abc import Iterator, Sequence

import click

import forgestore
from forgestore.base.formatting import (
    abbreviate_id,
    escape_controls,
    format_count,
    format_counts,
    format_pairs,
    format_ratio,
    format_size,
    format_time,
)
from forgestore_cli import options, tables
from forgestore_cli.app import App, command

_CHANGE_LETTERS = {"added": "A", "removed": "D", "changed": "M", "mode": "X"}
_PATCH_COLORS = {"+": "green", "-": "red", "@": "cyan"}


@command("log")
@click.argument("task_id", required=False, type=options.ANY_ID, metavar="[ID]")
def show_log(app: App, task_id: str | None) -> None:
    """List the revisions, or those that changed one task, newest first."""
    revisions = app.store.log(task_id)
    app.print_result(revisions, format_revisions(revisions))


@command("diff")
@click.argument("old", type=options.REF, metavar="REF")
@click.argument("new", type=options.REF, metavar="REF")
@click.option("--patch", is_flag=True, help="Also show what changed inside the files.")
def show_diff(app: App, old: str, new: str, patch: bool) -> None:
    """Show the tasks added, removed and changed between two REFs."""
    result = app.store.diff(old, new, patch=patch)
    is_terminal = sys.stdout.isatty()
    app.print_result(result, _format_diff(result, is_terminal))
    if result.patch and not (is_terminal or app.as_json):  # write unescaped bytes to a pipe
        click.echo(result.patch.encode(errors="surrogateescape"), nl=False)


@command("status")
def show_status(app: App) -> None:
    """Show task counts and states, and the store's size on disk and uncompressed."""
    status = app.store.status()
    summary = {
        "store": status.path,
        "revision": abbreviate_id(status.revision),
        "revisions": f"{status.revisions:,}, {status.unpushed:,} not pushed",
        "tasks": ", ".join(filter(None, [f"{status.tasks:,}", format_counts(status.states)])),
        "verdicts": format_counts(status.verdicts) or None,
        "gates": format_counts(status.gates) or None,
        "not fetched": f"{status.absent:,}" if status.absent else None,
        "retired": f"{status.retired:,}",
        "benches": f"{status.benches:,}",
        "images": f"{status.images:,}" if status.images else None,
        "held": f"{format_size(status.bytes_held)} in {format_count(status.files, 'file')}",
        "stored": format_size(status.bytes_stored),
        "remotes": format_pairs(status.remotes),
    }
    app.print_result(status, tables.format_fields(summary))


def format_revisions(revisions: Sequence[forgestore.Revision]) -> Iterator[str]:
    return tables.format_table(
        revisions,
        {
            "REVISION": lambda row: abbreviate_id(row.revision),
            "WHEN": lambda row: format_time(row.time.astimezone()),
            "ACTION": lambda row: row.action + (f", allowing {row.allowed}" if row.allowed else ""),
            ">TASKS": lambda row: row.tasks,
            ">IMAGES": lambda row: row.images or None,
            "SHAPES": lambda row: format_counts(row.shapes) or None,
            ">SOLVED": lambda row: format_ratio(row.solved, row.attempted),
            "CAMPAIGN": lambda row: row.campaign,
            "PIPELINE": lambda row: row.pipeline,
            "SIGNED AS": lambda row: row.signing_key and row.author,
            "NOTE": lambda row: row.note,
        },
    )


def _format_diff(result: forgestore.Diff, is_terminal: bool) -> Iterator[str]:
    for task_id in result.added:
        yield click.style(f"A {escape_controls(task_id)}", fg="green")
    for task_id in result.removed:
        yield click.style(f"D {escape_controls(task_id)}", fg="red")
    for task_id, files in result.files.items():
        suffix = "" if files else " (labels or bases)"
        yield click.style(f"M {escape_controls(task_id)}{suffix}", fg="yellow")
        for file in files:
            yield f"    {_CHANGE_LETTERS[file.change]} {escape_controls(file.path)}"
    if result.patch and is_terminal:
        for line in result.patch.split("\n")[:-1]:
            yield click.style(tables.escape_line(line), fg=_PATCH_COLORS.get(line[:1]))
    ids_by_change = {"added": result.added, "removed": result.removed, "changed": result.changed}
    yield ", ".join(
        f"{len(task_ids):,} {change_type}" for change_type, task_ids in ids_by_change.items()
    )
