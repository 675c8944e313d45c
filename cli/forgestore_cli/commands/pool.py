"""The `init`, `add`, `check`, `retire` and `restore` commands."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import forgestore
from forgestore.base.formatting import abbreviate_id, escape_controls, format_count
from forgestore_cli import options
from forgestore_cli.app import EXIT_FAILURE, App, command
from forgestore_cli.commands import leaks


@command("init")
def init_store(app: App) -> None:
    """Create a store, in .forgestore or at --store."""
    store = forgestore.Store.init(app.store_path or ".forgestore")
    app.print_result(
        {"path": str(store.path)}, [f"The store is ready in {escape_controls(store.path)}"]
    )


@command("add")
@options.paths
@options.add_ingest_options
@click.option(
    "--image",
    type=options.SOURCE,
    metavar="SOURCE",
    help="The agent's final image: a SOURCE that `image add` accepts, or a stored image.",
)
@click.option("--update-sums", is_flag=True, help="Update a stale SHA256SUMS in the stored copy.")
@click.option("--dry-run", is_flag=True, help="Report what would happen, and store nothing.")
def add_tasks(app: App, paths: Sequence[Path], dry_run: bool, **options: Any) -> None:
    """Store every package at or below each PATH, as one revision.

    A task's id is the name of its directory. A task with an existing id replaces the stored task,
    and no revision is created if nothing changed. A task is frozen if the store has all its images.
    Its agent's image is then sealed and audited, and a leak is refused with exit status 4.
    """
    print_added(app, app.store.add(paths, dry_run=dry_run, **options), dry_run=dry_run)


def print_added(app: App, result: forgestore.Added, *, dry_run: bool = False) -> None:
    app.print_notes(result.notes)
    for problem in result.skipped:
        app.print_note(problem, "skipped")
    if result.still_retired:
        app.print_note(
            f"still retired, until changed or restored: {', '.join(result.still_retired)}"
        )
    counts_text = (
        f"{result.added:,} added, {result.replaced:,} replaced, {result.unchanged:,} unchanged"
    )
    outcome = f"Revision {abbreviate_id(result.revision)}" if result.revised else "No change"
    app.print_result(
        result,
        [
            f"{'Dry run' if dry_run else outcome}: {counts_text}",
            *leaks.format_verdict_counts(result.verdicts),
        ],
    )


@command("check")
@options.paths
def check_packages(app: App, paths: Sequence[Path]) -> int:
    """Validate the packages at or below each PATH without storing them. Needs no store."""
    result = forgestore.check(paths, progress=app.progress)
    app.print_notes(result.notes)
    summary = "all valid" if result.ok else format_count(len(result.problems), "problem")
    app.print_result(
        result,
        [
            *map(escape_controls, result.problems),
            f"{format_count(result.tasks, 'package')}: {summary}",
        ],
    )
    return 0 if result.ok else EXIT_FAILURE


@command("retire")
@options.task_ids
@options.where
@click.option(
    "-m", "--note", required=True, metavar="NOTE", help="The reason, for the revision log."
)
def retire_tasks(app: App, ids: Sequence[str], where: Sequence[str], note: str) -> None:
    """Remove tasks from the pool. Benches and earlier revisions keep them."""
    result = app.store.retire(ids, where=where, note=note)
    lines = [f"Revision {abbreviate_id(result.revision)}: {result.retired:,} retired"]
    lines += [
        f"The bench {name} still contains {format_count(len(task_ids), 'retired task')}"
        for name, task_ids in result.benches.items()
    ]
    app.print_result(result, lines)


@command("restore")
@click.argument("ids", nargs=-1, required=True, type=options.ANY_ID, metavar="ID...")
@click.option("--from", "source", type=options.REF, help="Restore the versions that REF has.")
@options.note
def restore_tasks(app: App, ids: Sequence[str], source: str | None, note: str | None) -> None:
    """Restore retired tasks, or earlier versions of tasks."""
    result = app.store.restore(ids, source=source, note=note)
    line = f"Revision {abbreviate_id(result.revision)}: {result.restored:,} restored"
    app.print_result(
        result, [line if result.restored else "No change: the pool has these versions"]
    )
