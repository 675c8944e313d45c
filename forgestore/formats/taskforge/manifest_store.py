"""Read and write the envelopes that a store keeps for its tasks."""

from collections.abc import Iterable, Mapping
from typing import Any

from forgestore.base.digest import format_digest
from forgestore.catalog.records import EnvelopeRecord, LogReference
from forgestore.errors import make_corruption_error
from forgestore.formats.taskforge.entries import PoolEntry
from forgestore.formats.taskforge.manifest import (
    build_export_envelope,
    decode_object,
    encode_envelope,
    parse_envelope,
)
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.staging import open_sink
from forgestore.storage.history.revision import Revision
from forgestore.task.record import Task


def read_envelopes(
    workspace: Workspace, revision: Revision | None, task_ids: Iterable[str]
) -> dict[str, dict[str, Any]]:
    logs = {
        task_id: record.line
        for task_id, record in workspace.catalog.envelopes.find_rows(revision, task_ids).items()
    }
    lines = workspace.read_logs(logs.values())
    envelopes = {}
    for task_id, log in logs.items():
        try:
            parse_envelope(lines[log])
        except ValueError as error:
            subject = f"the envelope of {task_id}"
            raise make_corruption_error(subject, f"is invalid: {error}") from None
        envelopes[task_id] = decode_object(lines[log])
    return envelopes


def write_envelopes(
    transaction: IngestTransaction, tasks: Iterable[Task], entries: Mapping[str, PoolEntry]
) -> None:
    """Stage each task's envelope, unless an export of this store would produce the same line."""
    head = transaction.workspace.get_head()
    ids_to_compare = (
        task_id
        for task_id, entry in entries.items()
        if entry.fields.forgestore or entry.extra_fields
    )
    stored_envelopes = read_envelopes(transaction.workspace, head, ids_to_compare)
    with open_sink(transaction.staging) as sink:
        for task in tasks:
            task_id = task.task_id
            entry = entries[task_id]
            stored_envelope = stored_envelopes.get(task_id, {})
            line = entry.line
            extension = entry.fields.forgestore
            if entry.extra_fields:
                default_fields = stored_envelope or {"task_id": task_id}
                fields = decode_object(line) if line else default_fields
                line = encode_envelope(fields | entry.extra_fields)
            if not line:
                continue
            if extension and line == build_export_envelope(stored_envelope, task, extension):
                continue
            reference = LogReference(format_digest(sink.put(line)), len(line))
            transaction.envelopes[task_id] = EnvelopeRecord(task_id, reference)
