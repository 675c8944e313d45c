"""Fuzz harnesses for git's formats: packs, pack indexes, deltas, the index and reftables."""

import io
import subprocess
import zlib
from types import SimpleNamespace

import pytest

from forgestore.errors import DamageError
from forgestore.git import delta, index, objects, pack_format, pack_stream, reftable
from forgestore.git.object_database import ObjectDatabase
from forgestore.git.objects import BLOB, SHA1, TREE
from forgestore.git.repository import translate_git_errors
from tests.fuzz.harness import FIELD_SEPARATOR, Harness, split_fields, try_parse
from tests.helpers.common import PROJECT_ROOT
from tests.leaks.seal.repository_builder import CALC_SOURCE, commit_files, run_git

RECENT_GIT_PATH = PROJECT_ROOT / "build/git/bin/git"


def fix_checksum(data):
    """Replace the last 20 bytes of `data` with the SHA-1 of the preceding bytes."""
    return data[:-20] + SHA1.hash(data[:-20]).digest()


def create_repository(directory):
    run_git(directory, "init -q")
    for commit_index in range(3):
        commit_files(
            directory,
            "Change",
            {"src/a.py": CALC_SOURCE + "#" * commit_index, f"src/b/{commit_index}": "b"},
        )
    run_git(directory, "tag -a v1 -m One")
    return directory / ".git"


def create_pack_and_index(directory):
    pack_directory = create_repository(directory) / "objects/pack"
    run_git(directory, "repack -adq")
    return [next(pack_directory.glob(name)).read_bytes() for name in ("*.pack", "*.idx")]


def _try_git_parser(parse, *arguments):
    """Run a parser with the error translation that callers of `GitRepository` use."""
    return try_parse(translate_git_errors()(parse), *arguments)


def open_database(pack, index_data):
    data_by_path = {"/pack/p.pack": pack, "/pack/p.idx": index_data}
    file_system = SimpleNamespace(
        list_directory=lambda path: ["p.idx", "p.pack"] if path == "/pack" else [],
        open=lambda path: io.BytesIO(data_by_path[path]),
        map_file=data_by_path.get,
    )
    return ObjectDatabase(file_system, [""], SHA1)


def _read_all_objects(pack, index_data):
    database = open_database(pack, index_data)
    for object_id, location in database.locations.items():
        object_type, data = database.read_at_location(location)
        database.peel_tags(object_id)
        objects.parse_timestamp(data)
        if object_type == TREE:
            database.list_tree_files(object_id)
    return True


def _check_pack_readers(pack, index_data):
    """Run every pack reader, and check that decoded objects round-trip through a new pack."""
    is_readable = _try_git_parser(_read_all_objects, pack, index_data)
    _try_git_parser(list, pack_format.iter_pack_entries(pack, SHA1.id_size, 1 << 20))
    decoded_objects = try_parse(pack_stream.decode_pack, pack, "pack", expected_error=DamageError)
    if decoded_objects:
        encoded_pack = pack_stream.encode_pack(decoded_objects)[0]
        assert pack_stream.decode_pack(encoded_pack, "pack") == decoded_objects
    return bool(is_readable and decoded_objects)


def fuzz_pack_files(data):
    return _check_pack_readers(*map(fix_checksum, split_fields(data, 2)))


def generate_entry_seeds(directory):
    """Yield a seed whose entries have an id, a type, a base's index and uncompressed data."""
    pack, index_data = create_pack_and_index(directory)
    pack_index = pack_format.decode_pack_index(index_data, SHA1)
    ids = dict(sorted(zip(pack_index.offsets, pack_index.ids, strict=True)))
    entries = []
    pack_entries = pack_format.iter_pack_entries(pack, 20, 1 << 20)
    for (offset, object_id), (object_type, data) in zip(ids.items(), pack_entries, strict=True):
        base = offset
        if object_type == pack_format.OFFSET_DELTA:
            header = pack_format.encode_entry_header(object_type, len(data))
            base -= pack_format.decode_offset_varint(pack, offset + len(header))[0]
        entries.append(object_id + bytes([object_type, list(ids).index(base)]) + data)
    yield FIELD_SEPARATOR.join(entries)


def build_pack(data):
    """Build a pack and its index from seed entries, using their declared ids."""
    entries = [entry.ljust(22, b"\0") for entry in data.split(FIELD_SEPARATOR)]
    pack = pack_format.encode_pack_header(len(entries))
    offsets = []
    for entry in entries:
        offset = len(pack)
        offsets.append(offset)
        object_type = entry[20] & 7
        base = entry[21]
        pack += pack_format.encode_entry_header(object_type, len(entry) - 22)
        if object_type == pack_format.OFFSET_DELTA:
            pack += pack_format.encode_offset_varint(offset - offsets[base % len(offsets)])
        elif object_type == pack_format.REF_DELTA:
            pack += entries[base % len(entries)][:20]
        pack += zlib.compress(entry[22:], 1)
    pack = fix_checksum(pack + bytes(20))
    rows = sorted(zip([entry[:20] for entry in entries], offsets, strict=True))
    pack_index = pack_format.GitPackIndex(*zip(*rows, strict=True), pack[-20:])
    return pack, pack_format.encode_pack_index(pack_index, [0] * len(rows), SHA1)


def fuzz_pack_entries(data):
    return _check_pack_readers(*build_pack(data))


def fuzz_delta(data):
    base, target = split_fields(data, 2)
    for separator in b"\n", b"\0":
        delta_data = delta.create_delta(base, target, separator)
        assert b"".join(delta.apply_delta(base, delta_data)) == target
    return delta.compute_verified_delta(base, target, BLOB)


def generate_delta_seeds(_):
    yield FIELD_SEPARATOR.join(
        [CALC_SOURCE.encode(), CALC_SOURCE.replace("times_7", "seven").encode()]
    )


def generate_git_index_seeds(directory):
    git_directory = create_repository(directory)
    (directory / "new").touch()
    for command in "add -N new", "update-index --index-version 4", "update-index --split-index":
        run_git(directory, command)
        run_git(directory, "update-index --chmod=+x src/a.py")
        yield FIELD_SEPARATOR.join(
            path.read_bytes()
            for path in [git_directory / "index", *git_directory.glob("sharedindex.*")]
        )


def fuzz_git_index(data):
    index_data, shared_index_data = map(fix_checksum, split_fields(data, 2))
    entries = _try_git_parser(index.decode_git_index, index_data, SHA1, lambda _: shared_index_data)
    if entries:
        assert index.decode_git_index(index.encode_git_index(entries, SHA1), SHA1, None) == entries
    return bool(entries)


def generate_reftable_seeds(directory):
    if not RECENT_GIT_PATH.exists():
        pytest.skip("writing reftables requires a recent git: run `make containers`")
    git_directory = create_repository(directory)
    for branch_index in range(12):
        run_git(directory, f"branch topic/{branch_index}")
    command = [
        RECENT_GIT_PATH,
        "-c",
        "reftable.blockSize=256",
        "refs",
        "migrate",
        "--ref-format=reftable",
    ]
    subprocess.run(command, cwd=directory, check=True)
    return [path.read_bytes() for path in git_directory.glob("reftable/*.ref")]


def fuzz_reftable(data):
    footer_size = 72 if data[4:5] == b"\2" else 68
    checksummed_data = data[:-4] + zlib.crc32(data[-footer_size:-4]).to_bytes(4)
    return _try_git_parser(list, reftable.iter_ref_records(checksummed_data, SHA1))


HARNESSES = {
    "git-pack": Harness(
        fuzz_pack_files, lambda directory: [FIELD_SEPARATOR.join(create_pack_and_index(directory))]
    ),
    "git-objects": Harness(fuzz_pack_entries, generate_entry_seeds),
    "git-delta": Harness(fuzz_delta, generate_delta_seeds),
    "git-index": Harness(fuzz_git_index, generate_git_index_seeds),
    "reftable": Harness(fuzz_reftable, generate_reftable_seeds),
}
