"""Open a remote by its URL."""

import os
from pathlib import Path

from forgestore.base.digest import sha256
from forgestore.base.encoding import to_bytes
from forgestore.errors import NotFoundError
from forgestore.remote.backend import RemoteBackend, RetryingBackend
from forgestore.remote.backends.directory import DirectoryBackend
from forgestore.remote.head import RemoteHead
from forgestore.remote.history_store import FileHistoryStore, HistoryStore
from forgestore.remote.url import RemoteAddress, parse_remote_url


class Remote:
    """A remote's backend and history store. Construction makes no requests."""

    def __init__(self, url: str | os.PathLike[str]) -> None:
        address = parse_remote_url(url)
        self.kind = address.kind
        self.url = address.url
        self.key = sha256(to_bytes(self.url)).hex()[:16]
        self.backend, self.history_store = _create_backend(address)
        self.files = RetryingBackend(self.backend)

    def read_head(self) -> RemoteHead:
        head = self.history_store.read_head()
        if head is None:
            hint = "check the URL and your credentials; `forgestore push` creates a remote"
            raise NotFoundError(f"there is no forgestore remote at {self.url}", hint)
        return head


def _create_backend(address: RemoteAddress) -> tuple[RemoteBackend, HistoryStore]:
    """Create the backend and the history store for `address`.

    Client libraries are imported lazily because they are slow to import.
    """
    backend: RemoteBackend
    match address.kind:
        case "folder":
            backend = DirectoryBackend(Path(address.url))
        case "s3":
            from forgestore.remote.backends.s3.backend import S3Backend

            backend = S3Backend(address.url)
        case "hub":
            from forgestore.remote.backends.huggingface.backend import HubBackend

            backend = HubBackend(address.url)
        case "git":
            from forgestore.remote.backends.git.connect import create_git_backend

            return create_git_backend(address)
    return backend, FileHistoryStore(backend)
