"""A Git LFS client that uses the batch API and the basic transfer adapter."""

import threading
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec

from forgestore.base.concurrency.thread_map import map_in_threads
from forgestore.base.encoding import from_json, to_json
from forgestore.base.retry import TransientError, make_http_error
from forgestore.errors import ForgestoreError
from forgestore.remote.backends import http_range
from forgestore.remote.backends.git.http_transport import HttpTransport, LfsLink, read_body

LFS_CONCURRENCY = 8

_MEDIA_TYPE = "application/vnd.git-lfs+json"
_JSON_HEADERS = {"Accept": _MEDIA_TYPE, "Content-Type": _MEDIA_TYPE}
_MAX_BATCH_OBJECTS = 100  # git-lfs's default, and the limit of some hosts
_MAX_RESPONSE_BYTES = 16 << 20
_NOT_FOUND_STATUSES = (404, 410)
_HINT = "check that the repository has Git LFS enabled, has free quota, and grants you access"


class LfsPointer(NamedTuple):
    oid: str
    size: int


class _BatchError(msgspec.Struct):
    code: int
    message: str = ""


class _BatchObject(msgspec.Struct):
    oid: str
    actions: dict[str, LfsLink] | None = None
    error: _BatchError | None = None


class _BatchResponse(msgspec.Struct):
    objects: list[_BatchObject]


class LfsClient:
    """A Git LFS client, which caches each download link until the server rejects it."""

    def __init__(self, transport: HttpTransport) -> None:
        self._transport = transport
        self._url = transport.url
        self._links: dict[LfsPointer, LfsLink | None] = {}
        self._queried_pointers: set[LfsPointer] = set()
        self._renew_lock = threading.Lock()

    def find_stored_objects(self, pointers: Iterable[LfsPointer]) -> set[LfsPointer]:
        """Return the `pointers` whose objects exist. After a failure, the next call resumes."""
        unique_pointers = list(dict.fromkeys(pointers))
        remaining_pointers = [
            pointer for pointer in unique_pointers if pointer not in self._queried_pointers
        ]
        batches = [
            (remaining_pointers[start : start + _MAX_BATCH_OBJECTS], 0)
            for start in range(0, len(remaining_pointers), _MAX_BATCH_OBJECTS)
        ]
        for batch, _ in map_in_threads(
            self._fetch_download_links, batches, min(len(batches), LFS_CONCURRENCY)
        ):
            self._queried_pointers.update(batch)
        self._queried_pointers.clear()
        return {pointer for pointer in unique_pointers if self._links[pointer]}

    def read_range(self, pointer: LfsPointer, offset: int, length: int) -> bytes:
        """Return up to `length` bytes at `offset`, or raise FileNotFoundError."""
        length = min(length, pointer.size - offset)
        if length <= 0:
            return b""
        headers = http_range.build_range_headers(offset, length)
        link = self._links.get(pointer) or self._renew_link(pointer, None)
        for is_renewed in (False, True):
            with self._transport.send_request("GET", link, headers) as response:
                status = response.status_code
                if status in (200, 206):  # a server without range support returns 200
                    return read_body(response, length, offset if status == 200 else 0)
                if status == 416:
                    return b""
                error = make_http_error(self._url, status, response.headers, _HINT)
            if is_renewed or isinstance(error, TransientError):
                break
            link = self._renew_link(pointer, link)
        raise FileNotFoundError if status in _NOT_FOUND_STATUSES else error

    def upload_object(self, pointer: LfsPointer, data: bytes) -> bool:
        """Upload `data`, or return False if the host already has the object."""
        [batch_object] = self._request_batch("upload", [pointer])
        if batch_object.error:
            raise self._make_object_error(batch_object.error)
        actions = batch_object.actions or {}
        if "upload" not in actions:
            self._fetch_download_links([pointer])
            if not self._links[pointer]:
                message = f"{self._url}: the host neither has nor accepts {pointer.oid}"
                raise TransientError(message)
            return False
        upload_headers = {"Content-Type": "application/octet-stream"}
        self._send_action("PUT", actions["upload"], upload_headers, data)
        if "verify" in actions:
            self._send_action("POST", actions["verify"], _JSON_HEADERS, to_json(pointer._asdict()))
        return True

    def _send_action(
        self, method: str, link: LfsLink, headers: dict[str, str], data: bytes
    ) -> None:
        with self._transport.send_request(method, link, headers, data) as response:
            if response.status_code in (400, 404, 422):
                status = f"the server returned HTTP {response.status_code}"
                raise TransientError(f"{self._url}: an upload was incomplete: {status}")
            if response.status_code >= 300:
                raise make_http_error(self._url, response.status_code, response.headers, _HINT)
            read_body(response, _MAX_RESPONSE_BYTES)  # drain the body to release the connection

    def _renew_link(self, pointer: LfsPointer, stale_link: LfsLink | None) -> LfsLink:
        """Return a new download link for `pointer`.

        The links of the subsequent pointers are renewed too, because links expire together and
        files are read in order.
        """
        with self._renew_lock:
            if self._links.get(pointer) is stale_link:
                cached_pointers = list(self._links)
                next_pointers = (
                    cached_pointers[cached_pointers.index(pointer) + 1 :] if stale_link else []
                )
                self._fetch_download_links([pointer, *next_pointers[: _MAX_BATCH_OBJECTS - 1]])
            link = self._links[pointer]
        if link is None:
            raise FileNotFoundError
        return link

    def _fetch_download_links(self, pointers: Sequence[LfsPointer]) -> None:
        batch_objects = self._request_batch("download", pointers)
        for pointer, batch_object in zip(pointers, batch_objects, strict=True):
            link = (batch_object.actions or {}).get("download")
            if batch_object.error and batch_object.error.code not in _NOT_FOUND_STATUSES:
                raise self._make_object_error(batch_object.error)
            if not batch_object.error and not link:
                raise TransientError(f"{self._url}: the host returned no link for {pointer.oid}")
            self._links[pointer] = None if batch_object.error else link

    def _request_batch(self, operation: str, pointers: Sequence[LfsPointer]) -> list[_BatchObject]:
        """Call the batch API, and return its results in the order of `pointers`."""
        objects = [pointer._asdict() for pointer in pointers]
        body = to_json({"operation": operation, "transfers": ["basic"], "objects": objects})
        for renew in (False, True):
            endpoint = self._transport.get_lfs_endpoint(operation, renew=renew)
            link = LfsLink(f"{endpoint.href}/objects/batch", endpoint.header)
            with self._transport.send_request("POST", link, _JSON_HEADERS, body) as response:
                if response.status_code == 200:
                    data = read_body(response, _MAX_RESPONSE_BYTES)
                    break
                if renew or not endpoint.header or response.status_code not in (401, 403):
                    raise self._transport.make_status_error(response, _HINT)
        try:
            batch_objects = from_json(data, _BatchResponse).objects
            objects_by_oid = {batch_object.oid: batch_object for batch_object in batch_objects}
            return [objects_by_oid[pointer.oid] for pointer in pointers]
        except ValueError, KeyError:
            raise TransientError(f"{self._url}: the LFS server's response is malformed") from None

    def _make_object_error(self, error: _BatchError) -> ForgestoreError:
        details = self._transport.sanitize_message(error.message)
        return make_http_error(f"{self._url} ({details})", error.code, {}, _HINT)
