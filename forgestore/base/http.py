"""HTTP helpers for services without a client library. Errors never include a URL's secrets."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import requests
import urllib3

from forgestore.base.retry import TransientError, find_root_cause
from forgestore.errors import ForgestoreError

TIMEOUT_SECONDS = (10, 120)  # connect timeout, read timeout
_MAX_CONNECTIONS = 64


def get_session() -> requests.Session:
    """Return this process's HTTP session. A forked process must not reuse its parent's sockets."""
    return _create_session(os.getpid())


@cache
def _create_session(pid: int) -> requests.Session:
    session = requests.Session()
    for scheme in ("http://", "https://"):
        session.mount(scheme, requests.adapters.HTTPAdapter(pool_maxsize=_MAX_CONNECTIONS))
    return session


def skip_auth(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Return `request` unchanged. Passed as `auth`, this stops requests from using `~/.netrc`."""
    return request


@contextmanager
def translate_http_errors(operation: str) -> Iterator[None]:
    """Convert TLS errors to `ForgestoreError`, and other connection errors to `TransientError`."""
    try:
        yield
    except requests.exceptions.SSLError as error:
        hint = "for a private certificate authority, set REQUESTS_CA_BUNDLE"
        raise ForgestoreError(f"{operation}: {find_root_cause(error)[1]}", hint) from None
    except (requests.RequestException, urllib3.exceptions.HTTPError) as error:
        raise TransientError(f"{operation}: {find_root_cause(error)[1]}") from None
