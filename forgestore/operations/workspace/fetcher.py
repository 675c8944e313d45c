"""Fetch the files, tasks and images that a store is missing."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.base.digest import Digest, parse_digest
from forgestore.base.progress import Progress
from forgestore.catalog import content_roots
from forgestore.catalog.content_roots import ContentRoot
from forgestore.errors import AbsentError, DamageError
from forgestore.image.record import ImageRecord
from forgestore.storage.config import StoreConfig
from forgestore.storage.content.reader import ContentReader
from forgestore.task import listing, loader
from forgestore.task.record import Task

if TYPE_CHECKING:
    from forgestore.operations.workspace.download import Downloader, FetchErrors
    from forgestore.remote.remote import Remote

_TASK_BATCH_SIZE = 20_000


class ContentFetcher:
    """Fetches missing content from `remote`, or else from each remote that `config` names.

    A file that cannot be fetched raises no error here. Its causes are kept in `errors`, and are
    reported when the file is read.
    """

    def __init__(
        self,
        store_path: Path,
        content: ContentReader,
        config: StoreConfig,
        progress: Progress,
        remote: Remote | None,
    ) -> None:
        self._store_path = store_path
        self._content = content
        self._config = config
        self._progress = progress
        self._remote = remote
        self.errors: FetchErrors = {}

    @property
    def fetched_bytes(self) -> int:
        return self._downloader.downloaded_bytes

    def fetch_files(self, digests: Iterable[Digest]) -> None:
        requested_digests = list(digests)
        if not requested_digests or not (self._remote or self._config.remotes):
            return
        from forgestore.base.concurrency import worker

        if worker.is_worker():  # only the parent process has the remotes' credentials
            self.errors |= worker.call_parent(requested_digests)
            self._content.reload_index()
        else:
            self.errors |= self._downloader.download_files(requested_digests)

    def fetch_for_worker(self, digests: list[Digest]) -> FetchErrors:
        """Handle a `fetch_files` call from a worker process, and return its errors."""
        self._content.reload_index()  # workers may have stored content
        return self._downloader.download_files(digests)

    def fetch_tasks(self, tasks: Sequence[Task]) -> None:
        for start_index in range(0, len(tasks), _TASK_BATCH_SIZE):
            batch = tasks[start_index : start_index + _TASK_BATCH_SIZE]
            self.fetch_files(parse_digest(task.listing) for task in batch)
            file_digests = set[Digest]()
            for task in batch:
                try:
                    task_listing = loader.read_listing(self._content, task)
                except AbsentError, DamageError:
                    continue  # reported with all other errors when the task is read
                entries = listing.get_file_entries(task_listing)
                file_digests.update([entry.digest for entry in entries])
            self.fetch_files(file_digests)

    def fetch_images(self, images: Iterable[ImageRecord]) -> None:
        self.fetch_roots(content_roots.collect_image_roots(images))

    def fetch_roots(self, roots: Sequence[ContentRoot]) -> None:
        self.fetch_tasks([root for root in roots if isinstance(root, Task)])
        self.fetch_files(parse_digest(root.digest) for root in roots if not isinstance(root, Task))

    @cached_property
    def _downloader(self) -> Downloader:
        # Imported here, because most commands fetch nothing.
        from forgestore.operations.workspace.configured_remotes import list_remotes
        from forgestore.operations.workspace.download import Downloader

        remotes = [self._remote] if self._remote else list_remotes(self._config)
        return Downloader(self._store_path, self._content, remotes, self._progress)
