"""Find the revisions and benches that lack a valid signature by a trusted signer.

Each object is verified separately, and a signature does not extend to parent commits: parent links
are SHA-1, whereas a signature covers its own object's SHA-256 root.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

from forgestore.base.digest import sha256
from forgestore.errors import Problem
from forgestore.fs import atomic
from forgestore.git.objects import COMMIT, TAG
from forgestore.git.signing.allowed_signers import AllowedSigners
from forgestore.storage.history import signatures
from forgestore.storage.history.repository import History, RefSnapshot

_CACHE_KEY_BYTES = 32


class _SignedObject(NamedTuple):
    """A git object to verify, with its declared author and time."""

    name: str
    object_type: int
    data: bytes
    author: str
    time: datetime


def find_signature_problems(
    history: History, signers: AllowedSigners, incoming_refs: RefSnapshot, cache_path: Path | None
) -> list[Problem]:
    """Return the signature problems of `incoming_refs` and of all remote-tracking refs.

    Unpushed local revisions are not checked. `cache_path` stores a key for each verified object,
    derived from its bytes and the signers file.
    """
    signers_digest = sha256(signers.text.encode())
    cached_keys = _read_cache_keys(cache_path)
    verified_keys = set[bytes]()
    problems = []
    snapshots = [incoming_refs, *history.read_tracking_refs().values()]
    for signed_object in _iter_signed_objects(history, snapshots):
        cache_key = sha256(signers_digest + signed_object.data)
        is_cached = cache_key in cached_keys
        if not is_cached and (reason := _find_rejection_reason(signers, signed_object)):
            problems.append(Problem(signed_object.name, reason))
        else:
            verified_keys.add(cache_key)
    if cache_path and not verified_keys <= cached_keys:
        with suppress(OSError):  # the cache is only an optimization
            atomic.make_directory(cache_path.parent)
            atomic.write_file(cache_path, [b"".join(verified_keys)], durable=False)
    return problems


def _read_cache_keys(cache_path: Path | None) -> set[bytes]:
    data = b""
    with suppress(OSError):
        data = cache_path.read_bytes() if cache_path else b""
    offsets = range(0, len(data), _CACHE_KEY_BYTES)
    return {data[offset : offset + _CACHE_KEY_BYTES] for offset in offsets}


def _iter_signed_objects(
    history: History, snapshots: Sequence[RefSnapshot]
) -> Iterator[_SignedObject]:
    read_object = history.objects.read_object
    tag_refs = sorted({tag_ref for refs in snapshots for tag_ref in refs.tags.items()})
    tags = [history.read_tag(*tag_ref) for tag_ref in tag_refs]  # rejects a renamed tag
    for tag in tags:
        data = read_object(tag.id, TAG)
        yield _SignedObject(f"the bench {tag.name}", TAG, data, tag.author, tag.time)
    heads = [refs.main for refs in snapshots] + [tag.revision for tag in tags]
    for revision in history.list_revisions(heads):
        name = f"the revision {revision.revision[:12]}"
        data = read_object(revision.revision, COMMIT)
        yield _SignedObject(name, COMMIT, data, revision.author, revision.time)


def _find_rejection_reason(signers: AllowedSigners, signed_object: _SignedObject) -> str | None:
    detached_signature = signatures.detach_signature(signed_object.object_type, signed_object.data)
    if detached_signature is None:
        return "is unsigned, or not signed with an SSH Ed25519 key"
    payload, signature = detached_signature
    if not signature.is_valid_for(payload):
        return "does not match its signature"
    email = signed_object.author.partition("<")[2].removesuffix(">")
    return signers.find_rejection_reason(signature, email, signed_object.time)
