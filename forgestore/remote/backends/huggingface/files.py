"""List and read the files of a Hub dataset with few requests."""

import threading
from contextlib import suppress

from huggingface_hub import HfApi, RepoFile, get_session, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from forgestore.base.retry import TransientError
from forgestore.errors import ForgestoreError, NotFoundError
from forgestore.remote.backends import http_range
from forgestore.remote.backends.huggingface.client import open_hub_client

_MAX_SMALL_FILE_BYTES = 8 << 20


def get_sharded_path(name: str) -> str:
    """Return the dataset path of `GROUP/NAME`. A Hub directory is limited to 10,000 entries."""
    group, _, filename = name.partition("/")
    if filename.isdecimal():  # 1,000 heads per directory
        return f"{group}/{filename[:-3] or 0}/{filename}"
    return f"{group}/{filename[:2]}/{filename}"


class HubFileReader:
    concurrency = 8
    pack_size = 64 << 20

    def __init__(self, url: str) -> None:
        self.url = url
        self.repository = url.removeprefix("hf://datasets/")
        self._links: dict[str, str] = {}
        self._links_lock = threading.Lock()

    def get_location(self, name: str) -> str:
        return f"{self.url}/{get_sharded_path(name)}"

    def list_sizes(self, group: str) -> dict[str, int]:
        sizes: dict[str, int] = {}
        with suppress(FileNotFoundError, NotFoundError), open_hub_client(self.url) as api:
            entries = api.list_repo_tree(
                self.repository, group, recursive=True, repo_type="dataset"
            )
            for entry in entries:
                name = entry.path.rpartition("/")[2]
                expected_path = get_sharded_path(f"{group}/{name}")
                if isinstance(entry, RepoFile) and entry.path == expected_path:
                    if name in sizes:  # cyclic pagination would never terminate
                        raise TransientError(f"{self.url}: duplicate file in a directory listing")
                    sizes[name] = int(entry.size)
        return sizes

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        path = get_sharded_path(name)
        location = self.get_location(name)
        if link := self._links.get(path):
            try:
                with open_hub_client(location):
                    return _fetch_range(link, offset, length)
            except TransientError:
                raise
            except ForgestoreError, FileNotFoundError:  # the link may have expired
                self._links.pop(path, None)
        with open_hub_client(location) as api:
            url = self._resolve_link(api, path) if offset else self._get_file_url(api, path)
            return _fetch_range(url, offset, length)

    def read_small_file(self, path: str, commit: str) -> bytes | None:
        """Return the content of the small file `path` at `commit`, or None if it is missing."""
        try:
            with open_hub_client(f"{self.url}/{path}") as api:
                url = self._get_file_url(api, path, commit)
                data = _fetch_range(url, 0, _MAX_SMALL_FILE_BYTES + 1)
        except FileNotFoundError:
            return None
        if len(data) > _MAX_SMALL_FILE_BYTES:
            raise ForgestoreError(f"{self.url}/{path} is larger than 8 MiB", "shorten it")
        return data

    def _get_file_url(self, api: HfApi, path: str, commit: str = "main") -> str:
        return f"{api.endpoint}/datasets/{self.repository}/resolve/{commit}/{path}"

    def _resolve_link(self, api: HfApi, path: str) -> str:
        """Resolve and cache a large file's storage URL, so that each range needs one request."""
        with self._links_lock:
            if not (link := self._links.get(path)):
                url = self._get_file_url(api, path)
                response = get_session().head(
                    url, headers=build_hf_headers(), follow_redirects=False
                )
                hf_raise_for_status(response)
                link = self._links[path] = str((response.next_request or response.request).url)
            return link


def _fetch_range(url: str, offset: int, length: int) -> bytes:
    headers = build_hf_headers(headers=http_range.build_range_headers(offset, length))
    with get_session().stream("GET", url, headers=headers, follow_redirects=True) as response:
        if response.status_code == 416:
            return b""
        hf_raise_for_status(response)
        is_range = response.status_code == 206  # a mirror may send the whole file
        return http_range.extract_range(response.iter_bytes(), 0 if is_range else offset, length)
