"""The `remote`, `push`, `pull` and `clone` commands."""

from collections.abc import Sequence
from operator import itemgetter
from pathlib import Path
from typing import Literal

import click

import forgestore
from forgestore.base.formatting import abbreviate_id, escape_controls, format_count, format_size
from forgestore_cli import options, tables
from forgestore_cli.app import App, command


@command("add")
@click.argument("name")
@click.argument("url")
def add_remote(app: App, name: str, url: str) -> None:
    """Add the remote at URL under a name. The remote named origin is the default."""
    saved_url = app.store.remote_add(name, url)
    app.print_result({"name": name, "url": saved_url}, [f"{name} is {escape_controls(saved_url)}"])


@command("ls")
def list_remotes(app: App) -> None:
    """List the remotes."""
    rows = [{"name": name, "url": url} for name, url in app.store.remotes().items()]
    app.print_result(
        rows, tables.format_table(rows, {"REMOTE": itemgetter("name"), "URL": itemgetter("url")})
    )


@command("rm")
@click.argument("name", type=options.REMOTE)
@click.option("--force", is_flag=True, help="Remove it even if no other copy of content is left.")
def remove_remote(app: App, name: str, force: bool) -> None:
    """Remove a remote's name. Nothing on the remote changes.

    This is refused while the store needs content that it has not fetched or has evicted, and that
    no other named remote lists.
    """
    url = app.store.remote_rm(name, force=force)
    app.print_result(
        {"name": name, "url": url},
        [f"Removed {escape_controls(name)}, which was {escape_controls(url)}"],
    )


remote_group = click.Group(
    "remote", [add_remote, list_remotes, remove_remote], help="Add, list and remove remotes."
)


@command("push")
@click.argument("remote", required=False, type=options.REMOTE)
@click.option("--restore", is_flag=True, help="Push again what a rolled-back remote is missing.")
@click.option(
    "--verify", is_flag=True, help="Verify the remote's packs, and replace corrupt packs."
)
def push_store(app: App, remote: str | None, restore: bool, verify: bool) -> None:
    """Send revisions, benches and their content to a remote, by name or URL.

    Only what the remote is missing is sent, so an interrupted push resumes where it stopped.
    """
    result = app.store.push(remote, restore=restore, verify=verify)
    app.print_result(
        result, [f"Pushed {_format_transfer(result)} to {escape_controls(result.remote)}"]
    )


@command("pull")
@click.argument("remote", required=False, type=options.REMOTE)
@click.option(
    "--bench",
    "benches",
    multiple=True,
    type=options.BENCH,
    help="Also fetch this bench's content.",
)
@click.option("--all", "everything", is_flag=True, help="Also fetch the content of every revision.")
@click.option("--ours", is_flag=True, help="Keep our version of a task that both sides changed.")
@click.option(
    "--theirs", is_flag=True, help="Keep the remote's version of a task that both sides changed."
)
@options.trust
def pull_remote(
    app: App,
    remote: str | None,
    benches: Sequence[str],
    everything: bool,
    ours: bool,
    theirs: bool,
    trust: Path | None,
) -> None:
    """Fetch a remote's history, and merge it into the local history."""
    if ours and theirs:
        raise click.UsageError("pass --ours or --theirs, not both")
    prefer: Literal["ours", "theirs"] | None = None
    if ours or theirs:
        prefer = "ours" if ours else "theirs"
    result = app.store.pull(
        remote, benches=benches, everything=everything, prefer=prefer, trust=trust
    )
    lines = [f"Pulled {_format_transfer(result)} from {escape_controls(result.remote)}"]
    if result.merged:
        lines.append(f"Revision {abbreviate_id(result.revision)} merges the two histories")
    app.print_result(result, lines)


@command("clone")
@click.argument("url")
@options.trust
def clone_remote(app: App, url: str, trust: Path | None) -> None:
    """Create a store from a remote's history. Content is fetched when it is needed."""
    store_path = app.store_path or ".forgestore"
    status = forgestore.Store.clone(url, store_path, trust=trust, progress=app.progress).status()
    benches_text = format_count(status.benches, "bench", "benches")
    counts_text = f"{format_count(status.tasks, 'task')} and {benches_text}"
    app.print_result(
        status, [f"Cloned the history of {counts_text} into {escape_controls(status.path)}"]
    )


def _format_transfer(result: forgestore.Pushed | forgestore.Pulled) -> str:
    benches_text = format_count(len(result.benches), "bench", "benches")
    revisions_text = format_count(result.revisions, "revision")
    return f"{revisions_text}, {benches_text} and {format_size(result.bytes)} of content"
