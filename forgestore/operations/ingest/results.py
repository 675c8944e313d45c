"""The `runs add` command: match other tools' result records to task versions."""

import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import cache, partial
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import format_digest
from forgestore.base.formatting import format_names
from forgestore.catalog import content_roots
from forgestore.catalog.records import LogReference
from forgestore.errors import ForgestoreError, Problem, UsageError, group_problems
from forgestore.operations.ingest import transaction
from forgestore.operations.ingest.pending_results import store_text
from forgestore.operations.ingest.recovered_content import report_recovered_content
from forgestore.operations.workspace import Workspace
from forgestore.results.record import ParsedAttempt
from forgestore.storage.content.chunker import MAX_PART_BYTES
from forgestore.storage.content.staging import StagingArea, open_sink
from forgestore.storage.history.revision import CommitMetadata

_MAX_RUN_NAME_LENGTH = 200


class Recorded(msgspec.Struct, frozen=True):
    """The result of `Store.runs_add`.

    `added` counts the new attempts and gates. `replaced` counts the attempts that replaced a stored
    attempt. `unmatched` lists the task ids of the records that match no task, and `notes` contains
    the reasons.
    """

    revision: str | None
    runs: list[str]
    added: int
    replaced: int
    gates: dict[str, int]
    unmatched: list[str]
    notes: list[Problem]


class _TaskVersion(NamedTuple):
    task_id: str
    digest: str


def add_results(
    workspace: Workspace,
    paths: Sequence[str | os.PathLike[str]],
    run_name: str | None,
    ref: str | None,
    note: str | None,
) -> Recorded:
    from forgestore.results import discovery

    if run_name is not None and not _is_valid_run_name(run_name):
        raise UsageError(f"{run_name!r} is not a valid run name", "pass one short line of text")
    discovery_result = discovery.read_results(paths, workspace.progress)
    if discovery_result.problems:
        raise ForgestoreError(
            "nothing was recorded", "fix or omit these files", discovery_result.problems
        )
    records = discovery_result.records
    if run_name:
        records = [replace(record, run=run_name) for record in records]
    run_names = {record.run for record in records if not record.arm}
    if invalid_names := [run for run in run_names if not _is_valid_run_name(run)]:
        raise ForgestoreError(
            f"{min(invalid_names)!r} is not a valid run name", "pass one with --name"
        )
    matched_records, unmatched_problems = _match_records(workspace, records, ref)
    with transaction.open_transaction(workspace) as ingest:
        initial_index = workspace.content.index
        traces = _store_traces(
            workspace,
            ingest.staging,
            {record.trace for record, _ in matched_records if record.trace},
        )
        with open_sink(ingest.staging) as sink:
            store_reason = cache(partial(store_text, sink))
            for record, version in matched_records:
                trace = traces.get(record.trace or "")
                ingest.pending_results.add_record(
                    record, *version, store_reason(record.reason), trace
                )
        runs = sorted({record.run for record, _ in matched_records if not record.arm})
        task_count = len({version for _, version in matched_records})
        metadata = CommitMetadata("runs add", task_count, note or ", ".join(runs) or None)
        revision = ingest.commit_revision(ingest.prepare_commit(), {}, metadata)
        recovery_notes = report_recovered_content(
            ingest,
            initial_index,
            logs=content_roots.collect_result_roots(ingest.pending_results.already_recorded),
        )
    return Recorded(
        revision=revision,
        runs=runs,
        added=len(ingest.edit.results) + len(ingest.edit.gates),
        replaced=ingest.replaced_count,
        gates=dict(Counter(gate.verdict for gate in ingest.edit.gates.values())),
        unmatched=sorted({problem.path for problem in unmatched_problems}),
        notes=[
            *group_problems(unmatched_problems),
            *_collect_notes(matched_records),
            *discovery_result.notes,
            *recovery_notes,
        ],
    )


def _is_valid_run_name(run: str) -> bool:
    return run.isprintable() and 0 < len(run.strip()) <= _MAX_RUN_NAME_LENGTH


def _collect_notes(
    matched_records: Sequence[tuple[ParsedAttempt, _TaskVersion]],
) -> Iterator[Problem]:
    """Yield notes on records that were inferred, are not usable as a gate, or are duplicates."""
    ids_by_warning = defaultdict[str, list[str]](list)
    duplicate_counts = Counter[str]()
    seen_keys = set()
    for record, version in matched_records:
        if record.warning:
            ids_by_warning[record.warning].append(record.task_id)
        if record.arm and record.reward is None:
            yield Problem(record.source, f"is not a gate for {record.task_id}: {record.reason}")
        elif not record.arm:
            if (key := (record.run, version, record.attempt, record.model)) in seen_keys:
                duplicate_counts[record.source] += 1
            seen_keys.add(key)
    for warning, task_ids in ids_by_warning.items():
        yield Problem(format_names(task_ids, 1), warning)
    for source, duplicate_count in duplicate_counts.items():
        reason = f"{duplicate_count:,} of its records replaced earlier records of an attempt"
        yield Problem(source, f"{reason}; give each an `attempt` if all should count")


def _match_records(
    workspace: Workspace, records: Sequence[ParsedAttempt], ref: str | None
) -> tuple[list[tuple[ParsedAttempt, _TaskVersion]], list[Problem]]:
    """Match each record to a task version by its Harbor digest, or if it has none by id."""
    catalog = workspace.catalog
    head = workspace.get_head()
    revisions = workspace.history.list_revisions([head.revision] if head and ref is None else [])
    if ref is None:
        tasks = content_roots.collect_task_versions(catalog, revisions)
    else:
        tasks = workspace.resolve_ref(ref).list_tasks()
    versions_by_id = defaultdict[str, set[_TaskVersion]](set)
    versions_by_harbor_digest = defaultdict[str, set[_TaskVersion]](set)
    versions_by_digest = defaultdict[str, set[_TaskVersion]](set)
    for task in tasks:
        version = _TaskVersion(task.task_id, task.digest)
        versions_by_id[task.task_id].add(version)
        versions_by_digest[task.digest].add(version)
        versions_by_harbor_digest[task.harbor_digest or ""].add(version)
    harbor_digests = {record.harbor_digest for record in records if record.harbor_digest}
    for harbor_digest, export in catalog.exports.find_rows(head, harbor_digests).items():
        versions_by_harbor_digest[harbor_digest] |= versions_by_digest[export.digest]
    matched_records = []
    unmatched_problems = []
    ambiguity_problems = []
    for record in records:
        id_matches = versions_by_id.get(record.task_id, set())
        candidates = id_matches
        if record.harbor_digest:
            digest_matches = versions_by_harbor_digest.get(record.harbor_digest, set())
            candidates = (digest_matches & id_matches) or digest_matches
        if not candidates:
            reason = "does not match any version" if id_matches else "is not a task"
            unmatched_problems.append(Problem(record.task_id, f"{reason} of {ref or 'the pool'}"))
        elif len(candidates) == 1 or len({version.digest for version in candidates}) == 1:
            matched_records.append((record, min(candidates)))
        else:
            ambiguity_problems.append(
                Problem(record.task_id, f"has had {len(candidates)} versions")
            )
    if ambiguity_problems:
        hint = "pass the bench or revision that was run as --at, which may be main"
        message = "nothing was recorded, because the task versions that were run are ambiguous"
        raise ForgestoreError(message, hint, group_problems(ambiguity_problems))
    return matched_records, unmatched_problems


def _store_traces(
    workspace: Workspace, staging: StagingArea | None, paths: set[str]
) -> dict[str, LogReference]:
    sorted_paths = sorted(paths)
    logs = dict[str, LogReference]()
    trace_costs = [os.path.getsize(path) + process_pool.FILE_COST for path in sorted_paths]
    report_progress = partial(workspace.progress, "Storing traces")
    store_batch = partial(_store_trace_batch, staging)
    for batch in process_pool.map_batches(store_batch, sorted_paths, trace_costs, report_progress):
        logs |= batch
    return logs


def _store_trace_batch(
    staging: StagingArea | None, paths: Sequence[str]
) -> dict[str, LogReference]:
    logs = {}
    with open_sink(staging) as sink:
        for path in paths:
            with open(path, "rb") as file:
                prefix = file.read(MAX_PART_BYTES + 1)
                file.seek(0)
                if len(prefix) <= MAX_PART_BYTES:
                    digest = sink.put(prefix)
                    trace_size = len(prefix)
                else:
                    digest, trace_size = sink.put_stream(file)

            logs[path] = LogReference(format_digest(digest), trace_size)
    return logs
