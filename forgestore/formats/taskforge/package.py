"""Restore the files and modes that a download changed, and report Git LFS pointers."""

import os
from pathlib import Path
from stat import S_IXUSR
from typing import NamedTuple

from msgspec.structs import replace

from forgestore.errors import Problem
from forgestore.formats.taskforge.entries import PoolEntry
from forgestore.formats.taskforge.repository import (
    LFS_POINTER_REASON,
    SUMS_FILENAME,
    DownloadedRepository,
    is_lfs_pointer,
    walk_files,
)
from forgestore.fs import atomic
from forgestore.operations.ingest.package_reader import PackageReadResult


class DownloadedPackage(NamedTuple):
    """A package that is read from `directory`, and reported to the user as `origin`."""

    directory: Path
    origin: Path
    has_checksums: bool

    @classmethod
    def from_entry(
        cls, source: DownloadedRepository, entry: PoolEntry, temp_directory: Path
    ) -> DownloadedPackage:
        """Locate the package, copying it to `temp_directory` if it needs to be restored.

        The Hub's cache replaces files with links, and the Hub drops the exec bit.
        """
        directory = origin = source.resolve_path(entry.directory)
        extension = entry.fields.forgestore
        executables = set(extension.executable if extension else ())
        if source.is_snapshot or _find_missing_exec_bits(origin, executables):
            directory = atomic.make_temp_path(temp_directory)
            source.copy_directory(entry.directory, directory)
            for path in _find_missing_exec_bits(directory, executables):
                path.chmod(0o755)
        has_checksums = entry.checksums is not None or os.path.lexists(origin / SUMS_FILENAME)
        return cls(directory, origin, has_checksums)

    def annotate_result(self, result: PackageReadResult) -> PackageReadResult:
        """Report Git LFS pointers and missing checksums, with paths below `origin`.

        A pointer that matches its checksum is a regular file.
        """
        if result.problems or not self.has_checksums:
            files = (path for path in walk_files(self.directory) if not path.is_symlink())
            pointers = [
                Problem(str(path), LFS_POINTER_REASON) for path in filter(is_lfs_pointer, files)
            ]
            if pointers:
                result = PackageReadResult(result.task_id, None, pointers)
        notes = result.notes
        if result.task and not self.has_checksums:
            reason = f"has no {SUMS_FILENAME} to be checked against"
            notes = [*notes, Problem(str(self.origin), reason)]
        return replace(
            result,
            problems=self._rebase_problems(result.problems),
            notes=self._rebase_problems(notes),
        )

    def _rebase_problems(self, problems: list[Problem]) -> list[Problem]:
        return [
            replace(problem, path=problem.path.replace(str(self.directory), str(self.origin)))
            for problem in problems
        ]


def _find_missing_exec_bits(directory: Path, executables: set[str]) -> list[Path]:
    """Return the `executables` that have no exec bit, without opening their untrusted paths."""
    if not executables:
        return []
    matches = (
        path for path in walk_files(directory) if str(path.relative_to(directory)) in executables
    )
    return [path for path in matches if not (path.is_symlink() or path.stat().st_mode & S_IXUSR)]
