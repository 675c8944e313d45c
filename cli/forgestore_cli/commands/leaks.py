"""The `seal` and `audit` commands."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import click

import forgestore
from forgestore.base.formatting import (
    abbreviate_id,
    escape_controls,
    format_count,
    format_counts,
    format_names,
)
from forgestore.base.seal_mode import Mode
from forgestore_cli import options
from forgestore_cli.app import EXIT_CHECK_FAILED, EXIT_FAILURE, App, command

_MAX_LISTED_ITEMS = 8
_VERDICT_COLORS = {"leak": "red", "unproven": "yellow"}


@command("seal")
@click.argument("target", type=options.SOURCE)
@click.option("--mode", type=options.MODE, default="auto", help="How much history to keep.")
@click.option("--task", type=options.PATH, help="The package that the seal must not break.")
@click.option("--in-place", is_flag=True, help="Modify a directory or a container.")
@click.option("-o", "--output", type=options.PATH, metavar="FILE", help="The file to write.")
@click.option("--tag", metavar="NAME", help="The sealed image's name, in the engine or in FILE.")
def seal_target(
    app: App,
    target: str,
    mode: Mode,
    task: Path | None,
    in_place: bool,
    output: Path | None,
    tag: str | None,
) -> int:
    """Remove the commits after HEAD from every .git in TARGET. Needs no store.

    For a tar or an image SOURCE, a sealed copy is written to -o, or to the engine as --tag. A
    directory or a running container:NAME is modified only with --in-place. Without that option, the
    command lists what it would delete.
    """
    result = forgestore.seal_target(
        target, mode=mode, task=task, in_place=in_place, output=output, tag=tag
    )
    app.print_notes(result.notes)
    lines = list(format_sealed_repositories(result.repositories)) or ["No repository was sealed"]
    lines += [f"Image {image.id}" for image in result.images]
    if output or tag:
        lines.append(f"Wrote {escape_controls(output or tag)}")
    app.print_result(result, lines)
    if not result.applied:
        app.print_hint(
            "nothing was changed; --in-place applies these changes, and cannot be undone"
        )
    return 0 if result.applied else EXIT_FAILURE


@command("audit")
@options.task_ids
@options.at_ref
@options.where
@click.option(
    "--target",
    type=options.SOURCE,
    metavar="TARGET",
    help="Audit any target that `seal` accepts. Needs no store.",
)
@click.option("--task", type=options.PATH, help="The package whose solution to search TARGET for.")
@options.ray
@options.remote
def audit_tasks(
    app: App,
    ids: Sequence[str],
    at: str,
    where: Sequence[str],
    target: str | None,
    task: Path | None,
    ray: str | None,
    remote: str | None,
) -> int:
    """Search for each task's solution in everything that its agent can read.

    The verdict is clean, unproven or leak, and only a leak exits with status 4. The verdicts of
    stored tasks are recorded.
    """
    if target is None and task is not None:
        raise click.UsageError("--task requires --target")
    if target is not None and (ids or where or ray or remote or at != "main"):
        raise click.UsageError("--target takes no stored tasks; name a package with --task")
    if target is None:
        result = app.store.audit(ids or None, at=at, where=where, ray=ray, remote=remote)
    else:
        result = forgestore.audit_target(target, task=task)
    app.print_result(result, _format_audits(result.tasks, target))
    return EXIT_CHECK_FAILED if result.verdict == "leak" else 0


def _format_audits(tasks: Sequence[forgestore.Judged], target: str | None) -> Iterator[str]:
    """Yield the output lines for the audited `tasks`.

    With more than `_MAX_LISTED_ITEMS` tasks, those that have only notes are counted, not listed.
    """
    ids_with_notes = []
    for task in tasks:
        has_only_notes = all(finding.strength == "note" for finding in task.findings)
        if len(tasks) <= _MAX_LISTED_ITEMS or not has_only_notes:
            name = click.style(escape_controls(task.task_id or target), bold=True)
            yield f"{name}: {_format_verdict(task)}"
            yield from format_findings(task.findings)
        elif task.findings:
            ids_with_notes.append(task.task_id)
    if ids_with_notes:
        count_text = format_count(len(ids_with_notes), "task")
        first_id = escape_controls(ids_with_notes[0])
        yield f"Notes on {count_text}, such as {first_id}, which `forgestore show` and --json list"
    if len(tasks) > 1:
        verdict_counts = Counter((task.verdict, task.reason or "") for task in tasks)
        for (verdict, reason), task_count in sorted(verdict_counts.items()):
            yield f"{task_count:,} {verdict}" + (f" (each because {reason})" if reason else "")


def _format_verdict(task: forgestore.Judged) -> str:
    return f"{task.verdict}, as {task.reason}" if task.reason else task.verdict


def format_verdict_counts(verdicts: Mapping[str, int]) -> list[str]:
    return [f"Audited: {format_counts(verdicts)}"] if verdicts else []


def format_findings(findings: Sequence[forgestore.Finding]) -> Iterator[str]:
    for finding in findings[:_MAX_LISTED_ITEMS]:
        layer_suffix = "" if finding.layer is None else f" (layer {finding.layer})"
        strength = "waived" if finding.waived is not None else finding.strength
        label = click.style(f"{strength:7}", fg=_VERDICT_COLORS.get(finding.verdict))
        location = f"{escape_controls(finding.path)}{layer_suffix}"
        yield f"  {label}  {location}: {escape_controls(finding.detail)}"
        yield f"           {escape_controls(finding.waived or finding.remedy)}"
        if finding.verdict != "clean":
            yield f"           {escape_controls(finding.digest)}"
    if len(findings) > _MAX_LISTED_ITEMS:
        count_text = format_count(len(findings) - _MAX_LISTED_ITEMS, "more finding")
        yield f"  {count_text}, which --json lists"


def format_sealed_repositories(repositories: Sequence[forgestore.Handled]) -> Iterator[str]:
    for repository in repositories:
        yield from _format_seal_action(repository)
        if repository.dropped_objects:
            yield f"  drops    {format_count(repository.dropped_objects, 'object')}"
        ref_names = [ref.removeprefix("refs/") for ref in repository.dropped_refs]
        yield from _format_names("drops", ref_names)
        yield from _format_names("drops", repository.dropped_files)
        yield from _format_names("deletes", repository.deleted)


def _format_seal_action(repository: forgestore.Handled) -> Iterator[str]:
    path = click.style(escape_controls(repository.path), bold=True)
    action = repository.action
    if repository.reason:
        yield f"{path}: {action}, as it {escape_controls(repository.reason)}"
    elif action == "removed":
        yield f"{path}: {action}"
    elif repository.changed:
        retained_counts = {
            "commit": repository.commits,
            "tag": len(repository.tags),
            "object": repository.objects,
        }
        yield f"{path}: {action}, at {abbreviate_id(repository.head)}"
        count_texts = (
            format_count(retained_count, noun) for noun, retained_count in retained_counts.items()
        )
        yield f"  keeps    {', '.join(count_texts)}"
    else:
        yield f"{path}: is sealed already"


def _format_names(verb: str, names: Sequence[str]) -> Iterator[str]:
    if names:
        yield f"  {verb:7}  {escape_controls(format_names(names, _MAX_LISTED_ITEMS))}"
