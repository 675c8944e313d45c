"""Repair a corrupt store from its remaining valid data and from its remotes."""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import closing, suppress

from msgspec.structs import replace

from forgestore.catalog.content_roots import ContentRoot, FileRoot
from forgestore.errors import DamageError, ForgestoreError, Problem, translate_system_errors
from forgestore.operations.maintenance import verify
from forgestore.operations.maintenance.repair_history import repair_history
from forgestore.operations.maintenance.verify import Verified
from forgestore.operations.workspace import Workspace
from forgestore.operations.workspace.configured_remotes import list_remotes
from forgestore.storage.content.index import PACKS_DIRECTORY, ContentIndex
from forgestore.storage.content.quarantine import Quarantine
from forgestore.storage.content.salvage import salvage_packs

_PACK_FILE_PATTERN = re.compile(r"([0-9a-f]{64})\.pack")


def repair_store(workspace: Workspace, *, images: bool) -> Verified:
    """Repair the store, and return its verification result with notes on each repair."""
    notes: list[Problem] = []
    with workspace.acquire_exclusive_lock():
        with suppress(DamageError):  # the refs are unreadable, which verification reports
            notes += repair_history(workspace)
        quarantine = Quarantine(workspace.path)
        corrupt_packs = _find_packs_to_salvage(workspace)
        salvage_packs(workspace.content, corrupt_packs.keys(), quarantine, workspace.temp_directory)
    notes += [
        Problem(problem.path, f"{problem.reason}; salvaged its valid objects")
        for problem in corrupt_packs.values()
    ]
    result, incomplete_roots = verify.verify_store(workspace, images=images)
    # Fetching only adds data, so needs no exclusive lock.
    if incomplete_roots and workspace.config.remotes:
        notes += _fetch_from_remotes(workspace, incomplete_roots)
        result, incomplete_roots = verify.verify_store(workspace, images=images)
    if result.ok:
        with workspace.acquire_exclusive_lock():
            quarantine.remove_packs(workspace.temp_directory)
    return replace(result, notes=notes + _report_missing_logs(workspace, incomplete_roots))


def _find_packs_to_salvage(workspace: Workspace) -> dict[str, Problem]:
    index = ContentIndex(workspace.content.backend, cache_directory=None)
    corrupt_packs = verify.find_corrupt_packs(workspace, index)
    for name in index.file_sizes:
        match = _PACK_FILE_PATTERN.fullmatch(name)
        if match and f"{match[1]}.idx" not in index.file_sizes:
            pack_path = workspace.path / PACKS_DIRECTORY / name
            corrupt_packs[match[1]] = Problem(str(pack_path), "has no index")
    return dict(sorted(corrupt_packs.items()))


def _fetch_from_remotes(
    workspace: Workspace, incomplete_roots: Sequence[ContentRoot]
) -> list[Problem]:
    """Fetch `incomplete_roots` from each configured remote, and return notes on the results.

    A remote that fails does not prevent trying the next remote.
    """
    notes = []
    for remote in list_remotes(workspace.config):
        with closing(Workspace(workspace.path, workspace.progress, remote)) as fetch_workspace:
            fetcher = fetch_workspace.fetcher
            try:
                with translate_system_errors():
                    fetcher.fetch_roots(incomplete_roots)
            except ForgestoreError as error:
                notes.append(Problem(remote.url, f"could not be read: {error.message}"))
        if fetcher.fetched_bytes:
            reason = f"supplied {fetcher.fetched_bytes:,} bytes of missing content"
            notes.append(Problem(remote.url, reason))
    return notes


def _report_missing_logs(
    workspace: Workspace, incomplete_roots: Sequence[ContentRoot]
) -> list[Problem]:
    """Return notes on the missing logs in `incomplete_roots`.

    A log belongs to no task's files, so no problem mentions it.
    """
    missing_digests = {
        root.digest for root in incomplete_roots if isinstance(root, FileRoot) and not root.images
    }
    counts_by_run = Counter[str]()
    other_digests = set(missing_digests)
    for result in workspace.read_results(()) if missing_digests else ():
        log_digests = (log.digest for log in (result.reason, result.trace) if log)
        if result_digests := missing_digests.intersection(log_digests):
            counts_by_run[result.run] += 1
            other_digests -= result_digests
    reason = "is missing the trace or reason of {:,} of its results; `runs add` restores them"
    notes = [
        Problem(f"the run {run}", reason.format(counts_by_run[run]))
        for run in sorted(counts_by_run)
    ]
    if other_digests:
        reason = (
            f"is missing {len(other_digests):,} logs of builds, gates, imports or replaced results"
        )
        notes.append(Problem(str(workspace.path / PACKS_DIRECTORY), reason))
    return notes
