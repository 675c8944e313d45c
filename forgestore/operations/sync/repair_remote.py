"""Verify a remote's packs, and rebuild the corrupt packs byte for byte."""

from collections import defaultdict
from collections.abc import Iterator, Mapping

from forgestore.base.concurrency.thread_map import map_in_threads
from forgestore.base.digest import sha256
from forgestore.errors import DamageError, Problem
from forgestore.operations.workspace import Workspace
from forgestore.storage.content import frame
from forgestore.storage.content.copy import read_objects
from forgestore.storage.content.frame import ObjectKey, compute_key
from forgestore.storage.content.index import get_index_path, get_pack_path
from forgestore.storage.content.index_format import FrameInfo, IndexTable
from forgestore.storage.content.reader import ContentReader


def repair_remote(workspace: Workspace, target: ContentReader) -> int:
    """Repair corrupt packs, and return the number of bytes sent.

    A rebuilt pack is uploaded only if its hash matches its name.
    """
    backend = target.backend
    packs = target.reload_index().packs

    def read_pack(pack: str) -> bytes:
        return backend.read_range(get_pack_path(pack), 0, packs[pack].pack_bytes)

    sized_packs = [(pack, sizes.pack_bytes) for pack, sizes in packs.items()]
    sent_bytes = 0
    problems = []
    downloads = map_in_threads(read_pack, sized_packs, backend.concurrency)
    for done_count, (pack, data) in enumerate(downloads, 1):
        if sha256(data).hex() != pack:
            index_data = backend.read_range(get_index_path(pack), 0, packs[pack].index_bytes)
            rebuilt_pack = b"".join(_rebuild_frames(workspace.content, target, index_data, data))
            if sha256(rebuilt_pack).hex() == pack:
                backend.put_file(get_pack_path(pack), [rebuilt_pack])
                backend.publish_files()
                sent_bytes += len(rebuilt_pack)
            # A host may retain its old copy.
            if read_pack(pack) != rebuilt_pack or sha256(rebuilt_pack).hex() != pack:
                problems.append(Problem(backend.get_location(get_pack_path(pack)), "is corrupt"))
        workspace.progress("Reading back", done_count, len(sized_packs))
    if problems:
        hint = "push with --verify from a store that has their content, or else delete them first"
        raise DamageError("the remote has packs that this store cannot repair", hint, problems)
    return sent_bytes


def _rebuild_frames(
    local_content: ContentReader, target: ContentReader, index_data: bytes, data: bytes
) -> Iterator[bytes]:
    """Yield a pack's frames in order, recompressing each corrupt frame from local data."""
    try:
        table = IndexTable(index_data)
    except ValueError:
        return
    keys_by_frame = defaultdict[FrameInfo, dict[int, ObjectKey]](dict)
    for key, _ in table:
        if location := table.find_location(key):
            keys_by_frame[location[0]][location[1]] = key
    for pack_frame in table.list_frames():
        compressed = data[pack_frame.offset : pack_frame.offset + pack_frame.length]
        try:
            target.decode_frame(pack_frame, compressed)
        except DamageError:
            compressed = _compress_frame(local_content, keys_by_frame[pack_frame])
        yield compressed


def _compress_frame(local_content: ContentReader, keys_by_slot: Mapping[int, ObjectKey]) -> bytes:
    valid_objects = read_objects(
        local_content, filter(local_content.index.find_location, keys_by_slot.values()), failures={}
    )
    objects_by_key = {compute_key(stored_object): stored_object for stored_object in valid_objects}
    return frame.compress_frame(
        [objects_by_key[key] for _, key in sorted(keys_by_slot.items()) if key in objects_by_key]
    )
