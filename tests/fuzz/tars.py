"""Fuzz harnesses for splitting tars into parts and reading them as file systems."""

import io
import subprocess
import tarfile
from contextlib import suppress

from forgestore.fs.layered import LayeredFileSystem, get_node_stat
from forgestore.fs.overlay import LayerTree
from forgestore.fs.random_access import InMemoryFile
from tests.fuzz import git
from tests.fuzz.harness import FIELD_SEPARATOR, Harness, split_fields, try_parse
from tests.helpers.common import make_tar
from tests.image import layers
from tests.storage.content.support import split_and_verify


def generate_tar_seeds(directory):
    members = [
        layers.make_directory("app"),
        layers.make_file(
            "app/a.pyc", b"\xa7\r\r\n" + bytes(4) + b"code" * 30, mtime=1.5, uid=1 << 30
        ),
        layers.make_symlink("link", "/app/../app"),
        layers.make_hard_link("link/" + "long" * 30, "app/a.pyc"),
        layers.make_file("app/.wh.gone"),
        layers.make_member("null", tarfile.CHRTYPE),
    ]
    for tar_format in tarfile.PAX_FORMAT, tarfile.GNU_FORMAT:
        yield layers.make_layer(*members, tar_format=tar_format).rstrip(b"\0") + bytes(2048)
    with (directory / "holes").open("wb") as file:
        for index in range(6):
            file.seek(index << 13)
            file.write(b"data")
    for flags in "-Hgnu", "-Hpax", "-Hpax --sparse-version=0.1", "-Hpax --sparse-version=0.0":
        command = ["tar", "-cS", "-b1", "--hole-detection=raw", *flags.split(), "holes"]
        yield subprocess.check_output(command, cwd=directory)


def fix_header_checksums(data):
    fixed_data = bytearray(data)
    for offset in range(0, len(data) - 511, 512):
        if data[offset + 257 : offset + 262] == b"ustar":
            checksum = (
                sum(data[offset : offset + 148])
                + 8 * ord(" ")
                + sum(data[offset + 156 : offset + 512])
            )
            fixed_data[offset + 148 : offset + 156] = b"%06o\0 " % checksum
    return bytes(fixed_data)


def fuzz_split(data):
    return split_and_verify(data) is not None


def generate_pack_seeds(directory):
    yield FIELD_SEPARATOR.join(git.create_pack_and_index(directory))


def fuzz_split_pack(data):
    """Split a tar with a git pack, padded because only a large pack is split at its entries."""
    pack, index = split_fields(data, 2)
    tar = make_tar({"p.idx": git.fix_checksum(index), "p.pack": pack + bytes(512 << 10)})
    return fuzz_split(tar)


def fuzz_members(data):
    """Check that every listed member can be queried. Only reading sparse data may fail later."""
    layer = try_parse(LayerTree, InMemoryFile(fix_header_checksums(data)))
    if layer is None:
        return False
    file_system = LayeredFileSystem([layer, layer])
    for member in layer.members:
        stat = get_node_stat(member)
        data_end = member.data_offset + member.size
        assert 0 <= member.start < member.data_offset <= data_end <= len(data)
        assert all(abs(value) <= 1 << 63 for value in (stat.uid, stat.gid, stat.mtime, stat.size))
        assert ".." not in member.path.split("/")
        file_system.resolve_path(member.path)
        try_parse(member.to_tar_info)
        with suppress(ValueError), member.open() or io.BytesIO() as file:
            file.read(1 << 16)
    return bool(list(file_system.walk_directories("/")))


HARNESSES = {
    "split": Harness(fuzz_split, generate_tar_seeds),
    "split-pack": Harness(fuzz_split_pack, generate_pack_seeds),
    "members": Harness(fuzz_members, generate_tar_seeds),
}
