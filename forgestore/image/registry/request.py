"""Send one request to a registry or its token server, and read a size-limited response."""

import ipaddress
from collections.abc import Mapping
from typing import IO, NamedTuple
from urllib.parse import urlsplit

from requests import PreparedRequest

from forgestore.base import http
from forgestore.errors import ForgestoreError

_MAX_RESPONSE_BYTES = 1 << 20


class RegistryResponse(NamedTuple):
    """An HTTP response. `url` is the final URL after any redirects."""

    url: str
    status: int
    headers: Mapping[str, str]
    body: bytes


def is_loopback(url: str) -> bool:
    try:
        host = urlsplit(url).hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def send_http_request(
    operation: str,
    method: str,
    url: str,
    authorization: str = "",
    body: IO[bytes] | None = None,
    media_type: str = "",
) -> RegistryResponse:
    """Send an HTTP request with the entire `body` as `media_type`, and return the response.

    Only HEAD follows redirects. A redirect to another host drops the authorization.
    """

    def set_authorization(request: PreparedRequest) -> PreparedRequest:
        """Set the `Authorization` header of `request`, and remove its cookies.

        Passing this function as `auth` also stops requests from using `~/.netrc`.
        """
        request.headers.pop("Cookie", None)  # some registries treat it as a browser session
        if authorization:
            request.headers["Authorization"] = authorization
        return request

    if body:
        body.seek(0)
    try:
        with (
            http.translate_http_errors(operation),
            http.get_session().request(
                method,
                url,
                data=body,
                headers={"Content-Type" if body else "Accept": media_type} if media_type else None,
                auth=set_authorization,
                # A proxy could read unencrypted HTTP, and has its own loopback interface.
                proxies={"no_proxy": urlsplit(url).hostname or ""} if is_loopback(url) else None,
                allow_redirects=method == "HEAD",
                timeout=http.TIMEOUT_SECONDS,
                stream=True,
            ) as response,
        ):
            data = response.raw.read(_MAX_RESPONSE_BYTES, decode_content=True)
    except ValueError:
        raise ForgestoreError(f"{operation}: the server returned a malformed address") from None
    return RegistryResponse(response.url, response.status_code, response.headers, data)
