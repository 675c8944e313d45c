"""Read one package from disk, and validate it for storage."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from forgestore.base.checksums import CHECKSUMS_FILENAME
from forgestore.base.digest import format_digest
from forgestore.base.encoding import to_text
from forgestore.errors import Problem
from forgestore.storage.content.writer import ContentSink
from forgestore.task import checksums, config, harbor, listing, record, visibility
from forgestore.task.freeze import FreezePlan, Freezer
from forgestore.task.listing import ListingEntry
from forgestore.task.record import Task
from forgestore.task.scanner import DirectoryScan
from forgestore.task.tree import TaskTree

_MAX_REPORTED_FILES = 20


class LoadedPackage(NamedTuple):
    """The result of reading a package: its task record, without labels or a campaign, and notes."""

    task: Task
    notes: list[Problem]
    source_tree: TaskTree
    settings: dict[str, Any]


def read_package(
    task_id: str,
    scan: DirectoryScan,
    sink: ContentSink,
    freezer: Freezer | None,
    *,
    update_sums: bool,
) -> LoadedPackage | None:
    """Write a package and its listing to `sink`. Return None if `scan.problems` rejects it."""
    entries = scan.read_files(sink, cached_paths=(config.CONFIG_FILENAME, CHECKSUMS_FILENAME))
    if scan.problems:
        return None
    source_tree = TaskTree(entries, scan.reread_file)
    notes = [
        scan.make_problem(path, "is not part of the task, and was left out")
        for path in scan.excluded_paths
    ]
    regenerate_checksums = _validate_checksums(scan, source_tree, notes, update_sums)
    try:
        for link in harbor.find_escaping_links(source_tree):
            scan.add_problem(link, "is a link that resolves outside the task, which Harbor rejects")
    except ValueError as error:
        scan.add_problem(b"", f"has a .harborignore that cannot be read: {error}")
    try:
        settings = config.read_config(source_tree)
        config.parse_forgestore_settings(settings)
        metadata, long_metadata = record.split_long_metadata(config.extract_metadata(settings))
    except ValueError as error:
        scan.add_problem(config.CONFIG_FILENAME, str(error))
        return None
    plan = _create_freeze_plan(scan, source_tree, settings, freezer, notes)
    has_image = bool(plan.bindings)
    for requirement in harbor.find_missing_requirements(source_tree, settings, has_image=has_image):
        notes.append(scan.make_problem(b"", f"has no {requirement}, so Harbor will skip it"))

    tree = replace_files(source_tree, plan.edits, sink)
    if regenerate_checksums or (plan.edits and source_tree.find_file(CHECKSUMS_FILENAME)):
        checksums_data = checksums.generate_checksums(tree.listing)
        tree = replace_files(tree, {CHECKSUMS_FILENAME: checksums_data}, sink)
    harbor_digest = harbor.compute_harbor_digest(tree)
    encoded_listing = listing.encode_listing(tree.listing)
    if len(encoded_listing) > listing.MAX_LISTING_BYTES:
        limit_text = f"{listing.MAX_LISTING_BYTES >> 20} MiB"
        scan.add_problem(b"", f"has a listing larger than the limit of {limit_text}")
    if scan.problems:
        return None
    sizes = [entry.size for entry in listing.get_file_entries(tree.listing)]
    images = record.collect_image_ids(plan.bindings, plan.bases)
    task = Task(
        task_id=task_id,
        digest=format_digest(listing.compute_task_digest(tree.listing, images)),
        harbor_digest=format_digest(harbor_digest) if harbor_digest else None,
        listing=format_digest(sink.put_metadata(encoded_listing)),
        state="unbuilt" if plan.unbound_slots else "frozen",
        env_id=plan.env_id,
        files=len(sizes),
        size=sum(sizes),
        campaign=None,
        pipeline=None,
        labels={},
        metadata=metadata,
        long_metadata=long_metadata,
        images=plan.bindings,
        lapsed=plan.lapsed_bindings,
        bases=plan.bases,
        source_digest=format_digest(listing.compute_task_digest(entries)) if images else None,
        may_leak=visibility.may_leak(tree),
    )
    return LoadedPackage(task, notes, source_tree, settings)


def _validate_checksums(
    scan: DirectoryScan, tree: TaskTree, notes: list[Problem], update_sums: bool
) -> bool:
    """Report the errors in a package's SHA256SUMS. Return whether to regenerate the file."""
    errors, uncovered_paths = checksums.verify_checksums(tree)
    if update_sums and (errors or uncovered_paths) and not tree.is_directory(CHECKSUMS_FILENAME):
        notes.append(scan.make_problem(CHECKSUMS_FILENAME, "was regenerated in the stored copy"))
        return True
    for message in errors:
        scan.add_problem(CHECKSUMS_FILENAME, message, "checksum")
    if uncovered_paths:
        reason = f"does not cover {_format_paths(uncovered_paths)}"
        notes.append(scan.make_problem(CHECKSUMS_FILENAME, reason))
    return False


def _create_freeze_plan(
    scan: DirectoryScan,
    tree: TaskTree,
    settings: dict[str, Any],
    freezer: Freezer | None,
    notes: list[Problem],
) -> FreezePlan:
    if freezer is None:
        return FreezePlan()
    try:
        plan = freezer.create_plan(tree, settings)
    except ValueError as error:
        if freezer.provided_images or freezer.previous_bindings:
            scan.add_problem(b"", f"cannot be frozen: {error}")
        notes.append(scan.make_problem(b"", f"stays unbuilt: {error}"))
        return FreezePlan()
    if plan.unbound_slots and plan.has_any_image:
        has_lapsed = any(binding.slot in plan.unbound_slots for binding in plan.lapsed_bindings)
        reason = "its build inputs changed" if has_lapsed else "the store has no image"
        slot_names = ", ".join(plan.unbound_slots)
        notes.append(scan.make_problem(b"", f"is unbuilt: {reason} for {slot_names}"))
    return plan


def replace_files(tree: TaskTree, files: Mapping[bytes, bytes], sink: ContentSink) -> TaskTree:
    """Return a copy of `tree` with `files` replaced. For a link, its target is replaced."""
    if not files:
        return tree
    entries = dict(tree.entries)
    for path, data in files.items():
        existing_entry = tree.find_file(path) if path != CHECKSUMS_FILENAME else None
        entry = existing_entry or ListingEntry(path, "file")
        entries[entry.path] = ListingEntry(entry.path, entry.kind, len(data), sink.put(data))
    return TaskTree(list(entries.values()), lambda entry: tree.read_file(entry.path) or b"")


def _format_paths(paths: list[bytes]) -> str:
    shown_paths = ", ".join(map(to_text, paths[:_MAX_REPORTED_FILES]))
    omitted_count = len(paths) - _MAX_REPORTED_FILES
    return f"{shown_paths} and {omitted_count} more" if omitted_count > 0 else shown_paths
