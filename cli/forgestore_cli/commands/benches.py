"""The `pin`, `unpin`, `benches` and `overlap` commands."""

from collections.abc import Iterator, Sequence
from itertools import chain
from operator import itemgetter
from pathlib import Path

import click

import forgestore
from forgestore.base.formatting import abbreviate_id, escape_controls, format_count, format_time
from forgestore_cli import options, tables
from forgestore_cli.app import App, command

_ignore_option = click.option(
    "--ignore",
    multiple=True,
    metavar="KIND",
    help="Ignore one kind of overlap: id, digest, solution, patch or commit.",
)


@command("pin")
@click.argument("name")
@options.task_ids
@options.at_ref
@options.where
@click.option(
    "--ids-from", type=options.PATH, metavar="FILE", help="A file with an id on each line."
)
@click.option(
    "--exclude",
    multiple=True,
    type=options.BENCH,
    help="Exclude every task that overlaps BENCH.",
)
@_ignore_option
@click.option("--sample", type=click.IntRange(min=1), metavar="N", help="Pin a sample of N tasks.")
@click.option("--seed", metavar="S", help="The seed of the sample. The default is 0.")
@click.option(
    "--require",
    multiple=True,
    metavar="frozen,clean,gated",
    help="Refuse unless every task has these properties.",
)
@options.allow_leaks
@click.option("--allow-failed", is_flag=True, help="Accept failed gates, and record the override.")
def pin_bench(
    app: App,
    name: str,
    ids: Sequence[str],
    at: str,
    where: Sequence[str],
    ids_from: Path | None,
    exclude: Sequence[str],
    ignore: Sequence[str],
    sample: int | None,
    seed: str | None,
    require: Sequence[str],
    allow_leaks: bool,
    allow_failed: bool,
) -> None:
    """Pin a bench, by default of the entire pool.

    A bench never changes. Pinning the same tasks again does nothing, and pinning other tasks under
    the same name is refused. Tasks with no verdict are audited first. A leak or a failed gate is
    refused, with exit status 4.
    """
    from forgestore.operations.pin.selection import Trimmed

    if ignore and not exclude:
        raise click.UsageError("--ignore requires --exclude")
    if seed is not None and sample is None:
        raise click.UsageError("--seed requires --sample")
    bench = app.store.pin(
        name,
        ids or None,
        at=at,
        where=where,
        ids_from=ids_from,
        exclude=exclude,
        ignore=_split_commas(ignore),
        sample=sample,
        seed=seed or 0,
        require=_split_commas(require),
        allow_leaks=allow_leaks,
        allow_failed=allow_failed,
    )
    if isinstance(bench, Trimmed):
        excluded_text = format_count(bench.excluded, "task")
        app.print_note(f"excluded {excluded_text} shared with {' or '.join(exclude)}")
    warn_unbuilt(app, bench.unbuilt)
    if bench.unproven and (bench.leaks or bench.unproven != bench.unbuilt):
        app.print_note(
            f"{format_count(bench.unproven, 'unproven task')}; `forgestore show` says why"
        )
    if bench.ungated:
        app.print_note(f"{format_count(bench.ungated, 'ungated task')}: not proven to be solvable")
    if bench.failed:
        app.print_note(
            f"{format_count(bench.failed, 'task')} with a failed gate, allowed on record"
        )
    if bench.leaks:
        app.print_note(f"{format_count(bench.leaks, 'task')} with a leak, allowed on record")
    task_count_text = format_count(bench.tasks, "task")
    app.print_result(
        bench,
        [
            f"Pinned {name}: {task_count_text} of revision {abbreviate_id(bench.revision)}",
            bench.digest,
        ],
    )


@command("overlap")
@click.argument("first_ref", type=options.REF, metavar="REF")
@click.argument("second_ref", type=options.REF, metavar="REF")
@_ignore_option
def list_overlaps(app: App, first_ref: str, second_ref: str, ignore: Sequence[str]) -> None:
    """List the tasks of the first REF that overlap a task of the second REF.

    Two tasks overlap if they have the same id, digest, solution or source commit, or if the largest
    change in one task's patch is also in the other task's patch. `pin --exclude` excludes these
    tasks.
    """
    overlaps = app.store.overlap(first_ref, second_ref, ignore=_split_commas(ignore))
    rows = [row for overlap in overlaps for row in _build_overlap_rows(overlap)]
    lines = tables.format_table(
        rows, {"TASK": itemgetter(0), "SAME": itemgetter(1), "AS": itemgetter(2)}
    )
    count_text = format_count(len(overlaps), "task")
    summary = escape_controls(f"{count_text} of {first_ref} shared with {second_ref}")
    app.print_result(overlaps, chain(lines, [summary]))


def _build_overlap_rows(overlap: forgestore.Shared) -> Iterator[tuple[str, str, str]]:
    kinds_by_ids: dict[str, list[str]] = {}
    for match in overlap.matches:
        other_ids = ", ".join(match.others) + (" and more" if match.more else "")
        kind = f"commit {abbreviate_id(match.commit)}" if match.commit else match.by
        kinds_by_ids.setdefault(other_ids, []).append(kind)
    return (
        (overlap.task_id, ", ".join(kinds), other_ids) for other_ids, kinds in kinds_by_ids.items()
    )


@command("benches")
def list_benches(app: App) -> None:
    """List the benches."""
    benches = app.store.benches()
    lines = tables.format_table(
        benches,
        {
            "BENCH": lambda bench: bench.name,
            ">TASKS": lambda bench: bench.tasks,
            ">UNBUILT": lambda bench: bench.unbuilt,
            ">UNPROVEN": lambda bench: bench.unproven,
            ">UNGATED": lambda bench: bench.ungated,
            ">LEAKS": lambda bench: bench.leaks or None,
            ">FAILED": lambda bench: bench.failed or None,
            "DIGEST": lambda bench: abbreviate_id(bench.digest),
            "REVISION": lambda bench: abbreviate_id(bench.revision),
            "PINNED": lambda bench: format_time(bench.time.astimezone()),
            "SIGNED AS": lambda bench: bench.signing_key and bench.author,
        },
    )
    app.print_result(benches, lines)


@command("unpin")
@click.argument("name", type=options.BENCH)
def unpin_bench(app: App, name: str) -> None:
    """Remove a bench that was never pushed."""
    app.print_result(app.store.unpin(name), [f"Unpinned {name}"])


def _split_commas(option_values: Sequence[str]) -> list[str]:
    return [item.strip() for value in option_values for item in value.split(",")]


def warn_unbuilt(app: App, unbuilt_count: int) -> None:
    if unbuilt_count:
        count_text = format_count(unbuilt_count, "unbuilt task")
        app.print_note(f"{count_text}: not frozen, and not proven free of leaks")
