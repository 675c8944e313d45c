"""Generate SSH keys with ssh-keygen, and write allowed_signers files."""

import shutil
import subprocess

import pytest


def run_ssh_keygen(*arguments, **options):
    if not shutil.which("ssh-keygen"):
        pytest.skip("ssh-keygen is not installed")
    return subprocess.run(["ssh-keygen", *arguments], capture_output=True, **options)


class SshKeyPair:
    def __init__(self, path, *options):
        run_ssh_keygen("-q", "-t", "ed25519", "-N", "", "-C", "", "-f", path, *options, check=True)
        self.path = path
        self.email = f"{path.name}@example.org"
        self.public_key = path.with_suffix(".pub").read_text().strip()
        self.signers_line = f"{self.email} {self.public_key}\n"

    @property
    def fingerprint(self):
        return run_ssh_keygen("-lf", self.path, text=True).stdout.split()[1]

    def configure_store(self, store, email=None):
        """Configure `store` to sign with this key, and return it."""
        store.config("signing.key", str(self.path))
        store.config("user.email", self.email if email is None else email)
        return store


def write_signers_file(path, *keys):
    path.write_text("".join(key.signers_line for key in keys))
    return path
