"""The `import` and `export` commands."""

from pathlib import Path
from typing import Any

import click

import forgestore
from forgestore.base.formatting import escape_controls, format_count
from forgestore_cli import options
from forgestore_cli.app import App, command
from forgestore_cli.commands import pool


@command("task-forge")
@click.argument("tasks", type=options.PATH)
@click.option(
    "--environments",
    type=options.PATH,
    metavar="DIR",
    help="The repository that contains the images.",
)
@options.add_ingest_options
def import_taskforge(app: App, tasks: Path, environments: Path | None, **options: Any) -> None:
    """Add a swe-task-forge pool from its task repository or from an offline pack."""
    pool.print_added(app, app.store.import_task_forge(tasks, environments=environments, **options))


@command("swebenchv2")
@click.argument("file", type=options.PATH)
@click.option(
    "--base",
    metavar="IMAGE",
    help="The tasks' base image, with bash, awk and tar. The default is python:3.12-slim.",
)
@options.add_ingest_options
def import_swebenchv2(app: App, file: Path, base: str | None, **options: Any) -> None:
    """Add each pull request as a task, scored by the similarity to the merged change."""
    pool.print_added(app, app.store.import_swebenchv2(file, base=base, **options))


@command("task-forge")
@options.directory
@options.at_ref
def export_taskforge(app: App, directory: Path, at: str) -> None:
    """Write swe-task-forge's repositories, as DIR/tasks, DIR/environments and DIR/benches."""
    _print_exported(app, app.store.export_task_forge(directory, at=at))


@command("harbor")
@click.argument("ref", type=options.REF)
@options.directory
@click.option(
    "--registry", metavar="REPO", help="Push the images to REPO, and reference them by digest."
)
@click.option(
    "--name", metavar="ORG/NAME", help="The dataset's name. The default is derived from REF."
)
def export_harbor(
    app: App, ref: str, directory: Path, registry: str | None, name: str | None
) -> None:
    """Write a Harbor dataset, with dataset.toml and registry.json."""
    _print_exported(app, app.store.export_harbor(ref, directory, registry=registry, name=name))


def _print_exported(app: App, result: forgestore.Exported) -> None:
    app.print_notes(result.notes)
    tasks_text = format_count(result.tasks, "task")
    counts_text = f"{tasks_text} and {format_count(result.images, 'image')}"
    app.print_result(
        result, [f"Exported {counts_text} to {escape_controls(result.path)}, verified"]
    )


import_group = click.Group(
    "import", [import_taskforge, import_swebenchv2], help="Import tasks from another layout."
)
export_group = click.Group(
    "export", [export_taskforge, export_harbor], help="Export tasks to another layout."
)
