"""The private key that signs a store's revisions and benches."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.errors import ForgestoreError
from forgestore.git.signing import sshsig
from forgestore.git.signing.sshsig import SshSignature

if TYPE_CHECKING:
    from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

PASSPHRASE_VARIABLE = "FORGESTORE_SIGNING_PASSPHRASE"

_MAX_KEY_BYTES = 1 << 16
_HINT = (
    "set a private key from `ssh-keygen -t ed25519` with `forgestore config signing.key FILE`, "
    'or stop signing with `forgestore config signing.key ""`'
)


class SigningKey:
    """A private key file. It is loaded lazily, so commands that do not sign never read it."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._private_key: Ed25519PrivateKey | None = None

    def load_private_key(self) -> Ed25519PrivateKey:
        """Return the private key, reading and decrypting it on first use."""
        self._private_key = self._private_key or self._read_key_file()
        return self._private_key

    def sign_payload(self, payload: bytes) -> SshSignature:
        private_key = self.load_private_key()
        public_key = sshsig.encode_public_key(private_key.public_key().public_bytes_raw())
        return SshSignature(public_key, private_key.sign(sshsig.build_signed_data(payload)))

    def _read_key_file(self) -> Ed25519PrivateKey:
        from cryptography.exceptions import UnsupportedAlgorithm
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        try:
            with self._path.open("rb") as file:
                private_key = self._decode_key(file.read(_MAX_KEY_BYTES))
        except OSError as error:
            raise self._make_error(f"cannot be read: {error.strerror}") from None
        except UnsupportedAlgorithm as error:
            raise self._make_error(f"cannot be used: {error}") from None
        except ValueError:
            raise self._make_error("is not a private key in OpenSSH's format") from None
        if not isinstance(private_key, Ed25519PrivateKey):
            raise self._make_error("is not an Ed25519 key")
        return private_key

    def _decode_key(self, data: bytes) -> object:
        from cryptography.exceptions import InvalidTag
        from cryptography.hazmat.primitives.serialization import load_ssh_private_key

        try:
            return load_ssh_private_key(data, None)
        except TypeError:  # the key is encrypted
            passphrase = os.environ.get(PASSPHRASE_VARIABLE)
            hint = f"put its passphrase in ${PASSPHRASE_VARIABLE}"
        if not passphrase:
            raise self._make_error("has a passphrase", hint)
        try:
            return load_ssh_private_key(data, os.fsencode(passphrase))
        except ValueError, InvalidTag:
            raise self._make_error("cannot be decrypted with this passphrase", hint) from None

    def _make_error(self, reason: str, hint: str = _HINT) -> ForgestoreError:
        return ForgestoreError(f"the signing key {self._path} {reason}", hint)
