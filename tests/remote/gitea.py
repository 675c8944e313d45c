"""A real Gitea server with LFS, as a service for the shared backend tests."""

import itertools
import os
import pwd
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import requests

from tests.remote.proxy import FaultProxy
from tests.remote.servers import find_free_port, require_program, run_server

USER = "pusher"
SECRET = "s3cr3t-0f-the-pusher"

_CONFIG_TEMPLATE = """
RUN_USER = {account}
WORK_PATH = {home}
[server]
HTTP_ADDR = 127.0.0.1
HTTP_PORT = {port}
ROOT_URL = {url}/
LOCAL_ROOT_URL = http://127.0.0.1:{port}/
OFFLINE_MODE = true
LFS_START_SERVER = true
START_SSH_SERVER = true
BUILTIN_SSH_SERVER_USER = git
SSH_LISTEN_HOST = 127.0.0.1
SSH_PORT = {ssh_port}
SSH_SERVER_HOST_KEYS = {home}/host-key
[database]
DB_TYPE = sqlite3
SQLITE_JOURNAL_MODE = WAL
SQLITE_TIMEOUT = 20000
[repository]
ROOT = {home}/repositories
[lfs]
PATH = {home}/lfs
[security]
INSTALL_LOCK = true
PASSWORD_HASH_ALGO = pbkdf2$1$16
DISABLE_WEBHOOKS = true
[oauth2]
ENABLED = false
[cron.update_checker]
ENABLED = false
[picture]
DISABLE_GRAVATAR = true
ENABLE_FEDERATED_AVATAR = false
[actions]
ENABLED = false
[indexer]
ISSUE_INDEXER_TYPE = db
[git.config]
core.fsync = none
[log]
LEVEL = Warn
"""


class GiteaService:
    """A Gitea server.

    Gitea stores one copy of an LFS object for all repositories, and ignores uploads of existing
    objects. So `create_url` first restores corrupted objects, or a new repository would start out
    corrupt.
    """

    secret = SECRET

    def __init__(self, directory, home, account):
        self.home = home
        self._account = account
        self.port = find_free_port()
        self.ssh_port = find_free_port()
        self.proxy = FaultProxy(self.port)
        self.env = _write_netrc(directory / "netrc", SECRET)
        self.invalid_env = _write_netrc(directory / "wrong-netrc", f"not-{SECRET}")
        self._counter = itertools.count()
        self._original_objects = {}

    def create_url(self, *, hooks=False, **settings):
        """Create a repository, and return its URL.

        `hooks` enables Gitea's hooks, which protect branches and set the default branch but slow
        down pushes.
        """
        while self._original_objects:
            self._write_file(*self._original_objects.popitem())
        name = f"pool{next(self._counter)}"
        self.call_api("POST", "user/repos", name=name, **{"private": True} | settings)
        url = f"{self.proxy.url}/{USER}/{name}.git"
        for hook in () if hooks else ("pre-receive", "update", "post-receive"):
            (self.get_repository_path(url) / "hooks" / hook).unlink()
        return url

    def corrupt_file(self, url, name, data):
        group, _, filename = name.partition("/")
        pointer = self.run_git(url, "show", f"content:{group}/{filename[:2]}/{filename}")
        oid = pointer.partition("sha256:")[2][:64]
        path = self.home / "lfs" / oid[:2] / oid[2:4] / oid[4:]
        if path not in self._original_objects:
            self._original_objects[path] = path.read_bytes()
        if data is None:
            path.unlink()
        else:
            self._write_file(path, data)

    def create_checkpoint(self, url):
        lines = self.run_git(url, "for-each-ref", "--format=%(refname) %(objectname)").splitlines()
        return dict(map(str.split, lines))

    def restore_checkpoint(self, url, checkpoint):
        for ref in self.create_checkpoint(url).keys() | checkpoint.keys():
            self.run_git(
                url, "update-ref", *([ref, checkpoint[ref]] if ref in checkpoint else ["-d", ref])
            )

    def call_api(self, method, path, **body):
        url = f"http://127.0.0.1:{self.port}/api/v1/{path}"
        response = requests.request(method, url, json=body or None, auth=(USER, SECRET), timeout=60)
        assert response.ok, response.text
        return response.json()

    def get_repository_path(self, url):
        return self.home / "repositories" / USER / url.rpartition("/")[2]

    def run_git(self, url, *arguments):
        """Run git in the server's copy of the repository at `url`."""
        return self.run_command("git", "-C", self.get_repository_path(url), *arguments)

    def run_command(self, *command):
        process = subprocess.run(
            command, capture_output=True, text=True, **self.get_process_options()
        )
        assert process.returncode == 0, process.stdout + process.stderr
        return process.stdout

    def get_process_options(self):
        """Return the subprocess options for the server's account. Gitea cannot run as root."""
        account = self._account
        env = {"HOME": str(self.home), "USER": account.pw_name, "PATH": os.environ["PATH"]}
        user_options = {"user": account.pw_uid, "group": account.pw_gid, "extra_groups": []}
        return {"cwd": self.home, "env": env} | (user_options if os.getuid() == 0 else {})

    def _write_file(self, path, data):
        path.write_bytes(data)
        os.chown(path, self._account.pw_uid, -1)


def _write_netrc(path, password):
    path.write_text(f"machine 127.0.0.1 login {USER} password {password}\n")
    return {"NETRC": str(path)}


@contextmanager
def start_service(directory):
    program_path = require_program("gitea")
    account = pwd.getpwnam("nobody") if os.getuid() == 0 else pwd.getpwuid(os.getuid())
    directory.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        # The server's account can access neither `directory` nor the program's directory.
        home = Path(stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True)))
        service = GiteaService(directory, home, account)
        stack.enter_context(closing(service.proxy))
        ports = {"port": service.port, "ssh_port": service.ssh_port, "url": service.proxy.url}
        config_path = home / "app.ini"
        config_path.write_text(_CONFIG_TEMPLATE.format(account=account.pw_name, home=home, **ports))
        for path in (home, config_path):
            os.chown(path, account.pw_uid, -1)
        service.run_command(
            require_program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", "host-key"
        )
        gitea_command = [shutil.copy(program_path, home), "--config", config_path]
        log_path = directory / "gitea.log"
        stack.enter_context(
            run_server(
                [*gitea_command, "web"], service.port, log_path, **service.get_process_options()
            )
        )
        user_options = ["--username", USER, "--password", SECRET, "--email", f"{USER}@example.com"]
        user_options.append("--must-change-password=false")
        service.run_command(*gitea_command, "admin", "user", "create", *user_options)
        yield service
