"""Replace the corrupt git packs of a store's history, from salvaged objects and from remotes."""

import os
import shutil
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path

from forgestore.errors import DamageError, ForgestoreError, Problem, translate_system_errors
from forgestore.fs import atomic
from forgestore.fs.local import LocalFileSystem
from forgestore.git.object_database import ObjectDatabase
from forgestore.git.objects import SHA1
from forgestore.git.pack_stream import GitObject, decode_pack, translate_parse_errors
from forgestore.operations.workspace import Workspace
from forgestore.operations.workspace.configured_remotes import list_remotes
from forgestore.storage.history.repository import History


def repair_history(workspace: Workspace) -> list[Problem]:
    """Repair the history, and return notes. Nothing changes unless every reachable object is found.

    The caller must hold the exclusive lock.
    """
    history = workspace.history
    notes = list[Problem]()
    objects = history.objects
    with (
        history.lock_refs(),
        atomic.create_temp_directory(workspace.temp_directory) as temp_directory,
    ):
        if not history.has_valid_head():
            history.write_head()
            notes.append(Problem(str(history.directory / "HEAD"), "was rewritten"))
        corrupt_packs = objects.find_corrupt_packs()
        trial_history, recovered_objects = _copy_without_packs(
            history, corrupt_packs, temp_directory
        )
        with closing(trial_history.objects):
            missing_objects = _select_missing_objects(trial_history, recovered_objects)
            remote_histories = _fetch_remote_histories(workspace, notes)
            while (
                missing_objects is None
                and (remote_objects := next(remote_histories, None)) is not None
            ):
                recovered_objects |= remote_objects
                missing_objects = _select_missing_objects(trial_history, recovered_objects)
        if missing_objects is None:
            reason = "was not repaired, since no remote has all of its missing objects"
            return [*notes, Problem(str(history.directory), reason)]
        objects.pending = missing_objects
        objects.flush_pending()
        objects.finalize_packs()
        if corrupt_packs:  # the new pack may have replaced a pack with the same name
            corrupt_packs &= objects.find_corrupt_packs()
        objects.remove_packs(corrupt_packs)
        objects.close()
    if missing_objects or corrupt_packs:
        reason = "now has the complete history in valid packs"
        notes.append(Problem(str(objects.directory / "pack"), reason))
    return notes


def _copy_without_packs(
    history: History, packs: set[str], temp_directory: Path
) -> tuple[History, dict[str, GitObject]]:
    """Return a copy of `history` without `packs`, and the objects salvaged from them."""
    # Use symlinks, since Linux forbids hard links to another user's files.
    shutil.copytree(history.directory.absolute(), temp_directory / "git", copy_function=os.symlink)
    trial_history = History(temp_directory / "git", author="")
    recovered_objects = dict[str, GitObject]()
    for name in packs:
        pack_directory = temp_directory / name / "pack"
        pack_directory.mkdir(parents=True)
        atomic.move_files(
            list(trial_history.objects.directory.glob(f"pack/{name}.*")), pack_directory
        )
        recovered_objects |= _salvage_objects(pack_directory / f"{name}.pack")
    return trial_history, recovered_objects


def _salvage_objects(pack_path: Path) -> dict[str, GitObject]:
    """Return a pack's readable objects.

    An intact pack needs no index. For a corrupt pack, the index locates the intact entries.
    """
    with suppress(FileNotFoundError, DamageError):
        return decode_pack(pack_path.read_bytes(), str(pack_path))
    recovered_objects = {}
    with suppress(ValueError):
        database = ObjectDatabase(LocalFileSystem(), [str(pack_path.parent.parent)], SHA1)
        for location in database.locations.values():
            with suppress(DamageError), translate_parse_errors(str(pack_path), "an object"):
                git_object = GitObject(*database.read_at_location(location))
                recovered_objects[git_object.id] = git_object
    return recovered_objects


def _fetch_remote_histories(
    workspace: Workspace, notes: list[Problem]
) -> Iterator[dict[str, GitObject]]:
    """Yield all git objects of each remote, keyed by their computed hashes."""
    for remote in list_remotes(workspace.config):
        try:
            with translate_system_errors():
                if (head := remote.read_head()).main:
                    _, objects = remote.history_store.fetch_objects(
                        head, has_object=lambda _: False, revisions=()
                    )
                    yield objects
        except ForgestoreError as error:
            notes.append(Problem(remote.url, f"could not supply its history: {error.message}"))


def _select_missing_objects(
    trial_history: History, recovered_objects: dict[str, GitObject]
) -> dict[str, GitObject] | None:
    """Return the recovered objects that complete the history, or None if some are still missing."""
    trial_history.objects.pending = recovered_objects
    ref_snapshots = [trial_history.read_refs(), *trial_history.read_tracking_refs().values()]
    tags = {tag for ref_snapshot in ref_snapshots for tag in ref_snapshot.tags.values()}
    try:
        reachable_objects = trial_history.collect_objects(trial_history.list_all_revisions(), tags)
        return {
            object_id: reachable_objects[object_id]
            for object_id in reachable_objects
            if not trial_history.objects.is_written(object_id)
        }
    except DamageError:
        return None
