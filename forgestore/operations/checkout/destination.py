"""The output directory of a checkout, which is staged and then published atomically."""

import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from forgestore.base.digest import sha256
from forgestore.fs import atomic
from forgestore.operations.checkout import manifest


class CheckoutDestination:
    """An output directory, with a staging directory from which it is replaced.

    A mount point, the working directory, or a directory with a read-only parent cannot itself be
    renamed. It is updated in place instead, by renaming its entries.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        cannot_rename = (
            directory.is_mount()
            or directory == Path.cwd()
            or not os.access(directory.parent, os.W_OK)
        )
        self._is_in_place = directory.is_dir() and (
            cannot_rename or any((directory / name).exists() for name in manifest.IGNORED_NAMES)
        )
        sibling_name = f"{manifest.TEMP_NAME}-{sha256(bytes(directory)).hex()[:16]}"
        if self._is_in_place:
            self._temp_directory = directory / manifest.TEMP_NAME
        else:
            self._temp_directory = directory.parent / sibling_name
        self._swap_marker = self._temp_directory / "swapping"
        self.staging_directory = self._temp_directory / "new"

    def list_entries(self) -> set[str]:
        """Return the directory's entry names, excluding stale entries of an interrupted swap."""
        if not self.directory.exists():
            return set()
        names = set(os.listdir(self.directory)) - manifest.IGNORED_NAMES
        return names.difference(manifest.ROOT_NAMES) if self._is_swap_interrupted() else names

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Lock the destination against other checkouts, and delete stale temporary files."""
        lock_path = self._temp_directory / "lock"
        with ExitStack() as exit_stack:
            while True:
                self._temp_directory.mkdir(parents=True, exist_ok=True)
                with suppress(FileNotFoundError):
                    descriptor = exit_stack.enter_context(atomic.acquire_lock(lock_path))
                    if os.path.samestat(os.fstat(descriptor), lock_path.stat()):
                        break
                exit_stack.close()  # the previous owner deleted the lock file, so retry
            try:
                self._remove_temp_files()
                yield
            finally:
                self._remove_temp_files()
                with suppress(OSError):
                    lock_path.unlink()
                    exit_stack.close()  # NFS and FUSE keep a deleted file while it is open
                    self._temp_directory.rmdir()

    def publish_checkout(self) -> None:
        """Replace the destination with the staged checkout."""
        if not self._is_in_place:
            if self.directory.exists():
                shutil.copymode(self.directory, self.staging_directory)
            if not self.directory.exists() or not os.listdir(self.directory):
                os.rename(self.staging_directory, self.directory)
            elif not atomic.swap_directories(self.staging_directory, self.directory):
                self._swap_entries([(self.staging_directory, self.directory)])
            return
        self._swap_marker.touch()
        self._swap_entries(
            [(self.staging_directory / name, self.directory / name) for name in manifest.ROOT_NAMES]
        )

    def publish_files(self, final_name: str) -> None:
        """Publish any staged files to an empty destination.

        `final_name` is moved last, so its presence shows that the output is complete.
        """
        if self._is_in_place:
            names = sorted(os.listdir(self.staging_directory), key=lambda name: name == final_name)
            self._swap_entries(
                [(self.staging_directory / name, self.directory / name) for name in names]
            )
        else:
            self.publish_checkout()

    def _is_swap_interrupted(self) -> bool:
        """Return whether a swap was interrupted.

        bench.json is removed first and added last, so a checkout that has it is complete.
        """
        entry_exists = [os.path.lexists(self.directory / name) for name in manifest.ROOT_NAMES]
        return self._swap_marker.exists() and any(entry_exists) and not entry_exists[-1]

    def _swap_entries(self, moves: list[tuple[Path, Path]]) -> None:
        """Rename each source in `moves` to its target, and undo the renames on failure.

        All existing targets are moved to a backup first, so old and new entries are never mixed.
        """
        (self._temp_directory / "old").mkdir()
        backup_moves = [
            (target, self._temp_directory / "old" / target.name)
            for _, target in moves[::-1]
            if os.path.lexists(target)
        ]
        undo_moves = []
        try:
            for source, destination in backup_moves + moves:
                os.rename(source, destination)
                undo_moves.append((destination, source))
        except BaseException:
            for source, destination in reversed(undo_moves):
                os.rename(source, destination)
            raise

    def _remove_temp_files(self) -> None:
        for name in ("new", "old"):
            shutil.rmtree(self._temp_directory / name, ignore_errors=True)
        if not self._is_swap_interrupted():
            with suppress(OSError):
                self._swap_marker.unlink()
