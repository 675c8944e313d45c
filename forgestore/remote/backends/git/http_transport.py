"""The HTTP transport for git and LFS. Credentials are sent only to the repository's host."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import Any
from urllib.parse import urljoin, urlsplit

import msgspec
import requests
from dulwich.client import AbstractHttpGitClient, GitClient
from requests.structures import CaseInsensitiveDict

from forgestore.base import http
from forgestore.base.encoding import to_text
from forgestore.base.retry import TransientError, make_http_error
from forgestore.errors import ForgestoreError, NotFoundError
from forgestore.remote.backends import http_range
from forgestore.remote.backends.git.credentials import GitCredentials, sanitize_server_message
from forgestore.remote.url import RemoteAddress

CREATE_HINT = "check the URL and your credentials; if it is new, create it on the host first, empty"
MAX_RESPONSE_BYTES = 2 << 30

_LOGIN_HINT = "give a user and a token with access to it to git's credential helper or ~/.netrc"
_USER_AGENT_HEADER = {"User-Agent": "git/forgestore"}  # GitHub serves HTML to other user agents
_MAX_REDIRECTS = 5
_MAX_ERROR_BODY_BYTES = 4 << 10
_CHUNK_BYTES = 256 << 10


class LfsLink(msgspec.Struct, frozen=True):
    """A request URL and the headers that authorize the request."""

    href: str = ""
    header: dict[str, str] | None = None


def get_lfs_url(url: str) -> str:
    return f"{url.removesuffix('.git')}.git/info/lfs"


def read_body(response: requests.Response, length: int, offset: int = 0) -> bytes:
    """Return up to `length` bytes of the response body, starting at `offset`."""
    return http_range.extract_range(response.iter_content(_CHUNK_BYTES), offset, length)


class HttpTransport:
    def __init__(self, address: RemoteAddress) -> None:
        self._address = address
        self.url = address.url

    @cached_property
    def _credentials(self) -> GitCredentials:
        return GitCredentials(self._address)

    def create_client(self) -> tuple[GitClient, bytes]:
        """Return a dulwich client and the repository path to pass to it."""
        return _SmartHttpClient(self), b""

    def get_lfs_endpoint(self, operation: str, *, renew: bool = False) -> LfsLink:
        return LfsLink(get_lfs_url(self.url))

    def sanitize_message(self, message: str) -> str:
        """Return a server's message as one printable line, with secrets masked."""
        return sanitize_server_message(self._credentials.redact_secrets(message))

    @contextmanager
    def send_request(
        self, method: str, link: LfsLink, headers: Mapping[str, str], data: bytes | None = None
    ) -> Iterator[requests.Response]:
        """Follow redirects and yield the final response, unread and regardless of its status."""
        url = link.href
        link_headers = link.header or {}
        with _translate_parse_errors(self.url), http.translate_http_errors(self.url):
            for _ in range(_MAX_REDIRECTS + 1):
                request_headers = CaseInsensitiveDict({**headers, **link_headers})
                with self._send_authenticated(method, url, request_headers, data) as response:
                    if not response.is_redirect:
                        yield response
                        return
                    previous_url = url
                    url = urljoin(url, response.headers["Location"])
                    link_headers = link_headers if _is_same_host(previous_url, url) else {}
        raise ForgestoreError(f"{self.url}: too many redirects", "check the URL")

    def make_status_error(
        self, response: requests.Response, hint: str = _LOGIN_HINT
    ) -> ForgestoreError:
        """Return the error for an HTTP status, including the body unless it is HTML or XML."""
        error = make_http_error(self.url, response.status_code, response.headers, hint)
        media_type = response.headers.get("Content-Type", "").partition(";")[0]
        is_markup = "ml" in media_type  # HTML or XML
        if isinstance(error, TransientError) or is_markup:
            return error
        details = self.sanitize_message(to_text(read_body(response, _MAX_ERROR_BODY_BYTES)))
        return ForgestoreError(f"{error.message}: {details}", hint) if details else error

    def _send_authenticated(
        self, method: str, url: str, headers: CaseInsensitiveDict[str], data: bytes | None
    ) -> requests.Response:
        """Send one request, and repeat it with new credentials after HTTP 401."""
        is_repository_host = _is_same_host(self.url, url)
        if not is_repository_host:
            own_authorization = self._credentials.get_authorization_header()
            if headers.get("Authorization", "") == own_authorization:
                del headers["Authorization"]  # some hosts copy the client's header into links
        uses_credentials = is_repository_host and "Authorization" not in headers
        # GitLab's links require chunked encoding, which requests uses only for an iterator body.
        is_chunked = headers.pop("Transfer-Encoding", "") == "chunked"
        while True:
            authorization = None
            if uses_credentials:
                authorization = self._credentials.get_authorization_header()
            response = http.get_session().request(
                method,
                url,
                data=iter([data]) if data and is_chunked else data,
                headers={**headers, "Authorization": authorization} if authorization else headers,
                auth=http.skip_auth,
                allow_redirects=False,
                stream=True,
                timeout=http.TIMEOUT_SECONDS,
            )
            if uses_credentials and response.status_code == 200:
                self._credentials.report_success()
            is_rejected = uses_credentials and response.status_code == 401
            if not (is_rejected and self._credentials.handle_rejection(authorization)):
                return response
            response.close()


@contextmanager
def _translate_parse_errors(url: str) -> Iterator[None]:
    """Convert `ValueError` to `TransientError`, omitting its message, which may quote a token."""
    try:
        yield
    except ValueError:
        raise TransientError(f"{url}: the server returned a malformed link or header") from None


def _is_same_host(old_url: str, new_url: str) -> bool:
    """Return whether two URLs have the same origin, allowing an upgrade from HTTP to HTTPS."""
    return not http.get_session().should_strip_auth(old_url, new_url)  # type: ignore[no-untyped-call]


class _SmartHttpClient(AbstractHttpGitClient):
    """dulwich's smart HTTP client, using this package's connections and credentials."""

    def __init__(self, transport: HttpTransport) -> None:
        super().__init__(transport.url, thin_packs=False, quiet=True)
        self._transport = transport

    def _http_request(
        self,
        url: str,
        headers: dict[str, str] | None = None,
        data: bytes | Iterator[bytes] | None = None,
        raise_for_status: bool = True,
    ) -> tuple[Any, Callable[[int], bytes]]:
        transport = self._transport
        request_body = data if isinstance(data, bytes | None) else b"".join(data)
        method = "POST" if request_body else "GET"
        headers = _USER_AGENT_HEADER | (headers or {})
        with transport.send_request(method, LfsLink(url), headers, request_body) as http_response:
            if http_response.status_code == 404:
                raise NotFoundError(f"there is no git repository at {transport.url}", CREATE_HINT)
            if http_response.status_code != 200:
                raise transport.make_status_error(http_response)
            content_type = http_response.headers.get("Content-Type", "")
            if not content_type.startswith("application/x-git-"):
                hint = "give the URL that `git clone` takes"
                message = f"{transport.url} did not return a git protocol response"
                raise ForgestoreError(message, hint)
            body_buffer = io.BytesIO(read_body(http_response, MAX_RESPONSE_BYTES + 1))
        if len(body_buffer.getvalue()) > MAX_RESPONSE_BYTES:
            raise make_size_limit_error(transport.url)
        # Like git, send later requests to the redirect target: GitLab redirects only the first.
        has_same_query = urlsplit(http_response.url).query == urlsplit(url).query
        redirect_url = http_response.url if has_same_query else ""
        response = SimpleNamespace(
            content_type=content_type, redirect_location=redirect_url, close=body_buffer.close
        )
        return response, body_buffer.read


def make_size_limit_error(url: str) -> ForgestoreError:
    message = f"{url} sends more than {MAX_RESPONSE_BYTES >> 30} GiB of history"
    return ForgestoreError(message, "check that the URL names a forgestore remote")
