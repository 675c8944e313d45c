"""Read one task's record, logs and files, and the traces of its attempts."""

from typing import IO

import msgspec
from msgspec.structs import asdict, replace

from forgestore.base.digest import Digest, format_digest, parse_digest
from forgestore.base.encoding import to_bytes, to_text
from forgestore.catalog import commit, content_roots, refs
from forgestore.catalog.catalog import TaskEntry
from forgestore.catalog.content_roots import ContentRoot
from forgestore.catalog.evidence import Audit, Gate
from forgestore.catalog.task_summary import Assessed
from forgestore.errors import NotFoundError, format_suggestion
from forgestore.operations.query import attempts
from forgestore.operations.query.attempts import Attempt
from forgestore.operations.workspace import Workspace
from forgestore.storage.history.revision import Revision
from forgestore.task import listing
from forgestore.task.listing import EntryKind

_MAX_IN_MEMORY_BYTES = 16 << 20


class ShownFile(msgspec.Struct, frozen=True):
    """One entry of a task's listing: a file, a directory or a symlink."""

    path: str
    kind: EntryKind
    size: int
    digest: str | None
    target: str | None


class Shown(Assessed, frozen=True):
    """A task with its complete metadata, files, attempts and history.

    `benches` names the benches that contain this version of it. `audit` and `gated` are the records
    from which its `verdict` and `gate` come. `seal` is the seal mode that modified its agent's
    image, or `off`.
    """

    seal: str | None
    audit: Audit | None
    gated: Gate | None
    attempts: list[Attempt]
    retired: bool
    benches: list[str]
    entries: list[ShownFile]
    history: list[Revision]


def show_task(workspace: Workspace, task_id: str, ref: str) -> Shown:
    """Return the details of the task `task_id` at `ref`."""
    selection = workspace.resolve_ref(ref)
    task, is_retired = _find_task_entry(workspace, selection, task_id)
    [tree] = workspace.read_trees([task])
    [metadata] = workspace.read_full_metadata([task])
    bench_names = [
        bench.ref
        for bench in refs.list_benches(workspace.catalog, workspace.history.read_refs())
        if any(
            bench_task.listing == task.listing
            for bench_task in bench.find_tasks([task_id]).values()
        )
    ]
    entries = [
        ShownFile(
            to_text(entry.path),
            entry.kind,
            entry.size,
            format_digest(entry.digest) if entry.digest else None,
            to_text(entry.target) or None,
        )
        for entry in tree.listing
    ]
    images = selection.catalog.get_images(selection.revision, filter(None, [task.agent_image]))
    [assessed_task] = workspace.assess_tasks([task])
    return Shown(
        **asdict(replace(assessed_task, metadata=metadata, long_metadata=())),
        seal=images[0].seal if images else None,
        audit=workspace.find_audits([task]).get(task.digest),
        gated=workspace.find_gates([task]).get(task.digest),
        attempts=attempts.list_attempts(workspace, task),
        retired=is_retired,
        benches=bench_names,
        entries=entries,
        history=commit.list_task_revisions(workspace.catalog, selection.revision, task_id),
    )


def read_task_logs(workspace: Workspace, task_id: str, ref: str) -> dict[str, str]:
    """Return the task's build, failed rebuild and gate logs by name. Raise if it has none."""
    task, _ = _find_task_entry(workspace, workspace.resolve_ref(ref), task_id)
    build_records = workspace.catalog.builds.find_rows(workspace.get_head(), [task.digest])
    build_record = build_records.get(task.digest)
    gate_record = workspace.find_gates([task]).get(task.digest)
    candidate_logs = {
        "build": build_record.log if build_record else None,
        "failed rebuild": build_record.failed_rebuild if build_record else None,
        "gate": gate_record.log if gate_record else None,
    }
    logs = {name: log for name, log in candidate_logs.items() if log}
    if not logs:
        message = f"this version of {task_id} has no log"
        raise NotFoundError(message, "`forgestore build` and `gate` record logs")
    workspace.fetcher.fetch_files(parse_digest(log.digest) for log in logs.values())
    with workspace.translate_read_errors(task):
        read_content = workspace.content.read_file
        return {
            name: read_content(parse_digest(log.digest), log.size).decode(errors="replace")
            for name, log in logs.items()
        }


def open_task_file(workspace: Workspace, task_id: str, path: str, ref: str) -> IO[bytes]:
    """Return a verified temporary copy of the file `path` of a task."""
    task, _ = _find_task_entry(workspace, workspace.resolve_ref(ref), task_id)
    [tree] = workspace.read_trees([task])
    entry = tree.find_file(tree.resolve_path(to_bytes(path)) or b"")
    if entry is None:
        file_paths = [
            to_text(file_entry.path) for file_entry in listing.get_file_entries(tree.listing)
        ]
        message = f"{task_id} has no file {path}{format_suggestion(path, file_paths)}"
        raise NotFoundError(message, "`forgestore show` lists a task's files")
    return _copy_to_temp_file(workspace, task, entry.digest, entry.size)


def open_trace(workspace: Workspace, run: str, task_id: str, attempt: str | None) -> IO[bytes]:
    """Return a verified temporary copy of a trace. Exactly one trace must match the arguments."""
    traced_results = [
        result
        for result in workspace.read_results([run])
        if result.task_id == task_id and result.trace
    ]
    traces = {
        result.trace
        for result in traced_results
        if attempt in (None, result.attempt)
        if result.trace
    }
    if len(traces) != 1:
        attempt_names = ", ".join(sorted(result.attempt for result in traced_results))
        hint = "`forgestore show` lists attempts"
        if traced_results:
            hint = f"name one with --attempt: {attempt_names}"
        message = f"expected 1 matching trace of {task_id} in run {run}, found {len(traces)}"
        raise NotFoundError(message, hint)
    [trace] = traces
    content_root = content_roots.FileRoot(trace.digest, trace.size, ())
    return _copy_to_temp_file(workspace, content_root, parse_digest(trace.digest), trace.size)


def _copy_to_temp_file(
    workspace: Workspace, content_root: ContentRoot, digest: Digest, size: int
) -> IO[bytes]:
    """Copy stored content to a temporary file, so that all of it is verified before any is read."""
    from tempfile import SpooledTemporaryFile

    workspace.fetcher.fetch_files([digest])
    temp_file = SpooledTemporaryFile(_MAX_IN_MEMORY_BYTES)  # noqa: SIM115 (the caller closes it)
    try:
        with workspace.translate_read_errors(content_root):
            for chunk in workspace.content.stream_file(digest, size):
                temp_file.write(chunk)
    except BaseException:
        temp_file.close()
        raise
    temp_file.seek(0)
    return temp_file


def _find_task_entry(
    workspace: Workspace, selection: refs.TaskSelection, task_id: str
) -> TaskEntry:
    """Look up `task_id` in `selection`. A revision includes retired tasks; a bench does not."""
    entries = (
        {} if selection.bench else workspace.catalog.find_entries(selection.revision, [task_id])
    )
    return entries.get(task_id) or TaskEntry(selection.get_tasks([task_id])[0], False)
