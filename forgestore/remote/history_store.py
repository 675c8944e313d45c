"""The interface for a remote's history, and its file-based implementation for non-git remotes."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping
from itertools import takewhile
from typing import Protocol

from msgspec.structs import replace

from forgestore.base.digest import sha256
from forgestore.base.retry import TransientError, call_with_retry
from forgestore.errors import make_corruption_error
from forgestore.git.pack_stream import GitObject, decode_pack, encode_pack
from forgestore.remote.backend import RemoteBackend, RetryingBackend
from forgestore.remote.head import HistoryPack, RemoteHead, decode_head, encode_head

_HEADS_GROUP = "heads"
_HISTORY_GROUP = "history"
_HEAD_NAME = re.compile(r"[0-9]{12,30}")
_MAX_HEAD_BYTES = 64 << 20
_MAX_HISTORY_PACKS = 16

type ObjectCollector = Callable[[Iterable[str], Iterable[str]], Mapping[str, GitObject]]
"""A function that returns the git objects to send, given a remote's revisions and missing tags."""


class HistoryStore(Protocol):
    """The interface to a remote's history. All returned data is untrusted."""

    def read_head(self) -> RemoteHead | None:
        """Return the remote's current head, or None if nothing was ever pushed."""

    def fetch_objects(
        self, head: RemoteHead, has_object: Callable[[str], bool], revisions: Collection[str]
    ) -> tuple[RemoteHead, dict[str, GitObject]]:
        """Return `head` and its git objects by id, omitting local objects such as `revisions`.

        The returned head excludes tags whose objects show that they are not benches.
        """

    def update_head(
        self, old_head: RemoteHead, new_head: RemoteHead, collect_objects: ObjectCollector
    ) -> bool:
        """Set `main`, `tags` and `packs` from `new_head`, or return False if not at `old_head`.

        False may also follow a successful write whose response was not received, so the caller must
        read the head again.
        """


class FileHistoryStore:
    """History stored as git packs in `history/`, and numbered heads that reference them."""

    def __init__(self, backend: RemoteBackend) -> None:
        self._backend = backend
        self._files = RetryingBackend(backend)

    def read_head(self) -> RemoteHead | None:
        """Return the latest head, if any. Raise `DamageError` if it is corrupt."""
        file_sizes = self._files.list_sizes(_HEADS_GROUP)
        latest_name = max(filter(_HEAD_NAME.fullmatch, file_sizes), key=int, default=None)
        if latest_name is None:
            return None
        name = f"{_HEADS_GROUP}/{latest_name}"
        size = min(file_sizes[latest_name], _MAX_HEAD_BYTES)
        try:
            head = decode_head(self._files.read_range(name, 0, size))
            if head.number != int(latest_name):
                raise ValueError(f"is a copy of head {head.number}")
        except ValueError as error:
            raise make_corruption_error(self._files.get_location(name), str(error)) from None
        return head

    def fetch_objects(
        self, head: RemoteHead, has_object: Callable[[str], bool], revisions: Collection[str]
    ) -> tuple[RemoteHead, dict[str, GitObject]]:
        packs = [pack for pack in head.history if not all(map(has_object, [pack.main, *pack.tags]))]
        file_sizes = self._files.list_sizes(_HISTORY_GROUP) if packs else {}
        objects = dict[str, GitObject]()
        for pack in packs:
            name = f"{_HISTORY_GROUP}/{pack.name}.pack"
            size = file_sizes.get(f"{pack.name}.pack")
            location = self._files.get_location(name)
            if size is None:
                raise make_corruption_error(location, "is missing, so the catalog cannot be read")
            data = self._files.read_range(name, 0, size) if size == pack.size else b""
            if sha256(data).hex() != pack.name:
                raise make_corruption_error(location, "is corrupt, so the catalog cannot be read")
            objects |= decode_pack(data, location)
        return head, objects

    def update_head(
        self, old_head: RemoteHead, new_head: RemoteHead, collect_objects: ObjectCollector
    ) -> bool:
        updated_head = replace(
            new_head,
            number=old_head.number,
            history=self._write_history_packs(old_head, new_head, collect_objects),
        )
        if updated_head == old_head:
            self._files.publish_files()
            return True
        return call_with_retry(self._create_head, replace(updated_head, number=old_head.number + 1))

    def _create_head(self, head: RemoteHead) -> bool:
        """Write `head`, or return False if its number is already in use.

        A rejection does not prove that another head exists: S3 also rejects writes with HTTP 409.
        """
        filename = f"{head.number:012}"
        name = f"{_HEADS_GROUP}/{filename}"
        is_created = self._backend.create_file(name, encode_head(head))
        if not is_created and filename not in self._backend.list_sizes(_HEADS_GROUP):
            location = self._files.get_location(name)
            raise TransientError(f"{location} cannot be created and does not exist")
        return is_created

    def _write_history_packs(
        self, old_head: RemoteHead, new_head: RemoteHead, collect_objects: ObjectCollector
    ) -> list[HistoryPack]:
        """Return the packs of the new head, writing a new pack for any missing objects."""
        file_sizes = self._files.list_sizes(_HISTORY_GROUP)

        def is_stored(pack: HistoryPack) -> bool:
            return file_sizes.get(f"{pack.name}.pack") == pack.size

        packs = list(takewhile(is_stored, old_head.history))
        has_new_refs = (new_head.main, new_head.tags) != (old_head.main, old_head.tags)
        if has_new_refs and len(packs) >= _MAX_HISTORY_PACKS:
            # Merge the small trailing packs into the new one, so that a clone makes few requests.
            merged_bytes = packs.pop().size
            max_unmerged_count = _MAX_HISTORY_PACKS - 2
            while packs and (packs[-1].size <= 2 * merged_bytes or len(packs) > max_unmerged_count):
                merged_bytes += packs.pop().size
        tags = sorted(set(new_head.tags.values()).difference(*(pack.tags for pack in packs)))
        if new_head.main and (objects := collect_objects([pack.main for pack in packs], tags)):
            data = encode_pack(objects)[0]
            packs.append(HistoryPack(sha256(data).hex(), len(data), new_head.main, tags))
            self._files.put_file(f"{_HISTORY_GROUP}/{packs[-1].name}.pack", [data])
        return packs
