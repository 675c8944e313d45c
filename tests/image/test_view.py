"""Tests that the merged view matches `docker export`."""

import io
import posixpath
import random
import signal
import tarfile

import pytest

from forgestore import ForgestoreError, NotFoundError
from tests.helpers.container_tools import run_command
from tests.helpers.images import make_image
from tests.image.layers import (
    make_directory,
    make_file,
    make_hard_link,
    make_header_without_data,
    make_layer,
    make_member,
    make_symlink,
)
from tests.storage.content.support import make_random_bytes

ADDED_BY_DOCKER = {".dockerenv", "dev", "etc", "proc", "sys"}
KIND_BY_TYPE_FLAG = {b"5": "folder", b"2": "link", b"3": "device", b"4": "device", b"6": "fifo"}
LONG_PATH = "/".join(["long" * 30] * 4)
LOWER_MEMBERS = [
    make_directory("d", 0o750, uid=7),
    make_file("d/a", b"a"),
    make_directory("d/s"),
    make_file("d/s/b", b"b"),
]
OPAQUE_MARKER = make_file("d/.wh..wh..opq")

LAYER_STACKS = {
    "whiteouts": [
        LOWER_MEMBERS,
        [make_directory("d"), make_file("d/.wh.a"), make_file("d/.wh.s"), make_file("d/.wh.never")],
    ],
    "opaque first": [LOWER_MEMBERS, [make_directory("d"), OPAQUE_MARKER, make_file("d/new")]],
    "opaque last": [
        LOWER_MEMBERS,
        [make_directory("d"), make_directory("d/s"), make_file("d/s/new"), OPAQUE_MARKER],
    ],
    "opaque root": [LOWER_MEMBERS, [make_file(".wh..wh..opq"), make_file("new")]],
    "removed and recreated": [
        LOWER_MEMBERS,
        [make_file(".wh.d")],
        [make_directory("d"), make_file("d/new")],
    ],
    "whiteout and then its file": [
        LOWER_MEMBERS,
        [make_directory("d"), make_file("d/.wh.a"), make_file("d/a", b"new")],
    ],
    "whiteout and then its directory": [
        LOWER_MEMBERS,
        [make_file(".wh.d"), make_directory("d"), make_file("d/new")],
    ],
    "a file over a directory and back": [
        LOWER_MEMBERS,
        [make_file("d", b"file")],
        [make_directory("d")],
    ],
    "one name of a hard link": [
        [make_file("a", b"data"), make_hard_link("b", "a")],
        [make_file(".wh.a")],
    ],
    "a hard link with another mode": [
        [make_file("a", b"x"), make_hard_link("b", "a", mode=0o4755, uid=5)]
    ],
    "below a lower link": [[*LOWER_MEMBERS, make_symlink("l", "d")], [make_file("l/new", b"new")]],
    "below a link of its layer": [
        [*LOWER_MEMBERS, make_symlink("l", "/d"), make_file("l/new", b"new")]
    ],
    "implied parents": [[make_file("x/y/z", b"z")]],
    "an implied parent over a real one": [LOWER_MEMBERS, [make_file("d/new")]],
    "devices": [
        [
            make_member("null", tarfile.CHRTYPE, devmajor=1, devminor=3),
            make_member("loop", tarfile.BLKTYPE, devmajor=7),
            make_member("pipe", tarfile.FIFOTYPE),
        ]
    ],
    "a device as a whiteout": [
        LOWER_MEMBERS,
        [make_directory("d"), make_member("d/a", tarfile.CHRTYPE)],
    ],
    "long and odd names": [
        [
            make_file(LONG_PATH, b"x"),
            make_symlink("l", LONG_PATH),
            make_file("./é \n", uid=3_000_000),
        ]
    ],
    "absolute names": [
        [make_file("/a", b"a"), make_file("x/../b", b"b"), make_hard_link("c", "/a")]
    ],
    "a large file and an empty layer": [[make_file("large", make_random_bytes(3_000_000))], []],
}


def create_view(store, layers):
    image = make_image(store.path.parent / "image.tar", layers)
    store.image_add(store.path.parent / "image.tar")
    return store.image_view(image)


def assert_view_matches_export(docker, store, layers):
    view = create_view(store, layers)
    view_entries = {
        entry.path: (
            entry.kind,
            entry.mode,
            entry.uid,
            entry.gid,
            view.read(entry.path) if entry.kind == "file" else entry.target,
        )
        for entry in view.walk()
    }
    docker.load_image(layers, ["localhost/viewed:1"])
    exported_entries = {}
    exported_tar = docker.export_filesystem("localhost/viewed:1")
    with tarfile.open(fileobj=io.BytesIO(exported_tar)) as archive:
        for tar_info in archive:
            member_type = KIND_BY_TYPE_FLAG.get(tar_info.type, "file")
            if member_type == "file":
                data = archive.extractfile(tar_info).read()
            else:
                data = tar_info.linkname or None
            if tar_info.name.split("/")[0] not in ADDED_BY_DOCKER:
                exported_entries[f"/{tar_info.name}"] = (
                    member_type,
                    tar_info.mode & 0o7777,
                    tar_info.uid,
                    tar_info.gid,
                    data,
                )
    assert view_entries == exported_entries


@pytest.mark.parametrize("case", LAYER_STACKS)
def test_view_matches_export(docker, store, case):
    assert_view_matches_export(
        docker, store, [make_layer(*members) for members in LAYER_STACKS[case]]
    )


@pytest.mark.parametrize("version", ["0.0", "0.1", "1.0"])
def test_sparse_file_is_read_with_holes(docker, store, tmp_path, version):
    """Check that the view matches `docker export` for a file in each PAX sparse format.

    Docker rejects the old GNU sparse format.
    """
    with (tmp_path / "sparse").open("wb") as sparse_file:
        for offset in range(10_000, 900_000, 100_000):
            sparse_file.seek(offset)
            sparse_file.write(b"data")
        sparse_file.truncate(1_000_000)
    data = run_command(
        "tar", "-cS", "--format=posix", f"--sparse-version={version}", "-C", tmp_path, "sparse"
    )
    assert len(data) < 500_000
    assert_view_matches_export(docker, store, [data])


def make_random_members(rng, parent):
    members = []
    files = []
    for name in rng.sample("abcd", rng.randint(2, 4)):
        path = posixpath.join(parent, name)
        member_type = rng.choice(
            ["file", "file", "directory", "directory", "directory", "link", "whiteout"]
        )
        if member_type == "directory" and path.count("/") < 3:
            members.append([make_directory(path, rng.choice([0o700, 0o755]), gid=rng.randrange(3))])
            members[-1] += make_random_members(rng, path)
        elif member_type == "link":
            members.append([make_symlink(path, rng.choice(["a", "../b", "/nowhere"]))])
        elif member_type == "whiteout":
            members.append([make_file(f"{parent}/.wh.{name}")])
        elif files:
            members.append([make_hard_link(path, files[0])])
        else:
            files.append(path)
            members.append([make_file(path, rng.randbytes(rng.randrange(700)))])
    if "/" in parent and rng.random() < 0.25:
        members.insert(rng.randint(0, len(members)), [make_file(f"{parent}/.wh..wh..opq")])
    return [tar_member for group in members for tar_member in group]


@pytest.mark.parametrize("seed", range(4))
def test_view_of_random_layers_matches_export(docker, store, seed):
    rng = random.Random(seed)
    layers = []
    for _ in range(4):
        trees = ([make_directory(root), *make_random_members(rng, root)] for root in "uvwxyz")
        tar_format = rng.choice([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
        layers.append(
            make_layer(
                *(tar_member for tree in trees for tar_member in tree), tar_format=tar_format
            )
        )
    assert_view_matches_export(docker, store, layers)


def test_symlinks_resolve_within_image(store):
    links = (
        make_symlink("up", "../../d"),
        make_symlink("d/top", "/d/s"),
        make_symlink("loop", "loop"),
        make_symlink("no", "/bin"),
    )
    view = create_view(store, [make_layer(*LOWER_MEMBERS), make_layer(make_directory("d"), *links)])
    assert view.read("/up/top/../a") == b"a"
    assert (view.stat("/up/a").layer, view.stat("/up", follow=False).layer) == (0, 1)
    for path in ("/loop", "/no", "/d/a/below"):
        assert view.stat(path) is None
    with pytest.raises(NotFoundError):
        view.read("/d")


@pytest.mark.parametrize(
    "data",
    [
        make_layer(make_hard_link("b", "d/a")),
        make_layer(make_file("a"), make_file("b"))[:512] + b"no header" * 100,
        make_layer(make_file("a", make_random_bytes(5000)))[:2048],
        b"no tar",
        make_header_without_data(tarfile.XHDTYPE, 1 << 60) + bytes(1024),
    ],
    ids=["a link to a lower layer", "a bad header", "truncated", "not a tar", "an invalid size"],
)
def test_invalid_layer_is_rejected(store, data):
    with pytest.raises(ForgestoreError, match="cannot be unpacked"):
        create_view(store, [make_layer(*LOWER_MEMBERS), data])


def test_negative_member_size_does_not_cause_infinite_loop(store):
    data = (
        make_layer(make_file("a"))[:512]
        + make_header_without_data(tarfile.REGTYPE, -512)
        + bytes(1024)
    )
    previous_handler = signal.signal(
        signal.SIGVTALRM, lambda *_: pytest.fail("building the view timed out")
    )
    signal.setitimer(signal.ITIMER_VIRTUAL, 5)
    try:
        with pytest.raises(ForgestoreError, match="cannot be unpacked"):
            create_view(store, [data])
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, previous_handler)
