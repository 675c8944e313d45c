"""The interface of a remote storage service, and a wrapper that retries its requests."""

from collections.abc import Sequence
from typing import Protocol

from forgestore.base.retry import call_with_retry
from forgestore.storage.backend import StorageBackend


class RemoteBackend(StorageBackend, Protocol):
    """A remote storage service. It is thread-safe and does not retry.

    Methods raise `TransientError` if a retry may succeed, and otherwise `ForgestoreError`. Errors
    never contain secrets.
    """

    def prepare_for_writes(self) -> None:
        """Initialize the remote for writing, or raise if the location is unsuitable."""

    def create_file(self, name: str, data: bytes) -> bool:
        """Publish a new file and all pending files. Return False if `name` already exists.

        At most one of several concurrent callers gets True.
        """


class RetryingBackend:
    """A backend wrapper that retries every call, which is safe because files are immutable."""

    def __init__(self, backend: StorageBackend) -> None:
        self._backend = backend
        self.concurrency = backend.concurrency
        self.pack_size = backend.pack_size
        self.get_location = backend.get_location

    def list_sizes(self, group: str) -> dict[str, int]:
        return call_with_retry(self._backend.list_sizes, group)

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        if not length:
            return b""
        try:
            return call_with_retry(self._backend.read_range, name, offset, length)
        except FileNotFoundError:  # remote files never move, so treat this as truncation
            return b""

    def put_file(self, name: str, chunks: Sequence[bytes]) -> None:
        call_with_retry(self._backend.put_file, name, chunks)

    def publish_files(self) -> None:
        call_with_retry(self._backend.publish_files)
