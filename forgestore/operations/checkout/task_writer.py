"""Write tasks into a private directory. This runs in worker processes."""

import os
import shutil
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass

from forgestore.base.encoding import to_bytes, to_text
from forgestore.catalog.content_roots import attribute_problems
from forgestore.errors import (
    AbsentError,
    DamageError,
    ForgestoreError,
    Problem,
    make_corruption_error,
)
from forgestore.fs import atomic
from forgestore.operations.checkout import manifest
from forgestore.operations.checkout.manifest import TaskManifestLines
from forgestore.storage.content.reader import ContentReader
from forgestore.task import loader
from forgestore.task.listing import Listing, ListingEntry, is_task_id
from forgestore.task.record import Task

MODE_BY_KIND = {"file": 0o644, "exec": 0o755, "folder": 0o755}

# Every entry is created exclusively, in a directory created here, so no symlink is followed.
_CREATE_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_EXCL


@dataclass
class TaskWriter:
    """A callable that writes a batch of tasks below `directory`.

    `needs_chmod` is true if the umask clears bits of `MODE_BY_KIND`, which must then be set again.
    """

    content: ContentReader
    directory: bytes
    needs_chmod: bool

    def __call__(self, tasks: Sequence[Task]) -> tuple[list[TaskManifestLines], list[Problem]]:
        task_lines = []
        problems = []
        for task in tasks:
            try:
                task_lines.append(manifest.encode_task_lines(task, self._write_task(task)))
            except (AbsentError, DamageError) as error:
                problems += attribute_problems(task, error)
        return task_lines, problems

    def _write_task(self, task: Task) -> Listing:
        if not is_task_id(task.task_id):
            raise make_corruption_error(task.task_id, "is not a valid directory name")
        listing = loader.read_verified_listing(self.content, task)
        root = self.directory + b"/" + to_bytes(task.task_id)
        self._write_entries([ListingEntry(to_bytes(task.task_id), "folder")], self.directory)
        try:
            self._write_entries(listing, root)
        except AbsentError:  # the task is written again after a fetch
            shutil.rmtree(root)
            raise
        return listing

    def _write_entries(self, listing: Listing, directory: bytes) -> None:
        directory_fd = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            for entry in listing:
                if entry.digest:
                    self._write_file(entry, directory_fd)
                elif entry.target:
                    os.symlink(entry.target, entry.path, dir_fd=directory_fd)
                else:
                    os.mkdir(entry.path, MODE_BY_KIND["folder"], dir_fd=directory_fd)
                if self.needs_chmod and not entry.target:
                    os.chmod(entry.path, MODE_BY_KIND[entry.kind], dir_fd=directory_fd)
        except FileExistsError:
            raise self._build_collision_error(directory + b"/" + entry.path) from None
        except OSError as error:
            error.filename = error.filename2 = directory + b"/" + entry.path
            raise
        finally:
            os.close(directory_fd)

    def _write_file(self, entry: ListingEntry, directory_fd: int) -> None:
        descriptor = os.open(
            entry.path, _CREATE_FLAGS, MODE_BY_KIND[entry.kind], dir_fd=directory_fd
        )
        try:
            for chunk in self.content.stream_file(entry.digest, entry.size):
                atomic.write_all(descriptor, chunk)
        finally:
            os.close(descriptor)

    def _build_collision_error(self, path: bytes) -> ForgestoreError:
        """Return the error for two paths that the file system treats as the same name."""
        parent = os.path.dirname(path)
        siblings = (os.path.join(parent, name) for name in os.listdir(parent))
        colliding_path = next(
            (sibling for sibling in siblings if _normalize_name(sibling) == _normalize_name(path)),
            parent + b"/?",
        )
        first_name, second_name = (
            to_text(full_path[len(self.directory) + 1 :]) for full_path in (colliding_path, path)
        )
        hint = "check out on a file system that distinguishes case and Unicode normalization forms"
        return ForgestoreError(
            f"{first_name} and {second_name} are the same name on this file system", hint
        )


def _normalize_name(name: bytes) -> str:
    """Return `name` in NFD form, case-folded, and without trailing dots and spaces.

    Names with equal results can collide on some file system.
    """
    return unicodedata.normalize("NFD", to_text(name)).casefold().rstrip(". ")
