"""The Python API: one method for each command.

Each method imports its operation lazily, so that a command loads only the modules that it needs.
"""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.api.base import DEFAULT_STORE_NAME, Strings, StrPath, to_path_list
from forgestore.api.benches import BenchMethods
from forgestore.api.formats import FormatMethods
from forgestore.api.images import ImageMethods
from forgestore.api.maintenance import MaintenanceMethods
from forgestore.api.remotes import RemoteMethods
from forgestore.api.results import ResultMethods
from forgestore.api.tasks import PoolMethods
from forgestore.base.progress import Progress, ignore_progress
from forgestore.errors import ForgestoreError, translate_system_errors
from forgestore.fs import atomic
from forgestore.storage import layout

if TYPE_CHECKING:
    from forgestore.operations.checkout.run import CheckedOut
    from forgestore.operations.ingest.add import Checked
    from forgestore.operations.maintenance.verify import Verified


class Store(
    PoolMethods,
    BenchMethods,
    ImageMethods,
    ResultMethods,
    FormatMethods,
    RemoteMethods,
    MaintenanceMethods,
):
    """A store on disk. It keeps nothing open between calls, so threads and processes may share it.

    A parameter that accepts several paths, ids or conditions also accepts a single value.
    """

    def __repr__(self) -> str:
        return f"Store({str(self.path)!r})"

    @classmethod
    def init(
        cls, path: StrPath = DEFAULT_STORE_NAME, *, progress: Progress = ignore_progress
    ) -> Store:
        """Create a store in the directory `path`, or open it if it exists."""
        with translate_system_errors():
            directory = Path(path).absolute()
            if not layout.is_store(directory):
                # Only the owner decides to share a store.
                atomic.make_directory(directory, share=False)
                layout.create_store(directory)
        return cls(path, progress=progress)

    @classmethod
    def find(cls, start: StrPath = ".", *, progress: Progress = ignore_progress) -> Store:
        """Open the nearest `.forgestore` in the directory `start` or one of its ancestors."""
        directory = Path(os.path.realpath(start))
        candidates = (ancestor / DEFAULT_STORE_NAME for ancestor in (directory, *directory.parents))
        store_path = next(
            (candidate for candidate in candidates if candidate.is_dir()),
            directory / DEFAULT_STORE_NAME,
        )
        return cls(store_path, progress=progress)

    @classmethod
    def clone(
        cls,
        url: StrPath,
        path: StrPath = DEFAULT_STORE_NAME,
        *,
        trust: StrPath | None = None,
        progress: Progress = ignore_progress,
    ) -> Store:
        """Create a store with a remote's history. Content is fetched on demand.

        `trust` is an allowed-signers file. All history that the store ever receives must be signed
        by one of those signers.
        """
        from forgestore.operations.workspace.configured_remotes import DEFAULT_REMOTE
        from forgestore.remote.remote import Remote

        with translate_system_errors():
            remote = Remote(url)
            remote.read_head()
        is_new = not os.path.lexists(path)
        store = cls.init(path, progress=progress)
        if store._has_history():
            raise ForgestoreError(f"a store already exists at {path}", "use `forgestore pull`")
        try:
            # Save the remote first: a store with history but no remote could neither fetch nor be
            # cloned again.
            store.config(f"remotes.{DEFAULT_REMOTE}", remote.url)
            store.pull(url, trust=trust)
        except ForgestoreError:
            if is_new:  # otherwise it would be indistinguishable from an empty pool
                shutil.rmtree(path, ignore_errors=True)
            raise
        return store

    def _has_history(self) -> bool:
        with self._open_workspace() as workspace:
            return workspace.history.read_refs().main is not None


def check(paths: StrPath | Iterable[StrPath], *, progress: Progress = ignore_progress) -> Checked:
    """Validate the packages at or below `paths` without storing them."""
    from forgestore.operations.ingest import add

    with translate_system_errors():
        return add.check_packages(to_path_list(paths), progress)


def verify_folder(
    folder: StrPath, *, images: bool = False, progress: Progress = ignore_progress
) -> Verified:
    """Find changed, missing and extra files in the checkout `folder`.

    With `images`, also verify its images in the engine.
    """
    from forgestore.operations.maintenance.verify import verify_checkout

    with translate_system_errors():
        return verify_checkout(Path(folder), progress, images=images)


def checkout_from(
    url: StrPath,
    ref: str,
    folder: StrPath,
    *,
    tasks: Strings | None = None,
    load: bool = False,
    store: StrPath | None = None,
    trust: StrPath | None = None,
    progress: Progress = ignore_progress,
) -> CheckedOut:
    """Check out `ref` from a remote in one step.

    This uses the store at `store`, or else a store in the user's cache.
    """
    from forgestore.operations.workspace.configured_remotes import DEFAULT_REMOTE
    from forgestore.remote.remote import Remote

    remote = Remote(url)
    store = layout.get_cache_store_path(remote.key) if store is None else store
    if layout.is_store(Path(store)):
        local_store = Store(store, progress=progress)
    else:
        with translate_system_errors():
            remote.read_head()
        local_store = Store.init(store, progress=progress)
    # The store is new, or its creation was interrupted.
    if not local_store.remotes() and not local_store._has_history():
        local_store.remote_add(DEFAULT_REMOTE, remote.url)
    is_path = remote.kind == "folder" and url not in local_store.remotes()
    source = remote.url if is_path else url
    return local_store.checkout(ref, folder, tasks=tasks, load=load, remote=source, trust=trust)
