"""A git protocol client: list refs, fetch objects, and update refs by compare-and-swap."""

import io
import random
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from dulwich.errors import GitProtocolError, HangupException, SendPackError
from dulwich.object_store import ObjectStoreGraphWalker
from dulwich.objects import ZERO_SHA, ObjectID
from dulwich.pack import UnpackedObject
from dulwich.refs import Ref

from forgestore.base.encoding import to_bytes, to_text
from forgestore.base.retry import INITIAL_DELAY_SECONDS, TransientError
from forgestore.errors import ForgestoreError
from forgestore.git.objects import SHA1
from forgestore.git.pack_stream import GitObject, decode_pack
from forgestore.remote.backends.git.http_transport import (
    MAX_RESPONSE_BYTES,
    HttpTransport,
    make_size_limit_error,
)
from forgestore.remote.backends.git.ssh_transport import SshTransport, make_disconnect_error
from forgestore.remote.url import RemoteAddress

MAIN_REF = "refs/heads/main"

type RemoteRefs = Mapping[str, str]
"""Object ids by ref name. The target of an annotated tag is also listed, as `NAME^{}`."""

_OBJECT_ID = re.compile(r"[0-9a-f]{40}")
_LOCK_CONTENTION = re.compile(r"(cannot|failed to) lock|failed to update ref|transaction failed")


class RefUpdate(NamedTuple):
    """A ref update. `objects` are the git objects that the preceding updates did not send."""

    ref: str
    old_id: str | None
    new_id: str
    objects: Mapping[str, GitObject]


class RefRejectedError(ForgestoreError):
    """The host rejected updates to `refs` for a reason other than a concurrent write."""

    def __init__(self, message: str, hint: str = "", *, refs: Iterable[str] = ()) -> None:
        super().__init__(message, hint)
        self.refs = frozenset(refs)


class GitHostClient:
    """A client for one remote repository. It raises `TransientError` for retryable failures."""

    def __init__(self, address: RemoteAddress) -> None:
        self.url = address.url
        is_http = self.url.startswith(("http://", "https://"))
        self.transport = HttpTransport(address) if is_http else SshTransport(address)

    def list_refs(self) -> RemoteRefs:
        client, path = self.transport.create_client()
        with self._translate_git_errors():
            advertisement = client.get_refs(path, protocol_version=0)
            if advertisement.object_format not in (None, SHA1.name):
                hint = "create a repository with SHA-1 ids, which is git's default"
                raise ForgestoreError(f"{self.url} does not use SHA-1 object ids", hint)
            refs = {
                to_text(name): to_text(object_id or b"")
                for name, object_id in advertisement.refs.items()
            }
            if not all(map(_OBJECT_ID.fullmatch, refs.values())):
                raise ValueError("the host advertised an invalid object id")
        return refs

    def fetch_objects(
        self, refs: Iterable[str], local_commits: Iterable[str] = (), *, depth: int | None = None
    ) -> dict[str, GitObject]:
        """Fetch and return the objects that are reachable from `refs` but not `local_commits`."""
        client, path = self.transport.create_client()
        ref_names = [Ref(to_bytes(ref)) for ref in refs]
        pack_buffer = io.BytesIO()

        def determine_wants(
            refs: Mapping[Ref, ObjectID], depth: int | None = None
        ) -> list[ObjectID]:
            return sorted({refs[name] for name in ref_names if name in refs})

        def write_pack_data(data: bytes) -> int:
            if pack_buffer.tell() > MAX_RESPONSE_BYTES:
                raise make_size_limit_error(self.url)
            return pack_buffer.write(data)

        local_ids = [ObjectID(commit_id.encode()) for commit_id in local_commits]
        haves = ObjectStoreGraphWalker(local_ids, lambda _: [])
        with self._translate_git_errors():
            client.fetch_pack(
                path, determine_wants, haves, write_pack_data, depth=depth, protocol_version=0
            )
        if not SHA1.is_checksum_valid(data := pack_buffer.getvalue()):
            raise TransientError(f"{self.url}: received a git pack with an invalid checksum")
        return decode_pack(data, self.url)

    def check_push_access(self) -> None:
        """Raise if the user has no permission to push."""
        self.list_refs()  # a push reports a missing repository as a permission error
        self._send_pack([], atomic=False)

    def update_refs(self, plan_updates: Callable[[RemoteRefs], Sequence[RefUpdate] | None]) -> bool:
        """Apply the updates that `plan_updates` returns for the current refs.

        Plan again after each concurrent write, and return False if the plan is None. Updates are
        applied in order if the host does not support atomic pushes.
        """
        refs = self.list_refs()
        while updates := plan_updates(refs):
            try:
                self._apply_updates(updates)
                return True
            except (RefRejectedError, _StaleRefError) as error:
                # Jitter, to avoid colliding again.
                time.sleep(random.uniform(0, INITIAL_DELAY_SECONDS))
                refs = self.list_refs()
                if all(refs.get(update.ref) == update.old_id for update in updates):
                    if isinstance(error, _StaleRefError):
                        raise TransientError(error.message) from None
                    raise
        return updates is not None

    def _apply_updates(self, updates: Sequence[RefUpdate]) -> None:
        """Push `updates` atomically if the host supports it, or else sequentially."""
        try:
            self._send_pack(updates, atomic=len(updates) > 1)
        except _AtomicPushUnsupportedError:
            for update in updates:
                self._send_pack([update], atomic=False)

    def _send_pack(self, updates: Sequence[RefUpdate], *, atomic: bool) -> None:
        client, path = self.transport.create_client()
        updates_by_ref = {Ref(to_bytes(update.ref)): update for update in updates}
        server_output = bytearray()
        objects = {
            object_id: git_object
            for update in updates
            for object_id, git_object in update.objects.items()
        }

        def compute_new_refs(refs: dict[Ref, ObjectID]) -> dict[Ref, ObjectID]:
            """Return the new id of each ref, or raise `_StaleRefError` if a ref has moved.

            dulwich sends the ids in `refs` as the expected old ids.
            """
            for name, update in updates_by_ref.items():
                expected_id = update.old_id.encode() if update.old_id else ZERO_SHA
                if refs.get(name, ZERO_SHA) != expected_id:
                    message = f"{self.url}: {update.ref} has moved since the host advertised it"
                    raise _StaleRefError(message)
            return {
                name: ObjectID(update.new_id.encode()) for name, update in updates_by_ref.items()
            }

        def generate_pack_data(*_: object, **__: object) -> tuple[int, Iterator[UnpackedObject]]:
            unpacked_objects = (
                UnpackedObject(object_type, decomp_chunks=[data])
                for object_type, data in objects.values()
            )
            return len(objects), unpacked_objects

        def record_output(output: bytes) -> None:
            server_output[:] = server_output[-(1 << 16) :] + output

        with self._translate_git_errors():
            result = client.send_pack(
                path, compute_new_refs, generate_pack_data, record_output, atomic=atomic
            )
            ref_statuses = result.ref_status or {}
            if ref_statuses.keys() != updates_by_ref.keys():
                raise ValueError("the host did not report the status of each updated ref")
        if rejections := {to_text(name): reason for name, reason in ref_statuses.items() if reason}:
            reasons = ", ".join(f"{ref} ({reason})" for ref, reason in rejections.items())
            server_messages = reasons, to_text(bytes(server_output))
            details = " ".join(map(self.transport.sanitize_message, server_messages)).strip()
            message = f"{self.url} refused {details}"
            hint = "ask the repository's administrator for write access to main, content and tags"
            if _LOCK_CONTENTION.search(details):
                raise _StaleRefError(message, hint)
            raise RefRejectedError(message, hint, refs=rejections)

    @contextmanager
    def _translate_git_errors(self) -> Iterator[None]:
        """Convert dulwich's exceptions to this package's errors."""
        try:
            yield
        except HangupException as error:
            stderr = to_text(b" ".join(error.stderr_lines or []))
            raise make_disconnect_error(self.url, self.transport.sanitize_message(stderr)) from None
        except SendPackError as error:
            details = self.transport.sanitize_message(to_text(error.args[0]))
            raise TransientError(f"{self.url} failed to unpack a git pack: {details}") from None
        except GitProtocolError as error:
            if "does not support atomic" in str(error):
                raise _AtomicPushUnsupportedError from None
            details = self.transport.sanitize_message(str(error))
            raise TransientError(f"{self.url}: {details}") from None
        except OSError, ValueError, TypeError, LookupError, AssertionError:  # raised by dulwich
            message = f"{self.url}: the host's response is truncated or invalid"
            raise TransientError(message) from None


class _StaleRefError(ForgestoreError):
    """A ref has moved, or is locked by another writer."""


class _AtomicPushUnsupportedError(Exception):
    """The host does not support atomic pushes."""
