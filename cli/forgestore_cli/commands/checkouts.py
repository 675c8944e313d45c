"""The `checkout` and `verify` commands."""

from collections.abc import Sequence
from pathlib import Path

import click

import forgestore
from forgestore.base.formatting import escape_controls, format_count
from forgestore_cli import options
from forgestore_cli.app import EXIT_CORRUPTION, App, command
from forgestore_cli.commands.benches import warn_unbuilt


@command("checkout")
@click.argument("ref", type=options.REF)
@options.directory
@click.option("--task", "tasks", multiple=True, type=options.ID, help="Only this task.")
@click.option(
    "--from",
    "url",
    metavar="URL",
    help="Check out from this remote, using --store or else a store in the user's cache.",
)
@click.option("--load", is_flag=True, help="Also load the tasks' images into the engine.")
@options.trust
def checkout_ref(
    app: App,
    ref: str,
    directory: Path,
    tasks: Sequence[str],
    url: str | None,
    load: bool,
    trust: Path | None,
) -> None:
    """Write the tasks of REF into DIR and verify them, fetching any missing content.

    The command writes tasks/, MANIFEST.jsonl, SHA256SUMS and bench.json atomically. If DIR contains
    an unmodified checkout, it is updated. Any other non-empty DIR is refused.
    """
    if url is None:
        result = app.store.checkout(ref, directory, tasks=tasks or None, load=load, trust=trust)
    else:
        result = forgestore.checkout_from(
            url,
            ref,
            directory,
            tasks=tasks or None,
            load=load,
            trust=trust,
            store=app.store_path,
            progress=app.progress,
        )
    warn_unbuilt(app, result.unbuilt)
    for name in result.unloaded:
        app.print_note(f"not loaded, which --load would do: {name}")
    count_text = format_count(result.tasks, "task")
    line = f"Checked out {count_text} into {escape_controls(directory)}, verified"
    app.print_result(result, [line, *(f"Loaded {name}" for name in result.loaded), result.digest])


@command("verify")
@click.argument("directory", required=False, type=options.PATH, metavar="[DIR]")
@click.option(
    "--images", is_flag=True, help="Also hash the layers that the engine has for its images."
)
@click.option("--repair", is_flag=True, help="Repair the store first, using its remotes.")
def verify_content(app: App, directory: Path | None, images: bool, repair: bool) -> int:
    """Verify the checkout in DIR, or without DIR every byte of the store.

    Verifying a checkout needs no store. A repair keeps the valid objects of corrupt packs, and
    fetches the other objects. Content that no remote has is reported, with exit status 3: add its
    source again to restore it.
    """
    if directory and repair:
        raise click.UsageError(
            "--repair is for a store; delete a corrupt checkout, and check it out again"
        )
    if directory:
        result = forgestore.verify_folder(directory, images=images, progress=app.progress)
    else:
        result = app.store.verify(images=images, repair=repair)
    app.print_notes(result.notes)
    if result.absent:
        absent_text = format_count(result.absent, "task or image", "tasks and images")
        app.print_note(f"not fetched, and so not checked: {absent_text}")
    success_text = f"Verified {format_count(result.tasks, 'task')}"
    success_text += f" and {format_count(result.images, 'image')}" if result.images else ""
    failure_text = f"Failed: {format_count(len(result.problems), 'problem')}"
    summary = success_text if result.ok else failure_text
    app.print_result(
        result, [*map(escape_controls, result.problems), summary, *filter(None, [result.digest])]
    )
    if not (result.ok or directory):
        app.print_hint(
            _suggest_remedy(result.problems) if repair else "`--repair` repairs a store's own files"
        )
    return 0 if result.ok else EXIT_CORRUPTION


def _suggest_remedy(problems: Sequence[forgestore.Problem]) -> str:

    if any(problem.code == "absent" for problem in problems):
        return (
            "add the sources of these again, as they were first added, or name a remote that has "
            "them and repair again"
        )
    return "these cannot be repaired; restore the store's files from a backup, or clone it again"
