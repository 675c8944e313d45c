"""Find the username and password for a repository in the same sources as git."""

import base64
import os
import shutil
import subprocess
import threading

from requests.utils import get_netrc_auth

from forgestore.base.encoding import replace_unprintable, to_bytes, to_text
from forgestore.remote.url import RemoteAddress

_MAX_MESSAGE_LENGTH = 2000


def has_terminal() -> bool:
    return os.isatty(0) and os.isatty(2)


def sanitize_server_message(message: str) -> str:
    """Return a server's message as one line without terminal control characters."""
    return " ".join(replace_unprintable(message[-_MAX_MESSAGE_LENGTH:]).split())


class GitCredentials:
    """Credentials from the URL or ~/.netrc, or from git's credential helpers after a rejection."""

    def __init__(self, address: RemoteAddress) -> None:
        self._address = address
        self._user_and_password = address.login
        netrc_credentials = get_netrc_auth(address.url)
        if netrc_credentials and self._user_and_password in (None, (netrc_credentials[0], "")):
            self._user_and_password = netrc_credentials
        self._lock = threading.Lock()
        self._has_queried_helper = False
        self._unconfirmed_response = b""  # a helper's output, until it is approved or rejected

    def get_authorization_header(self) -> str | None:
        if self._user_and_password is None:
            return None
        return f"Basic {base64.b64encode(to_bytes(':'.join(self._user_and_password))).decode()}"

    def report_success(self) -> None:
        self._notify_helper("approve")

    def handle_rejection(self, header: str | None) -> bool:
        """Handle a rejected `Authorization` header, and return whether to retry the request."""
        with self._lock:
            if header == self.get_authorization_header():
                self._notify_helper("reject")
                self._query_helper()
            return header != self.get_authorization_header()

    def redact_secrets(self, text: str) -> str:
        """Return `text` with the password masked, or the username if that is the token."""
        if self._user_and_password:
            user, password = self._user_and_password
            encoded_login = str(self.get_authorization_header()).removeprefix("Basic ")
            for secret in filter(None, [encoded_login, password or user]):
                text = text.replace(secret, "***")
        return text

    def _query_helper(self) -> None:
        user, password = self._address.login or ("", "")
        if self._has_queried_helper or password or not user.isprintable():
            return
        self._has_queried_helper = True
        request = f"url={self._address.url}\n" + (f"username={user}\n" if user else "")
        response = _run_git_credential("fill", to_bytes(request))
        fields = dict(line.partition("=")[::2] for line in to_text(response).split("\n"))
        if "password" in fields:
            self._user_and_password = (fields.get("username", ""), fields["password"])
            self._unconfirmed_response = response

    def _notify_helper(self, action: str) -> None:
        """Run `git credential approve` or `reject`, at most once for each helper response."""
        response = self._unconfirmed_response
        self._unconfirmed_response = b""
        if response:
            _run_git_credential(action, response)


def _run_git_credential(action: str, description: bytes) -> bytes:
    git = shutil.which("git")
    if git is None:
        return b""
    overrides = {} if has_terminal() else {"GIT_TERMINAL_PROMPT": "0", "GCM_INTERACTIVE": "never"}
    process = subprocess.run(
        [git, "credential", action],
        input=description,
        stdout=subprocess.PIPE,
        stderr=None if has_terminal() else subprocess.DEVNULL,
        env=os.environ | overrides,
        cwd="/",  # an untrusted repository in the working directory could configure a helper
    )
    return b"" if process.returncode else process.stdout
