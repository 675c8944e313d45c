"""Delete the content that no revision references, and compact the remaining packs."""

import os
import shutil
from collections import Counter
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path

import msgspec

from forgestore.catalog import content_roots
from forgestore.errors import REPAIR_HINT, DamageError, Problem, group_problems, make_absent_problem
from forgestore.fs import atomic
from forgestore.operations.maintenance.evict import find_keys_on_remotes
from forgestore.operations.maintenance.verify import has_quarantined_keys
from forgestore.operations.workspace import Workspace
from forgestore.storage.backend import DEFAULT_PACK_BYTES
from forgestore.storage.content.copy import copy_objects
from forgestore.storage.content.frame import ObjectKey
from forgestore.storage.content.index import PACKS_DIRECTORY, ContentIndex
from forgestore.storage.content.quarantine import Quarantine, QuarantinedKeys

_SMALL_PACK_BYTES = DEFAULT_PACK_BYTES // 16


class Collected(msgspec.Struct, frozen=True):
    """The result of `Store.gc`: objects dropped, packs rewritten and bytes freed.

    A dry run reports what it would do. `spared` counts the tasks and layers that were not evicted
    because no remote has a complete copy.
    """

    dropped: int
    rewritten: int
    freed: int
    spared: int


def collect_garbage(workspace: Workspace, *, dry_run: bool, evict: bool) -> Collected:
    is_read_only = dry_run and not atomic.is_writable(workspace.path)  # so it cannot lock
    with nullcontext() if is_read_only else workspace.acquire_exclusive_lock():
        content = workspace.content
        # Never delete based on a cached index.
        index = ContentIndex(content.backend, cache_directory=None)
        pushed_key_lists, unpushed_keys = _find_needed_keys(workspace, index)
        needed_keys = unpushed_keys.union(*pushed_key_lists)
        spared_count = 0
        is_complete = all(map(index.find_location, needed_keys))
        if evict:
            local_keys = set(filter(index.find_location, needed_keys - unpushed_keys))
            local_only_keys = local_keys - find_keys_on_remotes(workspace, local_keys)
            # Retain all objects of such a root, since they are found through each other.
            retained_key_lists = [
                keys for keys in pushed_key_lists if not local_only_keys.isdisjoint(keys)
            ]
            needed_keys = unpushed_keys.union(*retained_key_lists)
            spared_count = len(retained_key_lists)
        packs_to_rewrite = _select_packs_to_rewrite(index, needed_keys)
        rewritten_keys = [key for key, frame in index if frame.pack in packs_to_rewrite]
        retained_keys = needed_keys.intersection(rewritten_keys)
        report_progress = partial(workspace.progress, "Repacking")
        copy_result = copy_objects(
            content, retained_keys, None if dry_run else content.backend, report_progress
        )
        if copy_result.failures:
            problems = group_problems(copy_result.failures.values())
            raise DamageError("found corrupt data, so nothing was dropped", REPAIR_HINT, problems)

        obsolete_files = _list_obsolete_files(index, packs_to_rewrite, is_complete=is_complete)
        with nullcontext() if is_read_only else workspace.history.lock_refs():
            temp_paths = _find_temp_files(workspace)
            freed_bytes = sum(map(atomic.compute_total_size, temp_paths))
            freed_bytes += sum(index.file_sizes[name] for name in obsolete_files)
            if not dry_run:
                # The copy may have produced a pack identical to an existing pack.
                files_to_delete = [
                    name
                    for name in obsolete_files
                    if name.partition(".")[0] not in copy_result.pack_sizes
                ]
                _delete_files(workspace, files_to_delete, temp_paths)
                freed_bytes -= sum(map(atomic.compute_total_size, temp_paths))
    freed_bytes = max(freed_bytes - sum(copy_result.pack_sizes.values()), 0)
    return Collected(
        len(rewritten_keys) - len(retained_keys), len(packs_to_rewrite), freed_bytes, spared_count
    )


def _find_needed_keys(
    workspace: Workspace, index: ContentIndex
) -> tuple[list[list[ObjectKey]], set[ObjectKey]]:
    """Return the keys of each pushed content root, and the keys of all other roots.

    Raise `DamageError` if a metadata object is missing, because its keys cannot be listed.
    """
    pushed_key_lists = list[list[ObjectKey]]()
    unpushed_keys = set[ObjectKey]()
    problems = list[Problem]()
    pushed_roots = set() if index.corrupt_packs else workspace.find_pushed_roots()
    quarantined_keys = QuarantinedKeys(Quarantine(workspace.path))
    revisions = workspace.history.list_all_revisions()
    for root in content_roots.collect_revision_roots(workspace.catalog, revisions):
        with workspace.translate_read_errors(root):
            keys = content_roots.collect_required_keys([workspace.content], root)
        is_pushed = content_roots.get_root_digest(root) in pushed_roots
        if is_pushed and not has_quarantined_keys(workspace.content, root, quarantined_keys):
            pushed_key_lists.append(keys)
            continue
        unpushed_keys.update(keys)
        if not all(map(index.find_location, keys)):
            absent_problem = make_absent_problem(str(workspace.path / PACKS_DIRECTORY))
            causes = index.corrupt_packs.values() or [absent_problem]
            problems += content_roots.attribute_problems(root, causes)
    if problems:
        raise DamageError(
            "content is missing, so gc cannot determine what to keep",
            REPAIR_HINT,
            group_problems(problems),
        )
    return pushed_key_lists, unpushed_keys


def _select_packs_to_rewrite(index: ContentIndex, needed_keys: set[ObjectKey]) -> set[str]:
    """Return the packs with unneeded or duplicate objects, and the small packs to merge.

    Every pack with a duplicate is rewritten, so that the remaining copy has been verified.
    """
    copy_counts = Counter(key for key, _ in index)
    packs_to_rewrite = {
        frame.pack for key, frame in index if key not in needed_keys or copy_counts[key] > 1
    }
    small_packs = {
        pack for pack, sizes in index.packs.items() if sizes.pack_bytes < _SMALL_PACK_BYTES
    }
    return packs_to_rewrite | (small_packs if packs_to_rewrite or len(small_packs) > 1 else set())


def _list_obsolete_files(
    index: ContentIndex, packs_to_rewrite: set[str], *, is_complete: bool
) -> list[str]:
    """Return the file names of the rewritten packs and of the unpublished packs.

    A pack without an index was never published, unless it may have content that the store is
    missing.
    """
    return [
        name
        for name in index.file_sizes
        if (pack := name.partition(".")[0]) in packs_to_rewrite
        or (pack not in index.packs and (is_complete or not name.endswith(".pack")))
    ]


def _delete_files(workspace: Workspace, file_names: list[str], temp_paths: list[Path]) -> None:
    """Delete the pack files `file_names` and the temporary files `temp_paths`.

    Indexes are deleted first, so that no index refers to a missing pack.
    """
    packs_directory = workspace.path / PACKS_DIRECTORY
    atomic.remove_files(packs_directory, [name for name in file_names if name.endswith(".idx")])
    atomic.remove_files(packs_directory, [name for name in file_names if not name.endswith(".idx")])
    for path in temp_paths:
        with suppress(PermissionError):  # owned by another user
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)
    # All required content is in valid packs at this point.
    Quarantine(workspace.path).remove_packs(workspace.temp_directory)
    workspace.content.reload_index()
    workspace.history.objects.compact_packs()


def _find_temp_files(workspace: Workspace) -> list[Path]:
    """Return the stale temporary files of killed commands."""
    git_packs = workspace.history.objects.directory / "pack"
    directories = (
        workspace.temp_directory,
        workspace.path / PACKS_DIRECTORY,
        workspace.history.directory,
        git_packs,
    )
    temp_paths = [
        path for directory in directories for path in directory.glob(f"{atomic.TEMP_PREFIX}*")
    ]
    # A reader that is writing one of these files continues without its cache. The cache may be
    # deleted during the walk.
    for directory, _, names in os.walk(workspace.cache_directory):
        temp_paths += [
            Path(directory, name) for name in names if name.startswith(atomic.TEMP_PREFIX)
        ]
    return temp_paths
