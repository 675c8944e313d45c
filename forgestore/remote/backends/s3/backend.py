"""The backend for S3, and for any S3-compatible server that supports `If-None-Match`."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from forgestore.base.retry import TransientError, make_http_error
from forgestore.errors import ForgestoreError
from forgestore.storage.backend import DEFAULT_PACK_BYTES

if TYPE_CHECKING:
    from obstore.store import S3Store

_PROBE_KEY = "heads/probe"
_STATUS_PATTERN = re.compile(r"status code: ([0-9]{3})")
_ERROR_CODE_PATTERN = re.compile(r"<Code>(\w+)</Code>")
_SYSTEM_ERROR = re.compile(r'kind: \w+,\s*message: "([\w ]+)"')
_CORRUPT_REQUEST_CODES = (
    "XAmzContentSHA256Mismatch",
    "BadDigest",
    "IncompleteBody",
    "RequestTimeout",
)
_WRONG_REGION_PATTERN = re.compile(
    "redirect without LOCATION|<Code>(AuthorizationHeaderMalformed|IllegalLocationConstraint)"
)
_HINT = "check the bucket's name, and your AWS credentials, region and endpoint"


class S3Backend:
    concurrency = 16
    pack_size = DEFAULT_PACK_BYTES

    def __init__(self, url: str) -> None:
        self._url = url

    def get_location(self, name: str) -> str:
        return f"{self._url}/{name}"

    def list_sizes(self, group: str) -> dict[str, int]:
        with self._use_store(group) as store:
            objects = store.list_with_delimiter(group)["objects"]
        return {metadata["path"].rpartition("/")[2]: metadata["size"] for metadata in objects}

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        with self._use_store(name) as store:
            return store.get_range(name, start=offset, length=length).to_bytes()

    def put_file(self, name: str, chunks: Sequence[bytes]) -> None:
        with self._use_store(name) as store:
            store.put(name, b"".join(chunks), use_multipart=False)

    def publish_files(self) -> None:
        """Do nothing: `put_file` already makes each file durable."""

    def create_file(self, name: str, data: bytes) -> bool:
        with self._use_store(name) as store:
            from obstore.exceptions import AlreadyExistsError

            try:
                store.put(name, data, mode="create")
            except AlreadyExistsError:
                return False
        return True

    def prepare_for_writes(self) -> None:
        if self.create_file(_PROBE_KEY, b"\n") and self.create_file(_PROBE_KEY, b"\n"):
            raise ForgestoreError(
                f"the server of {self._url} ignores conditional writes, so pushes could be lost",
                "use one that supports If-None-Match, such as S3 or MinIO",
            )

    @cached_property
    def _store(self) -> S3Store:
        try:
            from forgestore.remote.backends.s3 import client
        except ImportError:
            hint = "install forgestore[s3]"
            raise ForgestoreError("S3 support requires optional dependencies", hint) from None
        return client.create_s3_store(self._url)

    @contextmanager
    def _use_store(self, name: str) -> Iterator[S3Store]:
        """Yield the S3 client for requests on `name`, translating errors and region redirects."""
        store = self._store
        from obstore.exceptions import BaseError

        from forgestore.remote.backends.s3 import client

        if os.getpid() != client.OWNER_PID:
            hint = 'start processes with multiprocessing.get_context("spawn")'
            raise ForgestoreError("the S3 client would hang in a forked process", hint)
        try:
            yield store
        except (BaseError, OSError) as error:
            if _WRONG_REGION_PATTERN.search(str(error)):  # switch regions, like the AWS CLI
                region = client.fetch_bucket_region(self._url)
                if region in (None, store.config.get("region")):
                    raise ForgestoreError(f"{self._url} is in another region", _HINT) from None
                self._store = client.create_s3_store(self._url, region)
                raise TransientError(f"{self._url} is in the region {region}") from None
            raise _convert_s3_error(self.get_location(name), str(error)) from None


def _convert_s3_error(location: str, text: str) -> Exception:
    """Return the error for the client's message `text`.

    The message is not included: it may quote a signed request and its token.
    """
    status = _STATUS_PATTERN.search(text)
    code = _ERROR_CODE_PATTERN.search(text)
    if status is None and "InvalidCertificate" in text:
        hint = "for a private certificate authority, set AWS_CA_BUNDLE"
        return ForgestoreError(f"{location}: the server's certificate is not trusted", hint)
    if status is None:
        cause = _SYSTEM_ERROR.search(text)
        return TransientError(f"{location}: {cause[1] if cause else 'the connection failed'}")
    if code and code[1] in ("NoSuchKey", "InvalidRange"):
        return FileNotFoundError(location)
    operation = f"{location} ({code[1]})" if code else location
    if code and code[1] in _CORRUPT_REQUEST_CODES:
        return TransientError(f"{operation}: the request was corrupted in transit")
    return make_http_error(operation, int(status[1]), {}, _HINT)
