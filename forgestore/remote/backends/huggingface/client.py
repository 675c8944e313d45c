"""Configure the Hugging Face client: no retries, no output, and no token sent to other hosts.

Its settings and session are global, and the host application may use them too, so they are
overridden only during this package's calls.
"""

import logging
import os
import re
import ssl
import threading
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import httpx2
from huggingface_hub import HfApi, constants, errors, get_session, get_token
from huggingface_hub.utils.tqdm import disable_progress_bars

from forgestore.base.encoding import replace_unprintable
from forgestore.base.retry import TransientError, find_root_cause, make_http_error
from forgestore.errors import ForgestoreError, NotFoundError

_CREDENTIALS_HINT = "check the URL and your credentials: set HF_TOKEN, or run `hf auth login`"
_TIMEOUT_SECONDS = httpx2.Timeout(120, connect=10).as_dict()  # the client's default is no timeout
_MAX_MESSAGE_LENGTH = 300
_RATE_LIMIT_RESET = re.compile(r";\s*r=0\s*;\s*t=([0-9]{1,9})")  # "api";r=0;t=SECONDS

_current_call: ContextVar[tuple[str, httpx2.URL] | None] = ContextVar("call", default=None)


class CommitConflictError(TransientError):
    """The error for a commit that conflicts with a concurrent commit."""


@contextmanager
def open_hub_client(location: str) -> Iterator[HfApi]:
    """Yield the client, converting its errors to `ForgestoreError` or FileNotFoundError."""
    with (
        _get_overrides(os.getpid()).apply_overrides(),
        _translate_hub_errors(location),
        ExitStack() as exit_stack,
    ):
        endpoint = (os.environ.get("HF_ENDPOINT") or constants.ENDPOINT).rstrip("/")
        reset_token = _current_call.set((location, httpx2.URL(endpoint)))
        exit_stack.callback(_current_call.reset, reset_token)
        yield HfApi(endpoint, library_name="forgestore")


class _ClientOverrides:
    """Reference-counted overrides of the client's global settings, shared by concurrent calls."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._active_call_count = 0
        self._exit_stack = ExitStack()

    @contextmanager
    def apply_overrides(self) -> Iterator[None]:
        with self._lock:
            if not self._active_call_count:
                self._install_overrides()
            self._active_call_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._active_call_count -= 1
                if not self._active_call_count:
                    self._exit_stack.close()

    def _install_overrides(self) -> None:
        exit_stack = self._exit_stack
        logger = logging.getLogger("huggingface_hub")
        hooks = get_session().event_hooks
        for event, hook in (
            ("request", _prepare_request),
            ("response", _raise_on_transient_status),
        ):
            exit_stack.callback(hooks.__setitem__, event, hooks[event])
            hooks[event] = [*hooks[event], hook]
        exit_stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", module="huggingface_hub|httpx2")
        exit_stack.enter_context(disable_progress_bars())
        exit_stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        setting = "HF_HUB_DISABLE_TELEMETRY"
        exit_stack.callback(setattr, constants, setting, getattr(constants, setting))
        setattr(constants, setting, True)


@cache
def _get_overrides(pid: int) -> _ClientOverrides:
    return _ClientOverrides()


def _prepare_request(request: httpx2.Request) -> None:
    if call := _current_call.get():
        location, endpoint = call
        request.extensions |= {
            "timeout": _TIMEOUT_SECONDS,
            "trace": partial(_raise_on_connection_error, location),
        }
        if (request.url.scheme, request.url.netloc) != (endpoint.scheme, endpoint.netloc):
            request.headers.pop("Authorization", None)  # links in responses may point to any host


def _raise_on_connection_error(location: str, event: str, details: dict[str, Any]) -> None:
    """Raise a connection error from a trace event, before the Hub client can retry the request."""
    if isinstance(error := details.get("exception"), Exception):
        raise _convert_connection_error(location, error)


def _raise_on_transient_status(response: httpx2.Response) -> None:
    if (call := _current_call.get()) and response.is_error:
        error = make_http_error(call[0], response.status_code, response.headers)
        if isinstance(error, TransientError):
            if reset_match := _RATE_LIMIT_RESET.search(response.headers.get("RateLimit", "")):
                error.retry_after = max(error.retry_after, int(reset_match[1]))
            raise error


@contextmanager
def _translate_hub_errors(location: str) -> Iterator[None]:
    try:
        yield
    except (
        httpx2.HTTPError,
        httpx2.InvalidURL,
        errors.OIDCError,
        OSError,  # from Xet, as is RuntimeError
        RuntimeError,
        ValueError,  # from a malformed response, like those below
        LookupError,
        TypeError,
        AttributeError,
    ) as error:
        raise _convert_error(location, error) from None


def _convert_error(location: str, error: BaseException) -> BaseException:
    if isinstance(error, RuntimeError) and error.__cause__:  # wraps any upload failure
        error = error.__cause__
    match error:
        case ForgestoreError():
            return error
        case errors.HfHubHTTPError():
            return _convert_http_error(location, error)
        case errors.OfflineModeIsEnabled():
            hint = "unset HF_HUB_OFFLINE"
            return ForgestoreError(f"{location}: the Hub's client is offline", hint)
        case httpx2.InvalidURL() | httpx2.UnsupportedProtocol():
            hint = "check HF_ENDPOINT"
            return ForgestoreError(f"{location}: the Hub's address is malformed", hint)
        case errors.OIDCError() | PermissionError() | UnicodeEncodeError():
            return ForgestoreError(f"{location}: the token cannot be used", _CREDENTIALS_HINT)
        case errors.HFValidationError():
            return ForgestoreError(f"{location}: {error}", "choose another name")
        case ValueError() if type(error) is ValueError:  # such as a card that the Hub rejects
            details = _sanitize_message(str(error))
            return ForgestoreError(f"{location}: {details}", "fix the error and retry")
    return _convert_connection_error(location, error)


def _convert_http_error(location: str, error: errors.HfHubHTTPError) -> Exception:
    response = error.response
    status = response.status_code
    details = _sanitize_message(response.headers.get("X-Error-Message", ""))
    error_code = response.headers.get("X-Error-Code")
    # The Hub's storage server sends no code.
    if status == 404 and error_code in (None, "EntryNotFound"):
        return FileNotFoundError(location)
    if status == 401 and "Authorization" in response.request.headers:
        return ForgestoreError(f"{location}: the Hub does not accept the token", _CREDENTIALS_HINT)
    if error_code == "RepoNotFound" or (status == 401 and error_code != "GatedRepo"):
        message = f"{location}: there is no such dataset, or it is private"
        return NotFoundError(message, _CREDENTIALS_HINT)
    message = f"{location}: the Hub returned HTTP {status}" + (f": {details}" if details else "")
    if status in (409, 412) or error_code == "RevisionNotFound":
        return CommitConflictError(message)
    return ForgestoreError(message, _CREDENTIALS_HINT if status in (401, 403) else "")


def _convert_connection_error(location: str, error: BaseException) -> ForgestoreError:
    cause, description = find_root_cause(error)
    message = f"{location}: {description}"
    if isinstance(cause, ssl.SSLCertVerificationError):
        hint = "for a private certificate authority, set SSL_CERT_FILE"
        return ForgestoreError(message, hint)
    return TransientError(message)


def _sanitize_message(text: str) -> str:
    """Return `text` truncated, printable, and with the token masked."""
    if token := get_token():
        text = text.replace(token, "***")
    return replace_unprintable(text[:_MAX_MESSAGE_LENGTH]).strip()
