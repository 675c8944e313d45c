"""Three-way merge of two histories, by task id and by image alias."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Final, Literal

from forgestore.catalog.catalog import Catalog, CatalogEdit, TaskEntry
from forgestore.catalog.evidence import BuildRecord, Gate, merge_audits
from forgestore.catalog.results import resolve_result_conflicts
from forgestore.catalog.table import CatalogTable
from forgestore.errors import ConflictError, Problem
from forgestore.storage.history.repository import History
from forgestore.storage.history.revision import CommitMetadata, Revision

Side = Literal["ours", "theirs"]

_CONFLICT: Final = object()


def merge_histories(
    catalog: Catalog, ours: str | None, theirs: str | None, prefer: Side | None
) -> str | None:
    """Return the id of a revision that contains `ours` and `theirs`, staging a merge if needed."""
    history = catalog.history
    if theirs is None or history.has_ancestor(ours, theirs):
        return ours
    if ours is None or history.has_ancestor(theirs, ours):
        return theirs
    sides = history.read_revision(ours), history.read_revision(theirs)
    task_merger = _TableMerger(history, catalog.find_entries)
    tasks, task_conflicts = task_merger.merge_rows(sides, catalog.find_changed_entries(*sides))
    aliases, alias_conflicts = _merge_changed_rows(history, catalog.aliases, sides)
    conflicts = [
        Problem(key, f"{_describe_entry(our_version)} here, {_describe_entry(their_version)} there")
        for key, (our_version, their_version) in sorted(task_conflicts.items())
        if our_version.is_retired != their_version.is_retired
        or not our_version.task.is_equivalent_to(their_version.task)
    ]
    for name, (our_alias, their_alias) in alias_conflicts.items():
        conflicts.append(Problem(name, f"{our_alias.image} here, {their_alias.image} there"))
    if conflicts and prefer is None:
        hint = "pull with --ours or --theirs; the other version stays in history"
        raise ConflictError("both this store and the remote changed these entries", hint, conflicts)
    if prefer == "theirs":
        tasks |= {key: their_version for key, (_, their_version) in task_conflicts.items()}
        aliases |= {key: their_version for key, (_, their_version) in alias_conflicts.items()}
    their_images = catalog.images.find_changed_rows(*sides)
    shared_images = catalog.images.find_rows(sides[0], their_images)
    images = {key: image for key, image in their_images.items() if key not in shared_images}
    audits = _merge_table(history, catalog.audits, sides, merge_audits)
    builds = _merge_table(history, catalog.builds, sides, _select_successful_build)
    gates = _merge_table(history, catalog.gates, sides, Gate.merge_record)
    results, result_conflicts = _merge_changed_rows(history, catalog.results, sides)
    results |= resolve_result_conflicts(result_conflicts)
    select_preferred = _select_theirs if prefer == "theirs" else _select_ours
    envelopes = _merge_table(history, catalog.envelopes, sides, select_preferred)
    exports = _merge_table(history, catalog.exports, sides, _select_ours)
    edit = CatalogEdit(tasks, images, aliases, audits, builds, gates, results, envelopes, exports)
    conflicting_keys = ", ".join(conflict.path for conflict in conflicts)
    note = f"kept {prefer} of {conflicting_keys}" if conflicts else None
    metadata = CommitMetadata("merge", len(tasks), note, images=len(images))
    return catalog.stage_revision(sides, edit, metadata)


def _merge_table[Row](
    history: History,
    table: CatalogTable[Row],
    sides: tuple[Revision, Revision],
    resolve_conflict: Callable[[Row, Row], Row],
) -> dict[str, Row]:
    """Return the rows of `table` to update, resolving each conflict with `resolve_conflict`."""
    rows, conflicts = _merge_changed_rows(history, table, sides)
    return rows | {key: resolve_conflict(*versions) for key, versions in conflicts.items()}


def _merge_changed_rows[Row](
    history: History, table: CatalogTable[Row], sides: tuple[Revision, Revision]
) -> tuple[dict[str, Row], dict[str, tuple[Row, Row]]]:
    merger = _TableMerger(history, table.find_rows)
    return merger.merge_rows(sides, table.find_changed_rows(*sides))


def _select_ours[Row](ours: Row, theirs: Row) -> Row:
    return ours


def _select_theirs[Row](ours: Row, theirs: Row) -> Row:
    return theirs


def _select_successful_build(ours: BuildRecord, theirs: BuildRecord) -> BuildRecord:
    return theirs if theirs.ok and not ours.ok else ours


@dataclass
class _TableMerger[Row]:
    history: History
    find_rows: Callable[[Revision, Collection[str]], Mapping[str, Row]]

    def merge_rows(
        self, sides: tuple[Revision, Revision], their_rows: Mapping[str, Row]
    ) -> tuple[dict[str, Row], dict[str, tuple[Row, Row]]]:
        """Return the non-conflicting rows of `their_rows`, and both versions of each conflict."""
        our_rows = self.find_rows(sides[0], their_rows)
        base_rows = self._find_base_rows([sides[0].revision], [sides[1].revision], their_rows)
        merged_rows = {
            key: _merge_value(base_rows.get(key), our_rows.get(key), their_rows[key])
            for key in their_rows
        }
        accepted_rows = {key: row for key, row in their_rows.items() if merged_rows[key] == row}
        conflicting_keys = (key for key, row in merged_rows.items() if row is _CONFLICT)
        return accepted_rows, {key: (our_rows[key], their_rows[key]) for key in conflicting_keys}

    def _find_base_rows(
        self, our_heads: list[str], their_heads: list[str], keys: Collection[str]
    ) -> Mapping[str, object]:
        """Return the rows with `keys` at the merge base of `our_heads` and `their_heads`.

        Multiple merge bases, as after a criss-cross merge, are merged recursively.
        """
        list_revisions = self.history.list_revisions
        their_ids = {revision.revision for revision in list_revisions(their_heads)}
        common_ancestors = [
            revision for revision in list_revisions(our_heads) if revision.revision in their_ids
        ]
        parent_ids = {parent for revision in common_ancestors for parent in revision.parents}
        merged_base_ids: list[str] = []
        rows: Mapping[str, object] = {}
        merge_bases = (base for base in common_ancestors if base.revision not in parent_ids)
        for merge_base in merge_bases:
            other_rows = self.find_rows(merge_base, keys)
            base_rows: Mapping[str, object] = {}
            if merged_base_ids:
                base_rows = self._find_base_rows(merged_base_ids, [merge_base.revision], keys)
            rows = {
                key: _merge_value(base_rows.get(key), rows.get(key), other_rows.get(key))
                for key in keys
            }
            merged_base_ids.append(merge_base.revision)
        return rows


def _merge_value(base: object, ours: object, theirs: object) -> object:
    if theirs in (base, ours):
        return ours
    return theirs if ours == base else _CONFLICT


def _describe_entry(entry: TaskEntry) -> str:
    return "retired" if entry.is_retired else "stored"
