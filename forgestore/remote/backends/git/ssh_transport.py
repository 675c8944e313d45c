"""The SSH transport for git. It runs the user's `ssh`, also to obtain LFS credentials."""

import os
import re
import shlex
import shutil
import threading
from typing import Any
from urllib.parse import unquote, urlsplit

from dulwich.client import GitClient, SSHGitClient, SubprocessSSHVendor, SubprocessWrapper
from dulwich.config import StackedConfig

from forgestore.base import http
from forgestore.base.encoding import from_json, to_bytes, to_text
from forgestore.base.retry import TransientError
from forgestore.errors import ForgestoreError, UsageError
from forgestore.git.pack_stream import translate_parse_errors
from forgestore.remote.backends.git.credentials import has_terminal, sanitize_server_message
from forgestore.remote.backends.git.http_transport import (
    CREATE_HINT,
    HttpTransport,
    LfsLink,
    get_lfs_url,
)
from forgestore.remote.url import RemoteAddress

_DISCONNECT_PATTERN = re.compile(
    r"connection (closed|reset|refused)|timed out|timeout|broken pipe", re.I
)
_USERNAME_PATTERN = re.compile(r"\w[\w.@+-]*")


def make_disconnect_error(url: str, stderr: str, hint: str = CREATE_HINT) -> ForgestoreError:
    """Return the error for a connection that closed early, including its `stderr` output."""
    if stderr and not _DISCONNECT_PATTERN.search(stderr):
        return ForgestoreError(f"{url}: {stderr}", hint)
    return TransientError(f"{url}: {stderr or 'the host closed the connection'}")


class SshTransport(HttpTransport):
    """A transport that uses SSH for git. LFS objects are still transferred over HTTP."""

    def __init__(self, address: RemoteAddress) -> None:
        super().__init__(address)
        if address.url.startswith("ssh://"):
            try:
                url_parts = urlsplit(address.url)
                self._user = url_parts.username
                self._host = url_parts.hostname
                self._port = url_parts.port
            except ValueError as error:
                raise UsageError(f"{address.url}: {error}", "check the URL") from None
            self._path = unquote(url_parts.path)
        else:
            account, _, self._path = address.url.partition(":")
            user, _, self._host = account.rpartition("@")
            self._user = user or None
            self._port = None
        is_option = str(self._host).startswith("-") or self._path.startswith("-")
        has_invalid_user = self._user and not _USERNAME_PATTERN.fullmatch(self._user)
        if is_option or not self._path or has_invalid_user:
            raise UsageError("this ssh URL is malformed", "write USER@HOST:OWNER/NAME.git")
        self._lfs_endpoints: dict[str, LfsLink] = {}
        self._lock = threading.Lock()

    def create_client(self) -> tuple[GitClient, bytes]:
        client = SSHGitClient(
            str(self._host),
            self._port,
            self._user,
            _StrictReadSshVendor(),
            ssh_command=self._build_ssh_command(),
            thin_packs=False,
            quiet=True,
        )
        return client, to_bytes(self._path)

    def get_lfs_endpoint(self, operation: str, *, renew: bool = False) -> LfsLink:
        with self._lock:
            if renew or operation not in self._lfs_endpoints:
                self._lfs_endpoints[operation] = self._authenticate_lfs(operation)
            return self._lfs_endpoints[operation]

    def _authenticate_lfs(self, operation: str) -> LfsLink:
        process = SubprocessSSHVendor().run_command(
            str(self._host),
            to_bytes(shlex.join(["git-lfs-authenticate", self._path, operation])),
            self._user,
            self._port,
            ssh_command=self._build_ssh_command(),
            protocol_version=0,
        )
        stdout, stderr = process.proc.communicate()
        if process.proc.returncode:
            hint = "the host must serve Git LFS, and you must have access to the repository"
            raise make_disconnect_error(self.url, sanitize_server_message(to_text(stderr)), hint)
        try:
            endpoint = from_json(stdout, LfsLink)
        except ValueError:
            message = f"{self.url}: git-lfs-authenticate returned no LFS server address"
            raise ForgestoreError(message, "use the repository's https:// URL") from None
        default_url = get_lfs_url(f"https://{self._host}/{self._path.lstrip('/')}")
        return LfsLink(endpoint.href.rstrip("/") or default_url, endpoint.header)

    def _build_ssh_command(self) -> str:
        with translate_parse_errors(self.url, "the ssh command in git's settings"):
            program, *options = shlex.split(_get_configured_ssh_command())
        program_path = shutil.which(os.path.expanduser(program))
        if program_path is None:
            hint = "install OpenSSH, or use the repository's https:// URL"
            raise ForgestoreError(f"{self.url}: program {program} not found", hint)
        connect_timeout, read_timeout = http.TIMEOUT_SECONDS
        settings = [f"ConnectTimeout={connect_timeout}", f"ServerAliveInterval={read_timeout // 3}"]
        settings += [] if has_terminal() else ["BatchMode=yes"]
        return shlex.join([program_path, *options, *(f"-o{setting}" for setting in settings)])


class _StrictReadSshVendor(SubprocessSSHVendor):
    """An SSH vendor that treats a short read as EOF.

    Gitea prints an empty line when it denies access, and dulwich reads stderr only after a clean
    EOF.
    """

    def run_command(self, *arguments: Any, **options: Any) -> SubprocessWrapper:
        process = super().run_command(*arguments, **options)
        read = process.read
        process.read = lambda size=0: data if len(data := read(size)) == size else b""
        return process


def _get_configured_ssh_command() -> str:
    if command := os.environ.get("GIT_SSH_COMMAND"):
        return command
    try:
        return to_text(StackedConfig.default().get(b"core", b"sshCommand"))
    except KeyError:
        return shlex.quote(os.environ.get("GIT_SSH") or "ssh")
