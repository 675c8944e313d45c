"""Fuzz harnesses for forgestore's formats: frames, recipes, indexes, listings, maps and heads."""

import hashlib
import io
from types import SimpleNamespace

import zstandard

from forgestore import Store
from forgestore.base.digest import sha256
from forgestore.errors import ForgestoreError
from forgestore.remote import head
from forgestore.storage.backend import LocalBackend
from forgestore.storage.content import frame, index_format
from forgestore.storage.content.chunker import split_stream
from forgestore.storage.content.pack_map import PackMap
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.content.recipe import Recipe, RecipeBuilder
from forgestore.task import listing
from tests.fuzz.harness import FIELD_SEPARATOR, Harness, split_fields, try_parse
from tests.helpers.common import make_tar, make_task

EXPECTED_ERRORS = ValueError, ForgestoreError
FILES = {"a.pyc": b"\xa7\r\r\n" + bytes(4) + b"code" * 30, "b": b"text" * 40, "c": b""}
TAR = make_tar(FILES)[:3072]


def create_remote(directory):
    """Create a remote with one task and one bench, and return its path."""
    task = make_task(directory / "task", {"environment/tree.tar": TAR + bytes(16 << 10)})
    (task / "link").symlink_to("tests")
    store = Store.init(directory / "store")
    store.add(task)
    store.pin("v1")
    store.push(str(directory / "remote"))
    return directory / "remote"


def make_seed_reader(pattern):
    return lambda directory: [path.read_bytes() for path in create_remote(directory).glob(pattern)]


def generate_frame_seeds(directory):
    for path in create_remote(directory).glob("packs/*.idx"):
        pack = path.with_suffix(".pack").read_bytes()
        for frame_info in index_format.IndexTable(path.read_bytes()).list_frames():
            yield zstandard.decompress(
                pack[frame_info.offset : frame_info.offset + frame_info.length]
            )


def fuzz_frame(data):
    try_parse(frame.decompress_frame, data)
    if decoded_frame := try_parse(frame.decompress_frame, zstandard.compress(data)):
        round_tripped_objects = frame.decompress_frame(frame.compress_frame(decoded_frame[0]))[0]
        round_tripped_keys = list(map(frame.compute_key, round_tripped_objects))
        assert round_tripped_keys == list(map(frame.compute_key, decoded_frame[0]))
    return bool(decoded_frame)


class InMemoryContentReader(ContentReader):
    def __init__(self, objects):
        super().__init__(LocalBackend(None), None)
        self._index = SimpleNamespace(find_location=lambda _: None)
        self._load_object = {sha256(data): memoryview(data) for data in objects}.get


def generate_recipe_seeds(_):
    stored_objects = []
    builder = RecipeBuilder(stored_objects.append)
    for inline_bytes, volatile_prefix, part, padding_length in split_stream(io.BytesIO(TAR)):
        builder.add_part(
            inline_bytes, volatile_prefix, sha256(part) if part else None, len(part), padding_length
        )
    builder.build_recipe(sha256(TAR), len(TAR))
    yield FIELD_SEPARATOR.join(stored_objects)


def fuzz_recipe(data):
    """Check that a recipe either rebuilds the file with its digest or raises an error."""
    segment, volatile_block = split_fields(data, 2)
    content = InMemoryContentReader(
        [segment, volatile_block, *(part for _, _, part, _ in split_stream(io.BytesIO(TAR)))]
    )
    recipe = Recipe(sha256(TAR), len(TAR), [sha256(segment)], [sha256(volatile_block)])
    rebuilt_file = try_parse(b"".join, content.rebuild_file(recipe), expected_error=ForgestoreError)
    assert rebuilt_file in (None, TAR)
    return bool(rebuilt_file)


def _load_valid_table(data):
    table = index_format.IndexTable(data[:-32] + sha256(data[:-32]))
    table.validate_records()
    return table


def fuzz_index(data):
    if table := try_parse(_load_valid_table, data, expected_error=EXPECTED_ERRORS):
        merged_table = _load_valid_table(b"".join(index_format.merge_tables([table, table])))
        for key, _ in table:
            locations = [table.find_location(key), merged_table.find_location(key)]
            for location in filter(None, locations):
                assert location[1] < location[0].object_count
    return bool(table)


def generate_listing_seeds(directory):
    objects = (
        stored_object
        for payload in generate_frame_seeds(directory)
        for stored_object in frame.decompress_frame(zstandard.compress(payload))[0]
    )
    return [
        bytes(stored_object)
        for stored_object in objects
        if isinstance(stored_object, memoryview)
        and try_parse(listing.decode_listing, stored_object)
    ]


def fuzz_listing(data):
    """Check that no entry's path escapes its task or passes through a symlink."""
    if entries := try_parse(listing.decode_listing, data):
        assert listing.decode_listing(listing.encode_listing(entries)) == entries
        kind_by_path = {entry.path: entry.kind for entry in entries}
        assert len(kind_by_path) == len(entries)
        for components in (path.split(b"/") for path in kind_by_path):
            assert not {b"", b".", b".."} & {*components}
            assert all(
                kind_by_path[b"/".join(components[:depth])] == "folder"
                for depth in range(1, len(components))
            )
    return bool(entries)


def fuzz_pack_map(data):
    """Check that no map raises an error, since maps are only hints."""
    name = f"1-{hashlib.sha256(data).hexdigest()}.map"
    written_chunks = []
    backend = SimpleNamespace(
        concurrency=1,
        read_range=lambda *_: data,
        put_file=lambda _, chunks: written_chunks.extend(chunks),
    )
    index = SimpleNamespace(file_sizes={name: len(data)})
    pack_map = PackMap(SimpleNamespace(backend=backend, index=index))
    roots = {data[offset : offset + 32] for offset in range(8)}
    packs = {data[-6:].hex()}
    assert pack_map.find_packs(roots, packs) <= packs
    pack_map.write_next_map({bytes(32): {"00" * 32}})
    return bool(written_chunks)


def fuzz_head(data):
    line = data.partition(b"\n")[0] + b"\n"
    head_data = line + sha256(line).hex().encode() + b"\n"
    if decoded_head := try_parse(head.decode_head, head_data, expected_error=EXPECTED_ERRORS):
        assert head.decode_head(head.encode_head(decoded_head)) == decoded_head
    return bool(decoded_head)


HARNESSES = {
    "frame": Harness(fuzz_frame, generate_frame_seeds),
    "recipe": Harness(fuzz_recipe, generate_recipe_seeds),
    "index": Harness(fuzz_index, make_seed_reader("packs/*.idx")),
    "listing": Harness(fuzz_listing, generate_listing_seeds),
    "map": Harness(fuzz_pack_map, make_seed_reader("packs/*.map")),
    "head": Harness(fuzz_head, make_seed_reader("heads/*")),
}
