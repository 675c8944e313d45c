"""OpenSSH's signature format (PROTOCOL.sshsig), for Ed25519 keys and git's namespace."""

import hashlib
from base64 import b64decode, b64encode
from contextlib import suppress
from typing import NamedTuple

KEY_TYPE = "ssh-ed25519"
NAMESPACE = "git"
ARMOR_BEGIN = b"-----BEGIN SSH SIGNATURE-----\n"
ARMOR_END = b"-----END SSH SIGNATURE-----\n"

_MAGIC = b"SSHSIG"
_VERSION = b"\0\0\0\1"
_KEY_SIZE = 32
_SIGNATURE_SIZE = 64
_ARMOR_LINE_LENGTH = 70


def _encode_strings(*values: bytes) -> bytes:
    return b"".join(len(value).to_bytes(4) + value for value in values)


_SIGNATURE_PARAMETERS = _encode_strings(NAMESPACE.encode(), b"", b"sha512")


def encode_public_key(raw_key: bytes) -> bytes:
    """Encode an Ed25519 key in SSH wire format, the form in which keys are compared."""
    return _encode_strings(KEY_TYPE.encode(), raw_key)


def is_public_key(key: bytes) -> bool:
    return key == encode_public_key(key[-_KEY_SIZE:])


def build_signed_data(payload: bytes) -> bytes:
    return _MAGIC + _SIGNATURE_PARAMETERS + _encode_strings(hashlib.sha512(payload).digest())


class SshSignature(NamedTuple):
    key: bytes
    value: bytes

    @property
    def fingerprint(self) -> str:
        """The key's fingerprint, as `ssh-keygen -l` prints it."""
        return "SHA256:" + b64encode(hashlib.sha256(self.key).digest()).decode().rstrip("=")

    def to_armored(self) -> bytes:
        value = _encode_strings(_encode_strings(KEY_TYPE.encode(), self.value))
        blob = _MAGIC + _VERSION + _encode_strings(self.key) + _SIGNATURE_PARAMETERS + value
        text = b64encode(blob)
        lines = (
            text[offset : offset + _ARMOR_LINE_LENGTH] + b"\n"
            for offset in range(0, len(text), _ARMOR_LINE_LENGTH)
        )
        return ARMOR_BEGIN + b"".join(lines) + ARMOR_END

    def is_valid_for(self, payload: bytes) -> bool:
        from cryptography.exceptions import InvalidSignature
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey

        key = Ed25519PublicKey.from_public_bytes(self.key[-_KEY_SIZE:])
        try:
            key.verify(self.value, build_signed_data(payload))
        except InvalidSignature:
            return False
        return True


def parse_signature(armored_text: bytes) -> SshSignature | None:
    """Parse a signature in exactly the encoding that `ssh-keygen -Y sign` writes, or return None.

    A signature does not cover itself, so accepting other encodings would let anyone change the id
    of a signed object.
    """
    with suppress(ValueError):
        blob = b64decode(armored_text.removeprefix(ARMOR_BEGIN).removesuffix(ARMOR_END))
        key = blob.removeprefix(_MAGIC + _VERSION)[4:][: len(encode_public_key(bytes(_KEY_SIZE)))]
        signature = SshSignature(key, blob[-_SIGNATURE_SIZE:])
        if is_public_key(key) and signature.to_armored() == armored_text:
            return signature
    return None
