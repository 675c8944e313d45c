"""The `ls`, `show` and `cat` commands."""

import base64
from collections.abc import Iterator, Sequence

import click

import forgestore
from forgestore.base.formatting import abbreviate_id, format_pairs, format_ratio, format_size
from forgestore_cli import options, tables
from forgestore_cli.app import App, command
from forgestore_cli.commands import history, leaks, results


@command("ls")
@click.argument("ref", default="main", type=options.REF)
@options.where
def list_tasks(app: App, ref: str, where: Sequence[str]) -> None:
    """List the tasks of REF, by default main."""
    tasks = app.store.ls(ref, where=where)
    lines = tables.format_table(
        tasks,
        {
            "TASK": lambda task: task.task_id,
            "STATE": lambda task: task.state,
            "VERDICT": _format_verdict,
            "GATE": _format_gate,
            ">SOLVED": lambda task: format_ratio(task.solved, task.attempted),
            "DIGEST": lambda task: abbreviate_id(task.digest),
            "IMAGE": lambda task: task.env_id and abbreviate_id(task.env_id),
            ">FILES": lambda task: task.files,
            ">SIZE": lambda task: format_size(task.size),
            "CAMPAIGN": lambda task: task.campaign,
            "LABELS": lambda task: format_pairs(task.labels),
        },
    )
    app.print_result(tasks, lines)


@command("show")
@options.task_id
@options.at_ref
def show_task(app: App, task_id: str, at: str) -> None:
    """Show one task, with its files and its history."""
    task = app.store.show(task_id, at=at)
    summary = {
        "task": task.task_id,
        "state": f"{task.state}, retired" if task.retired else task.state,
        "seal": task.seal if task.seal != "off" else None,
        "verdict": _format_verdict(task),
        "since": task.audit and task.audit.reason,
        "gate": _format_gate(task),
        "gate's note": task.gated and task.gated.reason,
        "solved": format_ratio(task.solved, task.attempted),
        "digest": task.digest,
        "harbor digest": task.harbor_digest,
        "campaign": task.campaign,
        "pipeline": task.pipeline,
        "labels": format_pairs(task.labels),
        "benches": ", ".join(task.benches) or None,
    }
    summary |= {f"image of {binding.slot}": binding.image for binding in task.images}
    summary |= {f"base {name}": image for name, image in task.bases.items()}
    summary |= {f"metadata.{key}": value for key, value in task.metadata.items()}
    listing = tables.format_table(
        [entry for entry in task.entries if entry.kind != "folder"],
        {
            "KIND": lambda file: file.kind,
            ">SIZE": lambda file: format_size(file.size),
            "PATH": lambda file: f"{file.path} -> {file.target}" if file.target else file.path,
        },
    )
    findings = leaks.format_findings(task.audit.findings if task.audit else ())
    sections = (listing, _format_attempts(task.attempts), history.format_revisions(task.history))
    lines = [line for table in map(list, sections) if table for line in ("", *table)]
    app.print_result(task, [*tables.format_fields(summary), *findings, *lines])


@command("cat")
@options.task_id
@click.argument("path")
@options.at_ref
def print_file(app: App, task_id: str, path: str, at: str) -> None:
    """Verify and print the file PATH of a task."""
    with app.store.open(task_id, path, at=at) as file:
        if not app.as_json:
            app.print_file(file)
            return
        data = file.read()
    try:
        encoding = "utf-8"
        content = data.decode()
    except UnicodeDecodeError:
        encoding = "base64"
        content = base64.b64encode(data).decode()
    app.print_result(
        {"task_id": task_id, "path": path, "encoding": encoding, "content": content}, []
    )


def _format_verdict(task: forgestore.Assessed) -> str:
    suffix = f" (stale: {task.stale_verdict})" if task.stale_verdict else ""
    return (task.verdict or "unaudited") + suffix


def _format_gate(task: forgestore.Assessed) -> str | None:
    return f"ungated (stale: {task.stale_gate})" if task.stale_gate else task.gate


def _format_attempts(attempts: Sequence[forgestore.Attempt]) -> Iterator[str]:
    return tables.format_table(
        attempts,
        {
            "RUN": lambda row: row.run,
            "ATTEMPT": lambda row: row.attempt,
            "OUTCOME": lambda row: f"{row.outcome} (stale)" if row.stale else row.outcome,
            "MODEL": lambda row: row.model,
            ">STEPS": lambda row: row.steps,
            "REASON": lambda row: results.truncate_reason(row.reason),
        },
    )
