"""Apply a seal plan to a local directory. Every `.git` remains usable after an interruption."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from forgestore.fs import atomic
from forgestore.fs.local import LocalFileSystem
from forgestore.fs.protocol import Stat, walk_paths
from forgestore.git.discovery import DOT_GIT, SEAL_POINTER_BACKUP, SEAL_TEMP_PREFIX
from forgestore.leaks.seal import recovery
from forgestore.leaks.seal.git_dir_writer import StagedGitDir
from forgestore.leaks.seal.plan import SealPlan, StagingPathFactory

_NAMES_REPLACED_LAST = ("HEAD", "config")


@contextmanager
def stage_inside_checkouts() -> Iterator[StagingPathFactory]:
    """Yield a factory of staging paths inside each checkout, and delete them on exit.

    They must be inside the checkout because a rename cannot cross file systems.
    """
    with ExitStack() as exit_stack:

        def create_staging_path(work_tree: str) -> Path:
            directory = Path(work_tree, SEAL_TEMP_PREFIX + os.urandom(4).hex())
            directory.mkdir()
            exit_stack.callback(_delete_path, directory)
            (directory / ".gitignore").write_bytes(b"*\n")
            # This callback runs first, while the staged files are still ignored.
            exit_stack.callback(_delete_path, directory / "git")
            return directory / "git"

        yield create_staging_path


def apply_plan(plan: SealPlan) -> None:
    for git_dir in plan.staged_git_dirs:
        _apply_file_stats(git_dir)
    paths_to_delete = [path for path in plan.paths_to_delete if not recovery.is_temp_path(path)]
    markers = _create_deletion_markers(paths_to_delete)
    for git_dir in plan.staged_git_dirs:
        _replace_git_dir(git_dir)
        atomic.fsync_path(Path(git_dir.path).parent)
    for path in [*paths_to_delete, *filter(recovery.is_temp_path, plan.paths_to_delete), *markers]:
        _delete_path(Path(path))


def _create_deletion_markers(paths_to_delete: list[str]) -> list[str]:
    """Create a deletion marker for each path, and return the markers.

    A copy's `.git` is marked last: until then, a rerun uses it to identify the copy's files.
    """
    sorted_paths = sorted(paths_to_delete, key=lambda path: os.path.basename(path) == DOT_GIT)
    markers = list(map(recovery.get_marker_path, sorted_paths))
    with ExitStack() as rollback:
        for marker in map(Path, markers):
            if not marker.exists():
                marker.mkdir()
                rollback.callback(marker.rmdir)
        for directory in {Path(marker).parent for marker in markers}:
            atomic.fsync_path(directory)
        rollback.pop_all()
    return markers


def _apply_file_stats(git_dir: StagedGitDir) -> None:
    for name, file_stat in reversed(git_dir.file_stats.items()):
        _apply_file_stat(git_dir.staging_directory / name, file_stat)


def _apply_file_stat(path: Path, file_stat: Stat) -> None:
    os.utime(path, (file_stat.mtime, file_stat.mtime))
    atomic.fsync_path(path)
    current_stat = path.stat()
    if current_stat.st_uid != file_stat.uid:
        os.chown(path, file_stat.uid, file_stat.gid)
    elif current_stat.st_gid != file_stat.gid:
        with suppress(PermissionError):  # the owner may not be a member of that group
            os.chown(path, -1, file_stat.gid)
    # A directory that its owner cannot write to cannot be moved, or deleted after a failure.
    path.chmod(file_stat.mode | (0o700 if file_stat.kind == "folder" and os.geteuid() else 0))


def _replace_git_dir(git_dir: StagedGitDir) -> None:
    old_path = Path(git_dir.path)
    if not os.path.lexists(old_path):  # an interrupted seal renamed it
        git_dir.staging_directory.rename(old_path)
    elif _try_exchange(git_dir.staging_directory, old_path):
        return
    elif old_path.is_dir() and not old_path.is_symlink():
        _replace_contents(git_dir, old_path)
    else:
        backup_path = old_path.with_name(SEAL_POINTER_BACKUP)
        _replace_file_with_directory(old_path, git_dir.staging_directory, backup_path)


def _try_exchange(new_path: Path, old_path: Path) -> bool:
    try:
        return atomic.swap_directories(new_path, old_path)
    except OSError as error:
        if error.errno != errno.EBUSY:  # EBUSY indicates a mount point
            raise
        return False


def _replace_file_with_directory(old_path: Path, new_path: Path, backup_path: Path) -> None:
    """Replace a file or symlink with a directory, which a single rename cannot do."""
    old_path.rename(backup_path)
    try:
        new_path.rename(old_path)
    except OSError:
        backup_path.rename(old_path)
        raise
    backup_path.unlink()


def _replace_contents(git_dir: StagedGitDir, old_path: Path) -> None:
    """Replace the contents of a `.git` that cannot be renamed, as in a container's lower layer.

    New objects are written before the files that reference them. Old objects are deleted last.
    """

    def get_write_order(name: str) -> tuple[bool, bool, bool]:
        return name in _NAMES_REPLACED_LAST, not name.startswith("objects"), name.endswith(".idx")

    for name in sorted(git_dir.file_stats, key=get_write_order):
        path = old_path / name
        file_stat = git_dir.file_stats[name]
        temp_path = atomic.make_temp_path(old_path)
        if file_stat.kind == "file":
            shutil.copy2(git_dir.staging_directory / name, temp_path)
            _apply_file_stat(temp_path, file_stat)
            temp_path.replace(path)
        elif path.is_symlink() or path.is_file():  # with reftables, refs/heads is a file
            shutil.copytree(git_dir.staging_directory / name, temp_path)
            _apply_file_stat(temp_path, file_stat)
            if not _try_exchange(temp_path, path):
                _replace_file_with_directory(path, temp_path, atomic.make_temp_path(old_path))
        elif not path.exists():
            path.mkdir()
            _apply_file_stat(path, file_stat)
        atomic.fsync_path(path.parent)
    existing_paths = walk_paths(LocalFileSystem(), str(old_path))
    existing_names = {path.removeprefix(f"{old_path}/") for path in existing_paths}
    stale_names = existing_names - git_dir.file_stats.keys()
    for name in sorted(stale_names, key=lambda name: (name.startswith("objects"), name)):
        _delete_path(old_path / name)


def _delete_path(path: Path) -> None:
    if not path.is_dir() or path.is_symlink():
        path.unlink(missing_ok=True)
        return
    try:
        shutil.rmtree(path)
    except PermissionError:  # package caches make their directories read-only
        for directory, _ in LocalFileSystem().walk_directories(str(path)):
            os.chmod(directory, 0o700)
        shutil.rmtree(path)
