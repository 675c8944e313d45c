"""Parse an allowed_signers file (ssh-keygen(1)): which key may sign for which address, and when."""

import re
from base64 import b64decode
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import Path

from forgestore.errors import ForgestoreError, Problem
from forgestore.git.signing import sshsig
from forgestore.git.signing.sshsig import KEY_TYPE, NAMESPACE, SshSignature

DEFAULT_EMAIL = "forgestore@localhost"
"""The default for `user.email`. It identifies no user, so any listed key may sign with it."""

_MAX_FILE_BYTES = 16 << 20
_MAX_REPORTED_LINES = 10
_HINT = f"a line of allowed_signers is EMAIL [OPTIONS] {KEY_TYPE} KEY: an address, then a .pub file"
_QUOTED = r'"(?:\\"|[^"])*+"'
_LINE = re.compile(
    rf"""(?P<principals>"[^"]*+"|[^\s"]++) \s++ (?:(?P<options>(?:[^\s"]|{_QUOTED})++) \s++)??
    (?P<type>(?:ssh|sk|ecdsa|rsa|webauthn)-\S++) \s++ (?P<key>[A-Za-z0-9+/]++=*+) (?:\s.*)?""",
    re.VERBOSE,
)
_OPTION_TOKEN = re.compile(rf'(?:[^,"]|{_QUOTED})++')
_OPTION = re.compile(rf"cert-authority|(?:namespaces|valid-after|valid-before)={_QUOTED}", re.I)
_TIME = re.compile(r"(\d{4})(\d\d)(\d\d)(?:(\d\d)(\d\d)(\d\d)?)?(Z|UTC)?", re.I)


@dataclass(frozen=True)
class _SignerEntry:
    key: bytes
    principals: Sequence[str]
    valid_after: datetime | None
    valid_before: datetime | None

    def is_valid_at(self, time: datetime) -> bool:
        return (self.valid_after or time) <= time <= (self.valid_before or time)

    def allows_email(self, email: str) -> bool:
        if email == DEFAULT_EMAIL:
            return any(principal and not principal.startswith("!") for principal in self.principals)
        return _matches_patterns(email, self.principals)


@dataclass(frozen=True)
class AllowedSigners:
    path: Path
    text: str
    entries: Sequence[_SignerEntry]

    def find_rejection_reason(
        self, signature: SshSignature, email: str, time: datetime
    ) -> str | None:
        """Return the reason that `signature.key` may not sign for `email` at `time`, or None."""
        fingerprint = signature.fingerprint
        key_entries = [entry for entry in self.entries if entry.key == signature.key]
        valid_entries = [entry for entry in key_entries if entry.is_valid_at(time)]
        if not key_entries:
            return f"is signed by the key {fingerprint}, which is not trusted"
        if not valid_entries:
            return f"is signed by the key {fingerprint}, which was not valid at {time:%F %T} UTC"
        if not any(entry.allows_email(email) for entry in valid_entries):
            principals = ",".join(name for entry in valid_entries for name in entry.principals)
            return f"is signed as {email} by the key {fingerprint}, which is for {principals}"
        return None


def load_allowed_signers(path: Path) -> AllowedSigners:
    """Read an allowed_signers file. Malformed lines, which ssh-keygen skips, raise an error."""
    with path.open(encoding="utf-8-sig", errors="replace") as file:
        text = file.read(_MAX_FILE_BYTES + 1)
    if len(text) > _MAX_FILE_BYTES:
        raise ForgestoreError(f"{path} is past the limit of {_MAX_FILE_BYTES >> 20} MiB", _HINT)
    if "\0" in text:
        raise ForgestoreError(f"{path} is not plain text", "if it is UTF-16, save it as UTF-8")
    entries = []
    problems = list[Problem]()
    for line_number, line in enumerate(map(str.strip, text.split("\n")), 1):
        try:
            if line and not line.startswith("#") and (entry := _parse_entry(line)):
                entries.append(entry)
        except ValueError as error:
            problems.append(Problem(f"line {line_number}", str(error)))
        if len(problems) == _MAX_REPORTED_LINES:
            break
    if problems:
        raise ForgestoreError(f"{path} is not a list of allowed signers", _HINT, problems)
    if not entries:
        raise ForgestoreError(f"{path} has no Ed25519 key that may sign for git", _HINT)
    return AllowedSigners(path, text, entries)


def _parse_entry(line: str) -> _SignerEntry | None:
    """Parse one line of an allowed_signers file.

    Return None for other key types, other namespaces and certificate authorities.
    """
    fields = _LINE.fullmatch(line)
    if fields is None:
        raise ValueError("does not have principals, then any options, then a public key")
    options = _parse_options(fields["options"] or "")
    valid_after = _parse_time(options.get("valid-after"))
    valid_before = _parse_time(options.get("valid-before"))
    if valid_after and valid_before and valid_before <= valid_after:
        raise ValueError("has a valid-before that is not later than its valid-after")
    allows_git = _matches_patterns(NAMESPACE, options.get("namespaces", "*").split(","))
    if fields["type"] != KEY_TYPE or "cert-authority" in options or not allows_git:
        return None
    key = b64decode(fields["key"]) if len(fields["key"]) % 4 == 0 else b""
    if not sshsig.is_public_key(key):
        raise ValueError("has a key that is truncated or corrupt")
    return _SignerEntry(key, fields["principals"].strip('"').split(","), valid_after, valid_before)


def _parse_options(text: str) -> dict[str, str]:
    options = {}
    for token in _OPTION_TOKEN.findall(text):
        name, _, value = token.partition("=")
        if not _OPTION.fullmatch(token) or name.lower() in options:
            raise ValueError(f"has an option that is unknown, repeated or unquoted: {name[:40]}")
        options[name.lower()] = value[1:-1]
    return options


def _parse_time(text: str | None) -> datetime | None:
    if text is None:
        return None
    if not (match := _TIME.fullmatch(text)):
        raise ValueError("has a time that is not YYYYMMDD[HHMM[SS]][Z]")
    year, month, day, hour, minute, second = map(int, match.groups("0")[:6])
    try:
        time = datetime(year, month, day, hour, minute, second)
        return time.replace(tzinfo=UTC) if match[7] else time.astimezone()
    except ValueError, OverflowError:
        raise ValueError(f"has the time {text}, which is out of range") from None


def _matches_patterns(name: str, patterns: Sequence[str]) -> bool:
    """Return whether `name` matches `patterns`, using the pattern syntax of ssh_config(5)."""
    globs = [pattern.replace("[", "[[]") for pattern in patterns]
    matching_globs = [glob for glob in globs if fnmatchcase(name, glob.removeprefix("!"))]
    return bool(matching_globs) and not any(glob.startswith("!") for glob in matching_globs)
