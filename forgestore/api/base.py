"""The base class and argument conversions that all `Store` methods share."""

import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from forgestore.base.progress import Progress, ignore_progress
from forgestore.errors import ForgestoreError, UsageError, translate_system_errors
from forgestore.fs import atomic
from forgestore.operations.workspace import Workspace
from forgestore.storage import layout

DEFAULT_STORE_NAME = ".forgestore"

type StrPath = str | os.PathLike[str]
type Strings = str | Iterable[str]


class StoreBase:
    def __init__(
        self, path: StrPath = DEFAULT_STORE_NAME, *, progress: Progress = ignore_progress
    ) -> None:
        """Open the store in the directory `path`."""
        self.path = Path(path).absolute()
        self.progress = progress
        with translate_system_errors():
            layout.check_store_format(self.path)

    @contextmanager
    def _open_workspace(
        self, trust: StrPath | None = None, *, will_commit: bool = False
    ) -> Iterator[Workspace]:
        """Open the store for one command.

        With `will_commit`, first check that the history is writable and the signing key loads.
        """
        with (
            translate_system_errors(),
            self._translate_permission_errors(),
            closing(Workspace(self.path, self.progress)) as workspace,
        ):
            if trust is not None:
                from forgestore.operations.trust import set_trusted_signers

                set_trusted_signers(workspace, trust)
            if will_commit:  # fail early, before work that could not be committed
                if not atomic.is_writable(workspace.history.directory):
                    raise self._build_read_only_error()
                workspace.history.load_signing_key()
            yield workspace

    @contextmanager
    def _translate_permission_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_in_store = Path(str(error.filename)).is_relative_to(self.path)
            if is_in_store and error.errno in (errno.EACCES, errno.EROFS):
                git_directory = self.path / layout.GIT_DIRECTORY
                is_readable = os.access(git_directory, os.R_OK | os.X_OK)
                if is_readable and not atomic.is_writable(git_directory):
                    raise self._build_read_only_error() from error
            raise

    def _build_read_only_error(self) -> ForgestoreError:
        cause = "is read-only for this user"
        if os.statvfs(self.path).f_flag & os.ST_RDONLY:
            cause = "is on a read-only file system"
        hint = "this command writes to the store; get write access, or work in a copy of the store"
        return ForgestoreError(f"the store at {self.path} {cause}", hint)


def to_path_list(paths: StrPath | Iterable[StrPath]) -> list[StrPath]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def to_string_list(strings: Strings) -> list[str]:
    return [strings] if isinstance(strings, str) else list(strings)


def to_id_list(ids: Strings | None) -> list[str]:
    """Convert `ids` to a list. None selects all tasks, and is returned as an empty list.

    An empty `ids`, such as a filter may produce, is rejected so that it never selects all tasks.
    """
    task_ids = [] if ids is None else to_string_list(ids)
    if ids is not None and not task_ids:
        raise UsageError("the list of ids is empty", "pass None to select all tasks")
    return task_ids
