"""Parse remote URLs. The form that is stored or displayed never contains a password."""

import os
import re
from dataclasses import dataclass, field
from typing import Literal
from urllib.parse import unquote

from forgestore.errors import ForgestoreError, UsageError

RemoteKind = Literal["folder", "s3", "hub", "git"]

_KIND_BY_SCHEME: dict[str, RemoteKind] = {
    "s3": "s3",
    "hf": "hub",
    "http": "git",
    "https": "git",
    "ssh": "git",
}
_URL_PATTERN = re.compile(r"([a-zA-Z][a-zA-Z0-9+.-]*)://(?:([^/]*)@)?(.*)", re.DOTALL)
_SCP_PATTERN = re.compile(r"(?:[\w.-]+@)?[\w.-]+:(?![^/]*@)")
_SCHEME_PREFIX = re.compile(rf"(?:{'|'.join(_KIND_BY_SCHEME)}|file):", re.IGNORECASE)
_HUB_WEB_URL = re.compile(r"(?:huggingface|hf)\.co/(datasets/[\w.-]+/[\w.-]+)")
_URL_HINT = "specify a directory, s3://BUCKET/PREFIX, hf://datasets/OWNER/NAME or a git URL"
_LOCATION_PATTERNS = {
    "s3": re.compile(r"[\w.-]+(/(?!\.\.?(/|$))[^/?\0-\x1f]+)*"),
    "hub": re.compile(r"datasets/[\w.-]+/[\w.-]+"),
    "git": re.compile(r"(\w[\w.-]*|\[[0-9a-fA-F:]+\])(:[0-9]{1,5})?/[^?#@\0-\x1f]+"),
}


@dataclass(frozen=True)
class RemoteAddress:
    """A parsed URL. `url` is independent of the working directory. `login` is (user, password)."""

    kind: RemoteKind
    url: str
    login: tuple[str, str] | None = field(default=None, repr=False)


def parse_remote_url(url: str | os.PathLike[str]) -> RemoteAddress:
    text = os.fspath(url)
    if text.startswith("file:///"):
        text = unquote(text.removeprefix("file://"))
    if not text:
        raise ForgestoreError("the remote's URL is empty", _URL_HINT)
    match = _URL_PATTERN.fullmatch(text)
    if match is None:
        return _parse_schemeless_url(text)
    scheme = match[1].lower()
    userinfo = match[2]
    location = match[3].rstrip("/")
    if scheme not in _KIND_BY_SCHEME:
        raise ForgestoreError(f"unsupported remote URL scheme {scheme}://", _URL_HINT)
    remote_kind = _KIND_BY_SCHEME[scheme]
    # The error omits the URL, because the malformed part may be a secret.
    has_unexpected_login = userinfo and remote_kind != "git"
    if has_unexpected_login or not _LOCATION_PATTERNS[remote_kind].fullmatch(location):
        raise UsageError(f"this {scheme}:// URL is malformed", _URL_HINT)
    if scheme == "https" and (hub_match := _HUB_WEB_URL.match(location)):
        raise UsageError("the Hub cannot be used as a git host", f"write hf://{hub_match[1]}")
    username, _, password = (userinfo or "").partition(":")
    if scheme == "ssh":
        user_prefix = f"{username}@" if username else ""
        return RemoteAddress(remote_kind, f"ssh://{user_prefix}{location}")
    # The username may be a token.
    login = (unquote(username), unquote(password)) if userinfo else None
    return RemoteAddress(remote_kind, f"{scheme}://{location}", login)


def _parse_schemeless_url(text: str) -> RemoteAddress:
    """Parse a directory path or an scp-style git URL.

    As in git, text with a colon before any slash is not a path, so a mistyped URL never causes a
    push to a local directory.
    """
    if ":" not in text.partition("/")[0]:
        return RemoteAddress("folder", os.path.realpath(os.path.expanduser(text)))
    if _SCHEME_PREFIX.match(text) or not _SCP_PATTERN.match(text):
        raise UsageError("this URL is malformed", f"{_URL_HINT}; prefix a directory name with ./")
    return RemoteAddress("git", text)


def normalize_url_for_config(url: str | os.PathLike[str]) -> str:
    """Return `url` as it is saved in the store's config, or raise if it has a password."""
    address = parse_remote_url(url)
    if address.login and address.login[1]:
        hint = f"give {address.url}, and the password to git's credential helper or ~/.netrc"
        raise ForgestoreError("a store does not save passwords", hint)
    return address.url
