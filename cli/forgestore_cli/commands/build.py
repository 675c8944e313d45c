"""The `build` command."""

from collections.abc import Sequence

import click

from forgestore.base.formatting import abbreviate_id
from forgestore.base.seal_mode import Mode
from forgestore_cli import options
from forgestore_cli.app import EXIT_CHECK_FAILED, EXIT_FAILURE, App, command
from forgestore_cli.commands import leaks
from forgestore_cli.signals import handle_stop_signals


@command("build")
@options.task_ids
@options.where
@click.option("--rebuild", is_flag=True, help="Build frozen tasks too, without Docker's cache.")
@click.option(
    "--network",
    type=click.Choice(["none", "default", "host"]),
    help="The network of RUN steps. With none, no image is pulled either.",
)
@options.seal
@options.allow_leaks
@click.option("--skip-invalid", is_flag=True, help="Exit with status 0 even if some tasks fail.")
@options.jobs
@options.ray
@options.remote
def build_images(
    app: App,
    ids: Sequence[str],
    where: Sequence[str],
    rebuild: bool,
    network: str | None,
    seal: Mode,
    allow_leaks: bool,
    skip_invalid: bool,
    jobs: int | None,
    ray: str | None,
    remote: str | None,
) -> int:
    """Build the tasks' missing images, then seal, audit and freeze them.

    Completed work is kept, so running the same command again resumes it.
    """
    with handle_stop_signals():
        result = app.store.build(
            ids or None,
            where=where,
            rebuild=rebuild,
            network=network,
            seal=seal,
            allow_leaks=allow_leaks,
            jobs=jobs,
            ray=ray,
            remote=remote,
        )
    app.print_notes(result.notes)
    for problem in result.failed:
        [task_id] = problem.tasks
        location = "" if problem.path == task_id else f"{problem.path}: "
        app.print_note(f"{task_id}: {location}{problem.reason}", "failed", "red")
    counts_text = f"{result.frozen:,} frozen, {result.unchanged:,} unchanged"
    line = f"Revision {abbreviate_id(result.revision)}: {counts_text}"
    app.print_result(result, [line, *leaks.format_verdict_counts(result.verdicts)])
    if skip_invalid or not result.failed:
        return 0
    return EXIT_CHECK_FAILED if result.leaks else EXIT_FAILURE
