"""Build images from directories and extract them, independently of the code under test."""

import io
import json
import os
import re
import shutil
import tarfile
import zlib
from contextlib import suppress
from typing import NamedTuple

from forgestore import seal_target
from tests.helpers.common import make_tar
from tests.helpers.images import compute_digest, make_image
from tests.image.layers import make_layer
from tests.leaks.seal.repository_builder import RepositoryBuilder, commit_files, run_git

BASE_LAYER = make_tar({"etc/release": b"one\n"})
MARKERS = {kind: f"the-secret-{kind}-5f3a9c" for kind in ("code", "message", "name")}


class SampleProject:
    def __init__(self, directory):
        self.root = directory / "root"
        builder = RepositoryBuilder(self.root / "repo", directory / "up", MARKERS).create_history()
        builder.fetch_refspec("main:refs/heads/next")
        self.upstream = builder.upstream
        self.base = builder.base
        self.fix = builder.fix
        self.layer = make_layer(*read_members(self.root))

    def find_leaked_markers(self, *contents):
        """Return the solution markers and fix ids found in `contents` or in their zlib streams."""
        search_patterns = [
            *(search_pattern.encode() for search_pattern in (*MARKERS.values(), self.fix)),
            bytes.fromhex(self.fix),
        ]
        return {
            search_pattern
            for data in contents
            for decoded_data in _iter_decodings(data)
            for search_pattern in search_patterns
            if search_pattern in decoded_data
        }


class SavedImage(NamedTuple):
    id: str
    config: dict
    layers: list
    tags: list


def make_unrelated_repository(path):
    """Create a repository unrelated to the task, with a branch that sealing must preserve."""
    path.mkdir(parents=True)
    run_git(path, "init -qb main --template=")
    commit_files(path, "Start a tool", {"tool.sh": f"echo {path.name}\n"})
    run_git(path, "branch stable")
    return path


def read_members(directory, prefix="", **fields):
    """Return the contents of `directory` as tar members for a layer, preserving hard links."""
    members = []
    with tarfile.open(fileobj=io.BytesIO(), mode="w") as archive:
        for path in sorted(directory.rglob("*")):
            info = archive.gettarinfo(path, prefix + str(path.relative_to(directory)))
            info.mtime = int(info.mtime)
            info.uid = 0
            info.gid = 0
            info.uname = ""
            info.gname = ""
            for key, value in fields.items():
                setattr(info, key, value)
            members.append((info, path.read_bytes() if info.isreg() else b""))
    return [member for member in members if member[0].name != "case.json"]


def is_in_git_dir(name):
    return ".git" in name.split("/")


def read_headers(data):
    with tarfile.open(fileobj=io.BytesIO(data)) as archive:
        return {info.name: info for info in archive}


def read_images(path):
    with tarfile.open(path) as archive:
        images = []
        for entry in json.load(archive.extractfile("manifest.json")):
            names = entry["Config"], *entry["Layers"]
            config, *layers = (archive.extractfile(name).read() for name in names)
            images.append(
                SavedImage(compute_digest(config), json.loads(config), layers, entry["RepoTags"])
            )
            assert images[-1].config["rootfs"]["diff_ids"] == list(map(compute_digest, layers))
    return images


def seal_layers(directory, layers, mode="history", task=None, **settings):
    """Seal an image of `layers` and return it, asserting that a second seal changes nothing."""
    source, sealed_path, resealed_path = (
        directory / f"{name}.tar" for name in ("source", "once", "twice")
    )
    make_image(source, layers, ["app:1"], **{"WorkingDir": "/repo"} | settings)
    source_bytes = source.read_bytes()
    seal_target(source, mode=mode, task=task, output=sealed_path)
    seal_target(sealed_path, mode=mode, output=resealed_path)
    [image] = read_images(sealed_path)
    assert compute_digest(source.read_bytes()) == compute_digest(source_bytes)
    assert compute_digest(resealed_path.read_bytes()) == compute_digest(sealed_path.read_bytes())
    return image


def unpack_layers(layers, directory):
    """Extract `layers` in order into the new `directory`, applying whiteouts."""
    directory.mkdir()
    for data in layers:
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            regular_members = []
            for info in archive:
                parent, name = os.path.split(directory / info.name)
                if name == ".wh..wh..opq":
                    _remove_path(parent)
                elif name.startswith(".wh."):
                    _remove_path(f"{parent}/{name[4:]}")
                else:
                    regular_members.append(info)
                    if not info.isdir():
                        _remove_path(directory / info.name)
            archive.extractall(directory, regular_members, filter="fully_trusted")
    return directory


def _remove_path(path):
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _iter_decodings(data):
    yield data
    for match in re.finditer(rb"\x78[\x01\x5e\x9c\xda]", data):
        with suppress(zlib.error):
            yield zlib.decompressobj().decompress(data[match.start() : match.start() + 65536])
