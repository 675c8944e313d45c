"""Retry requests that fail with transient errors, with exponential backoff."""

import random
import time
from collections.abc import Callable, Mapping

from forgestore.errors import ForgestoreError

MAX_ATTEMPTS = 7
INITIAL_DELAY_SECONDS = 0.2  # doubles after each attempt
MAX_DELAY_SECONDS = 330  # the Hub's rate limit window is five minutes


class TransientError(ForgestoreError):
    """The error for a failed request that can be retried after `retry_after` seconds.

    The server may have applied the request.
    """

    def __init__(self, message: str, retry_after: float = 0) -> None:
        super().__init__(message, "no data was lost; run the command again to resume")
        self.retry_after = retry_after


def make_http_error(
    operation: str, status: int, headers: Mapping[str, str], hint: str = ""
) -> ForgestoreError:
    """Return the error for an HTTP `status`. `headers` must be a case-insensitive mapping."""
    message = f"{operation}: the server returned HTTP {status}"
    if status in (408, 429) or (status >= 500 and status not in (501, 507)):
        retry_after = headers.get("Retry-After", "")
        is_valid_delay = retry_after.isdecimal() and len(retry_after) < 10
        return TransientError(message, int(retry_after) if is_valid_delay else 0)
    return ForgestoreError(message, hint)


def find_root_cause(error: BaseException) -> tuple[BaseException, str]:
    """Return the innermost cause of `error`, and a description that contains no URL or token."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return error, (error.strerror if isinstance(error, OSError) else None) or type(error).__name__


def call_with_retry[**Arguments, Result](
    function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
) -> Result:
    """Call `function`, retrying on `TransientError` for up to `MAX_ATTEMPTS` attempts in total."""
    for attempt in range(MAX_ATTEMPTS - 1):
        try:
            return function(*args, **kwargs)
        except TransientError as error:
            if error.retry_after > MAX_DELAY_SECONDS:
                message = f"{error.message}, with a retry delay of {error.retry_after:.0f} s"
                raise TransientError(message, error.retry_after) from None
            backoff_seconds = INITIAL_DELAY_SECONDS * 2**attempt * random.uniform(0.5, 1.5)
            time.sleep(max(error.retry_after, backoff_seconds))
    return function(*args, **kwargs)
