"""Embed and extract signatures as git does: in a commit's last header, or at the end of a tag."""

from forgestore.git.objects import COMMIT
from forgestore.git.signing import sshsig
from forgestore.git.signing.sshsig import SshSignature

_SIGNATURE_HEADER = b"\ngpgsig "


def attach_signature(object_type: int, payload: bytes, signature: SshSignature) -> bytes:
    if object_type != COMMIT:
        return payload + signature.to_armored()
    headers, separator, message = payload.partition(b"\n\n")
    header_value = b"\n ".join(signature.to_armored().splitlines())
    return headers + _SIGNATURE_HEADER + header_value + separator + message


def detach_signature(object_type: int, data: bytes) -> tuple[bytes, SshSignature] | None:
    """Split a signed git object into its payload and its unverified signature.

    Return None unless `attach_signature` could have produced `data`.
    """
    if object_type == COMMIT:
        headers, separator, message = data.partition(b"\n\n")
        other_headers, _, header_value = headers.rpartition(_SIGNATURE_HEADER)
        payload = other_headers + separator + message
        armored_text = header_value.replace(b"\n ", b"\n") + b"\n"
    else:
        tag_text, _, signature_text = data.rpartition(b"\n" + sshsig.ARMOR_BEGIN)
        payload = tag_text + b"\n"
        armored_text = sshsig.ARMOR_BEGIN + signature_text
    signature = sshsig.parse_signature(armored_text)
    if signature and attach_signature(object_type, payload, signature) == data:
        return payload, signature
    return None


def get_key_fingerprint(object_type: int, data: bytes) -> str | None:
    """Return the fingerprint of the key in an object's signature, without verifying it."""
    detached_signature = detach_signature(object_type, data)
    return detached_signature[1].fingerprint if detached_signature else None
