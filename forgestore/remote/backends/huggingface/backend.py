"""The backend for a Hugging Face Hub dataset. Files are uploaded first, then committed."""

import io
import threading
from bisect import bisect_right
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd

from forgestore.base.retry import TransientError, call_with_retry
from forgestore.errors import ForgestoreError, NotFoundError
from forgestore.fs.random_access import RandomAccessFile
from forgestore.remote.backends.huggingface.client import CommitConflictError, open_hub_client
from forgestore.remote.backends.huggingface.files import HubFileReader, get_sharded_path

MANIFEST_FILENAME = "MANIFEST.jsonl"
README_FILENAME = "README.md"
_ATTRIBUTES_FILENAME = ".gitattributes"
MAX_PENDING_FILES = 96  # the Hub advises 100 files per commit, and a head adds two more
_LFS_RULES = [
    b"*.%s filter=lfs diff=lfs merge=lfs -text" % suffix for suffix in (b"pack", b"idx", b"map")
]
_MAX_COMMIT_ATTEMPTS = 20


class DatasetCard(NamedTuple):
    """The dataset card files committed with a head. `update_readme` returns the updated README."""

    manifest: Sequence[bytes]
    update_readme: Callable[[bytes], bytes]


class HubBackend(HubFileReader):
    def __init__(self, url: str) -> None:
        super().__init__(url)
        self.card: DatasetCard | None = None
        """The dataset card to commit in the next `create_file` call, which resets it to None."""
        self._pending_additions: dict[str, CommitOperationAdd] = {}
        self._commit_lock = threading.RLock()

    def prepare_for_writes(self) -> None:
        with suppress(NotFoundError):
            self._retry_on_conflict(self._add_lfs_rules)
            return
        with open_hub_client(self.url) as api:  # private, because a pool contains solutions
            api.create_repo(self.repository, repo_type="dataset", private=True, exist_ok=True)
        self._retry_on_conflict(self._add_lfs_rules)

    def put_file(self, name: str, chunks: Sequence[bytes]) -> None:
        addition = self._upload_file(get_sharded_path(name), chunks)
        with self._commit_lock:
            self._pending_additions[name] = addition
            if len(self._pending_additions) >= MAX_PENDING_FILES:
                self.publish_files()

    def publish_files(self) -> None:
        with self._commit_lock:
            while names := list(self._pending_additions)[:MAX_PENDING_FILES]:
                additions = [self._pending_additions[name] for name in names]
                self._create_commit("Add content", additions)
                for name in names:
                    del self._pending_additions[name]

    def create_file(self, name: str, data: bytes) -> bool:
        path = get_sharded_path(name)
        card = self.card
        # Upload before checking that the name is free: the client omits a file that it finds
        # unchanged, and skips the parent check if no file remains.
        additions = [_retry_request(self._upload_file, path, [data])]
        if card:
            additions.append(_retry_request(self._upload_file, MANIFEST_FILENAME, card.manifest))

        def try_commit(parent: str) -> bool:
            existing_data = _retry_request(self.read_small_file, path, parent)
            if existing_data is None:
                files = [*self._pending_additions.values(), *additions]
                if card:
                    old_readme = _retry_request(self.read_small_file, README_FILENAME, parent)
                    readme = card.update_readme(old_readme or b"")
                    files.append(_retry_request(self._upload_file, README_FILENAME, [readme]))
                self._create_commit(f"Add {name}", files, parent)
            if existing_data in (None, data):  # equal if a commit's response was dropped
                self._pending_additions.clear()
            return existing_data is None

        with self._commit_lock:
            is_created = self._retry_on_conflict(try_commit)
        self.card = None
        return is_created

    def _retry_on_conflict[Result](self, function: Callable[[str], Result]) -> Result:
        """Call `function` with the latest commit id, and retry after each `CommitConflictError`."""
        tried_parents: list[str] = []
        while len(tried_parents) < _MAX_COMMIT_ATTEMPTS:
            parent = _retry_request(self._get_latest_commit)
            if parent in tried_parents:
                break
            tried_parents.append(parent)
            with suppress(CommitConflictError):
                return function(parent)
        raise CommitConflictError(f"{self.url}: too many conflicts with concurrent commits")

    def _get_latest_commit(self) -> str:
        with open_hub_client(self.url) as api:
            return str(api.dataset_info(self.repository, revision="main", expand=["sha"]).sha)

    def _add_lfs_rules(self, parent: str) -> None:
        """Add the missing `_LFS_RULES` to .gitattributes, so that the Hub adds no line per pack."""
        attributes = _retry_request(self.read_small_file, _ATTRIBUTES_FILENAME, parent) or b""
        missing_rules = [rule + b"\n" for rule in _LFS_RULES if rule not in attributes.splitlines()]
        if missing_rules:
            with open_hub_client(self.url) as api:
                existing_manifest = api.get_paths_info(
                    self.repository, MANIFEST_FILENAME, repo_type="dataset"
                )
            if existing_manifest and not self.list_sizes("heads"):
                reason = f"is not a remote, and a push would replace its {MANIFEST_FILENAME}"
                hint = "name a new dataset, or move that file"
                raise ForgestoreError(f"{self.url} {reason}", hint)
            separator = b"\n" if attributes and not attributes.endswith(b"\n") else b""
            chunks = [attributes, separator, *missing_rules]
            addition = self._upload_file(_ATTRIBUTES_FILENAME, chunks)
            self._create_commit("Keep packs in LFS", [addition], parent)

    def _upload_file(self, path: str, chunks: Sequence[bytes]) -> CommitOperationAdd:
        """Return the commit operation for `path`, uploading `chunks` first if it is an LFS file."""
        self._links.pop(path, None)
        addition = CommitOperationAdd(path, io.BufferedReader(_ConcatenatedFile(chunks)))
        with open_hub_client(f"{self.url}/{path}") as api:
            # Otherwise the dataset's .gitignore would make the client silently skip files.
            api.preupload_lfs_files(
                self.repository, [addition], repo_type="dataset", gitignore_content="#\n"
            )
        return addition

    def _create_commit(
        self, message: str, additions: list[CommitOperationAdd], parent: str | None = None
    ) -> None:
        with open_hub_client(self.url) as api:
            api.create_commit(
                self.repository,
                additions,
                commit_message=message,
                repo_type="dataset",
                parent_commit=parent,
            )


def _retry_request[**Arguments, Result](
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call `function`, retrying transient errors, and raise the last error as non-transient.

    A commit needs many requests, so each request is retried separately. The caller does not retry a
    non-transient error, so the attempts do not multiply.
    """
    try:
        return call_with_retry(function, *args, **kwargs)
    except TransientError as error:
        raise ForgestoreError(error.message, error.hint) from None


class _ConcatenatedFile(RandomAccessFile):
    """A file view of several chunks, which avoids a second copy of a pack in memory."""

    def __init__(self, chunks: Sequence[bytes]) -> None:
        self._chunks = chunks
        self._chunk_offsets = list(accumulate(map(len, chunks), initial=0))
        super().__init__(self._chunk_offsets[-1])

    def read_at(self, offset: int, buffer: memoryview) -> int:
        index = bisect_right(self._chunk_offsets, offset) - 1
        start = offset - self._chunk_offsets[index]
        chunk_view = memoryview(self._chunks[index])[start : start + len(buffer)]
        buffer[: len(chunk_view)] = chunk_view
        return len(chunk_view)
