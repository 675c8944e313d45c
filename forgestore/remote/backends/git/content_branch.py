"""File storage on a git host: LFS objects, with pointers to them on the `content` branch."""

import threading
import time
from collections.abc import Sequence

from forgestore.base.digest import sha256
from forgestore.base.retry import TransientError
from forgestore.errors import DamageError, Problem
from forgestore.git.objects import COMMIT
from forgestore.git.pack_stream import translate_parse_errors
from forgestore.remote.backends.git.client import (
    MAIN_REF,
    GitHostClient,
    RefRejectedError,
    RefUpdate,
    RemoteRefs,
)
from forgestore.remote.backends.git.content_commit import ContentSnapshot
from forgestore.remote.backends.git.lfs import LFS_CONCURRENCY, LfsClient, LfsPointer
from forgestore.remote.url import RemoteAddress
from forgestore.storage.backend import DEFAULT_PACK_BYTES

CONTENT_REF = "refs/heads/content"
STAGING_REF = "refs/forgestore/content"
"""The ref for content until `main` exists, because hosts make the first branch the default."""

PUBLISH_INTERVAL_SECONDS = 30  # limits the work that a killed push must recheck


class ContentBranch:
    """A remote backend that uploads files to LFS and commits their pointers in batches."""

    concurrency = LFS_CONCURRENCY
    pack_size = DEFAULT_PACK_BYTES

    def __init__(self, address: RemoteAddress) -> None:
        self.host = GitHostClient(address)
        self._lfs = LfsClient(self.host.transport)
        self._snapshot = ContentSnapshot()
        self._listed_pointers: dict[str, LfsPointer] = {}
        self._pending_pointers: dict[str, LfsPointer] = {}
        self._publish_lock = threading.Lock()
        self._publish_deadline = time.monotonic() + PUBLISH_INTERVAL_SECONDS
        self._supports_staging_ref = True

    def get_location(self, name: str) -> str:
        return f"{self.host.url}/{name}"

    def prepare_for_writes(self) -> None:
        self.host.check_push_access()

    def list_sizes(self, group: str) -> dict[str, int]:
        pointers = self._list_pointers(group)
        stored_pointers = self._lfs.find_stored_objects(pointers.values())
        return {
            name: pointer.size for name, pointer in pointers.items() if pointer in stored_pointers
        }

    def read_range(self, name: str, offset: int, length: int) -> bytes:
        if name not in self._listed_pointers:
            self._list_pointers(name.partition("/")[0])
        if name not in self._listed_pointers:
            raise FileNotFoundError
        return self._lfs.read_range(self._listed_pointers[name], offset, length)

    def put_file(self, name: str, chunks: Sequence[bytes]) -> None:
        self._pending_pointers[name] = self._upload_file(name, b"".join(chunks))
        if time.monotonic() > self._publish_deadline:
            self._publish_deadline = time.monotonic() + PUBLISH_INTERVAL_SECONDS
            self.publish_files()

    def publish_files(self) -> None:
        self._commit_pointers({})

    def create_file(self, name: str, data: bytes) -> bool:
        return self._commit_pointers({name: self._upload_file(name, data)})

    def fetch_snapshot(self, refs: RemoteRefs) -> ContentSnapshot:
        """Fetch the content commit that `refs` names, or a newer commit if the ref has moved."""
        ref = CONTENT_REF if CONTENT_REF in refs else STAGING_REF
        if ref not in refs:
            return ContentSnapshot()
        if refs[ref] != self._snapshot.tip:
            objects = self.host.fetch_objects([ref], depth=1)
            commit_ids = [
                object_id
                for object_id, git_object in objects.items()
                if git_object.object_type == COMMIT
            ]
            if not commit_ids:
                raise TransientError(f"{self.host.url}: the host did not send {ref}")
            tip = refs[ref] if refs[ref] in commit_ids else commit_ids[0]
            snapshot = ContentSnapshot(tip, objects)
            with translate_parse_errors(self.host.url, "the branch `content`"):
                snapshot.check_created_by_forgestore(self.host.url)
                snapshot.list_pointers("packs")
            self._snapshot = snapshot
        return self._snapshot

    def build_ref_update(
        self,
        refs: RemoteRefs,
        old_snapshot: ContentSnapshot,
        new_snapshot: ContentSnapshot,
        *,
        has_main: bool,
    ) -> RefUpdate:
        """Return the ref update from `old_snapshot` to `new_snapshot`, and cache `new_snapshot`."""
        is_staged = self._supports_staging_ref and not has_main and CONTENT_REF not in refs
        ref = STAGING_REF if is_staged else CONTENT_REF
        self._snapshot = new_snapshot
        objects = {
            object_id: new_snapshot.objects[object_id]
            for object_id in new_snapshot.objects.keys() - old_snapshot.objects.keys()
        }
        old_id = old_snapshot.tip if ref in refs else None
        return RefUpdate(ref, old_id, str(new_snapshot.tip), objects)

    def _list_pointers(self, group: str) -> dict[str, LfsPointer]:
        pointers = self.fetch_snapshot(self.host.list_refs()).list_pointers(group)
        self._listed_pointers |= {f"{group}/{name}": pointer for name, pointer in pointers.items()}
        return pointers

    def _upload_file(self, name: str, data: bytes) -> LfsPointer:
        pointer = LfsPointer(sha256(data).hex(), len(data))
        was_stored = not self._lfs.upload_object(pointer, data)
        # A listed file is uploaded again only if it, or its index, was unusable.
        needs_verification = was_stored and name in self._listed_pointers
        if needs_verification and self._lfs.read_range(pointer, 0, len(data)) != data:
            hint = f"delete the LFS object {pointer.oid} on the host, and push again"
            reason = "is corrupt, and the host does not accept a new copy"
            problem = Problem(self.get_location(name), reason)
            raise DamageError("found corrupt data", hint, [problem])
        return pointer

    def _commit_pointers(self, exclusive_files: dict[str, LfsPointer]) -> bool:
        """Commit the pending pointers. Return False if a name in `exclusive_files` exists."""

        def plan_updates(refs: RemoteRefs) -> list[RefUpdate] | None:
            snapshot = self.fetch_snapshot(refs)
            groups = {name.partition("/")[0] for name in files}
            existing_files = {
                f"{group}/{name}": pointer
                for group in groups
                for name, pointer in snapshot.list_pointers(group).items()
            }
            if existing_files.keys() & exclusive_files.keys():
                return None
            new_files = dict(files.items() - existing_files.items())
            if not new_files:
                return []
            new_snapshot = snapshot.commit_files(new_files)
            return [self.build_ref_update(refs, snapshot, new_snapshot, has_main=MAIN_REF in refs)]

        with self._publish_lock:
            files = self._pending_pointers | exclusive_files
            try:
                is_committed = not files or self.host.update_refs(plan_updates)
            except RefRejectedError as error:
                if STAGING_REF not in error.refs:
                    raise
                self._supports_staging_ref = False  # some hosts allow only branches and tags
                is_committed = self.host.update_refs(plan_updates)
            if is_committed:
                for name in files.keys() - exclusive_files.keys():
                    del self._pending_pointers[name]
                    self._listed_pointers.pop(name, None)  # the cached pointer may be stale
            return is_committed
