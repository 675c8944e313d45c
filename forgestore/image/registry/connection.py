"""Authenticated requests to one repository. Expired credentials are renewed."""

import io
import re
from typing import IO, Annotated
from urllib.parse import urlencode, urljoin, urlsplit

import msgspec

from forgestore.base.encoding import from_json
from forgestore.base.retry import make_http_error
from forgestore.errors import ForgestoreError
from forgestore.image.registry import credentials
from forgestore.image.registry.reference import ImageReference
from forgestore.image.registry.request import RegistryResponse, is_loopback, send_http_request

_BEARER_CHALLENGE = re.compile(r"(?:^|,)\s*bearer\s(.*)", re.IGNORECASE)
_BASIC_CHALLENGE = re.compile(r"(?:^|,)\s*basic\b", re.IGNORECASE)
_CHALLENGE_PARAMETER = re.compile(r'\b(\w++)=(?:"([^"]*)"|([^\s,]*))')
_ERROR_CODE_PATTERN = re.compile(rb'"code"\s*:\s*"([A-Z_]{1,40})"')
_FORM_MEDIA_TYPE = "application/x-www-form-urlencoded"

_Token = Annotated[str, msgspec.Meta(pattern=r"\A[!-~]*\Z")]


class _TokenResponse(msgspec.Struct, frozen=True):
    token: _Token | None = None
    access_token: _Token | None = None


class RegistryConnection:
    """A connection to one repository, which authenticates when the registry requests it."""

    def __init__(self, reference: ImageReference) -> None:
        self._reference = reference
        self._operation = f"cannot push to {reference.repository}"
        self._authorization = ""
        self._api_url = f"http://{reference.server}/v2/"
        # Loopback registries may use unencrypted HTTP, which a TLS server rejects with HTTP 400.
        response = None
        if is_loopback(self._api_url):
            response = send_http_request(self._operation, "GET", self._api_url)
        if response is None or response.status == 400:
            self._api_url = f"https://{reference.server}/v2/"
            response = send_http_request(self._operation, "GET", self._api_url)
        if response.status == 401:
            self._handle_challenge(response)
        elif response.status != 200:
            hint = f"check that {reference.host} is an OCI registry"
            raise self.make_status_error(response, hint)

    def send_request(
        self, method: str, location: str, body: IO[bytes] | None = None, media_type: str = ""
    ) -> RegistryResponse:
        """Send a request to `location`: a repository subpath, or a URL from `resolve_url`."""
        url = urljoin(f"{self._api_url}{self._reference.path}/", location)

        def send_authorized(authorization: str) -> RegistryResponse:
            return send_http_request(self._operation, method, url, authorization, body, media_type)

        if not self._is_registry_url(url):
            return send_authorized("")
        sent_authorization = self._authorization
        response = send_authorized(sent_authorization)
        if response.status == 401 and self._is_registry_url(response.url):
            self._handle_challenge(response)
            if self._authorization != sent_authorization:
                return send_authorized(self._authorization)
        return response

    def resolve_url(self, response: RegistryResponse, address: str, **query: str) -> str:
        """Return `address` relative to `response.url`, with `query`. Raise if it is insecure."""
        try:
            url = urljoin(response.url, address) if address else ""
        except ValueError:
            url = ""
        is_local = is_loopback(self._api_url) and is_loopback(url) and url.startswith("http://")
        if not is_local and not url.startswith("https://"):
            hint = "behind a proxy, a registry needs X-Forwarded-Proto, or its own public address"
            message = f"{self._operation}: the registry returned no HTTPS address"
            raise ForgestoreError(message, hint)
        return f"{url}{'&' if '?' in url else '?'}{urlencode(query)}" if query else url

    def make_status_error(self, response: RegistryResponse, hint: str = "") -> ForgestoreError:
        """Return the error for `response`. Only its error code is quoted, to avoid secrets."""
        if response.status in (401, 403):
            hint = f"run `docker login {self._reference.host}`, as a user with push access"
        code = parse_error_code(response)
        operation = f"{self._operation} ({code})" if code else self._operation
        hint = hint or "check that the repository exists, and accepts this tag and layer size"
        return make_http_error(operation, response.status, response.headers, hint)

    def _is_registry_url(self, url: str) -> bool:
        try:
            return _get_origin(url) == _get_origin(self._api_url)
        except ValueError:
            return False

    def _handle_challenge(self, challenge_response: RegistryResponse) -> None:
        """Compute the `Authorization` header for the challenge in `challenge_response`.

        Credentials are reloaded each time, because those from a credential helper can expire.
        """
        challenges = challenge_response.headers.get("WWW-Authenticate", "")
        host_credentials = credentials.find_credentials(self._reference.host)
        if bearer_match := _BEARER_CHALLENGE.search(challenges):
            # The first occurrence wins.
            parameters = reversed(_CHALLENGE_PARAMETER.findall(bearer_match[1]))
            challenge = {
                name.lower(): quoted_value or unquoted_value
                for name, quoted_value, unquoted_value in parameters
            }
            token = self._fetch_token(challenge_response, challenge, host_credentials)
            self._authorization = f"Bearer {token}"
        elif _BASIC_CHALLENGE.search(challenges) and host_credentials.basic_authorization:
            self._authorization = host_credentials.basic_authorization
        else:
            raise self.make_status_error(challenge_response)

    def _fetch_token(
        self,
        challenge_response: RegistryResponse,
        challenge: dict[str, str],
        host_credentials: credentials.RegistryCredentials,
    ) -> str:
        realm = challenge.get("realm", "")
        operation = f"cannot log in to {self._reference.host}"
        parameters = {"scope": f"repository:{self._reference.path}:pull,push"}
        if "service" in challenge:
            parameters["service"] = challenge["service"]
        if host_credentials.identity_token:
            parameters |= {
                "grant_type": "refresh_token",
                "client_id": "forgestore",
                "refresh_token": host_credentials.identity_token,
            }
            form = io.BytesIO(urlencode(parameters).encode())
            url = self.resolve_url(challenge_response, realm)
            response = send_http_request(operation, "POST", url, "", form, _FORM_MEDIA_TYPE)
        else:
            url = self.resolve_url(challenge_response, realm, **parameters)
            authorization = host_credentials.basic_authorization
            response = send_http_request(operation, "GET", url, authorization)
        hint = f"run `docker login {self._reference.host}`"
        if response.status != 200:
            raise make_http_error(operation, response.status, response.headers, hint)
        try:
            token_response = from_json(response.body, _TokenResponse)
        except ValueError:
            token_response = _TokenResponse()
        if not (token := token_response.token or token_response.access_token):
            raise ForgestoreError(f"{operation}: its token server returned no token", hint)
        return token


def _get_origin(url: str) -> tuple[str, str | None, int]:
    url_parts = urlsplit(url)
    default_port = 443 if url_parts.scheme == "https" else 80
    return url_parts.scheme, url_parts.hostname, url_parts.port or default_port


def parse_error_code(response: RegistryResponse) -> str:
    match = _ERROR_CODE_PATTERN.search(response.body)
    return match[1].decode() if match else ""
