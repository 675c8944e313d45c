"""Commit ingested tasks, images, and audit, build and gate records.

`add`, the importers and jobs all commit through this module.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace

from forgestore.catalog.catalog import Catalog, CatalogEdit
from forgestore.catalog.commit import commit_edit
from forgestore.catalog.evidence import Gate
from forgestore.catalog.table import CatalogTable
from forgestore.storage.history.repository import RefSnapshot
from forgestore.storage.history.revision import CommitMetadata, Revision

type GateMergeRule = Callable[[Gate, Gate], Gate]
"""A function that merges a task's stored gate record with a new gate record."""


def append_gate_runs(stored_gate: Gate, new_gate: Gate) -> Gate:
    """Merge `new_gate`, which has just run, into `stored_gate`, counting all of its runs."""
    return new_gate.supersede_record(stored_gate)


def deduplicate_gate_runs(stored_gate: Gate, new_gate: Gate) -> Gate:
    """Merge the imported `new_gate` into `stored_gate`, counting duplicate runs once."""
    return stored_gate.merge_record(new_gate)


def commit_changes(
    catalog: Catalog,
    ref_snapshot: RefSnapshot,
    changes: CatalogEdit,
    metadata: CommitMetadata,
    merge_gates: GateMergeRule,
) -> tuple[str | None, CatalogEdit]:
    """Merge `changes` with the rows in `main`, and commit those that differ.

    Return the resulting revision of `main`, and the rows that were committed. The caller holds the
    history lock.
    """
    head = catalog.read_revision(ref_snapshot.main)
    edit = replace(
        changes,
        images=_merge_rows(catalog.images, head, changes.images, lambda stored_row, _: stored_row),
        aliases=_merge_rows(catalog.aliases, head, changes.aliases),
        audits=catalog.find_new_audits(head, changes.audits),
        builds=_merge_rows(
            catalog.builds,
            head,
            changes.builds,
            lambda stored_row, new_row: new_row.supersede_record(stored_row),
        ),
        gates=_merge_rows(catalog.gates, head, changes.gates, merge_gates),
        envelopes=_merge_rows(catalog.envelopes, head, changes.envelopes),
    )
    image_ids = edit.images.keys() | {alias.image for alias in edit.aliases.values()}
    # An audit with `from_build` describes an image that was rejected.
    allows_leaks = bool(edit.tasks) and any(
        audit.verdict == "leak" and not audit.from_build for audit in changes.audits.values()
    )
    metadata = metadata._replace(images=len(image_ids), allowed="leaks" if allows_leaks else None)
    return commit_edit(catalog, ref_snapshot, edit, metadata), edit


def _merge_rows[Row](
    table: CatalogTable[Row],
    head: Revision | None,
    rows: Mapping[str, Row],
    merge: Callable[[Row, Row], Row] = lambda _, new_row: new_row,
) -> dict[str, Row]:
    """Apply `merge(stored, new)` to rows that `table` already has, and drop unchanged rows."""
    stored_rows = table.find_rows(head, rows)
    merged_rows = {
        key: merge(stored_rows[key], row) if key in stored_rows else row
        for key, row in rows.items()
    }
    return {key: row for key, row in merged_rows.items() if row != stored_rows.get(key)}
