"""Tests of tar member parsing, with tarfile and GNU tar as oracles."""

import io
import os
import random
import tarfile

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore.fs.overlay import LayerTree
from forgestore.fs.random_access import InMemoryFile
from forgestore.fs.tar.members import iter_members
from forgestore.leaks.seal.apply import tar
from tests.helpers.container_tools import run_command
from tests.image.layers import make_directory, make_file, make_hard_link, make_layer, make_symlink

NAMES = st.lists(st.text("ab é\n=\udcff", min_size=1, max_size=90), min_size=1, max_size=4).map(
    "/".join
)
FIELDS = st.fixed_dictionaries(
    {
        "mode": st.integers(0, 0o7777),
        "uid": st.integers(0, 2**32 - 1),
        "gid": st.sampled_from([0, 8**7 - 1, 8**7]),
        "mtime": st.integers(-(2**34), 2**34),
    }
)
MEMBERS = st.one_of(
    st.builds(
        lambda name, size, fields: make_file(name, b"d" * size, **fields),
        NAMES,
        st.integers(0, 1100),
        FIELDS,
    ),
    st.builds(lambda name, fields: make_directory(name, **fields), NAMES, FIELDS),
    st.builds(make_symlink, NAMES, NAMES),
    st.builds(make_hard_link, NAMES, NAMES),
)


@given(st.lists(MEMBERS, max_size=6), st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]))
def test_members_match_tarfile_input(expected_members, tar_format):
    data = make_layer(*expected_members, tar_format=tar_format)
    parsed_members = list(iter_members(InMemoryFile(data), require_end_marker=True))
    for member, (tar_info, content) in zip(parsed_members, expected_members, strict=True):
        assert (member.name.rstrip("/"), member.link_target) == (tar_info.name, tar_info.linkname)
        expected_stat = tar_info.mode, tar_info.uid, tar_info.gid, tar_info.mtime, tar_info.size
        assert member.stat()[1:6] == expected_stat
        assert (member.open() or io.BytesIO()).read() == content
    start_offsets = [member.start for member in parsed_members[1:]]
    assert start_offsets == [member.end for member in parsed_members[:-1]]
    end_offsets = [member.end for member in parsed_members]
    for length in end_offsets + [member.start + 300 for member in parsed_members]:
        with pytest.raises(ValueError):
            list(iter_members(InMemoryFile(data[:length]), require_end_marker=True))


def write_sparse_file(path, rng):
    with path.open("wb") as sparse_file:
        for _ in range(rng.choice([0, 1, 5, 30])):
            sparse_file.seek(rng.randrange(1, 4) * 8192, os.SEEK_CUR)
            sparse_file.write(rng.randbytes(rng.randrange(1, 5000)))
        sparse_file.truncate(sparse_file.tell() + rng.choice([0, 20_000]))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("variant", ["gnu", "oldgnu", "posix 0.0", "posix 0.1", "posix 1.0"])
def test_members_match_gnu_tar_input(tmp_path, variant, seed):
    rng = random.Random(seed)
    root = tmp_path / "root"
    root.mkdir()
    for index in range(6):
        path = root / f"a{index}{'é' * rng.choice([0, 49, 110])}"
        write_sparse_file(path, rng)
        os.utime(path, (0, rng.choice([-5, 1, 2**33 + 5])))
        os.link(path, root / f"b{index}")
    tar_format, *versions = variant.split()
    options = [f"--format={tar_format}", *(f"--sparse-version={version}" for version in versions)]
    data = run_command("tar", "-cS", *options, "--sort=name", "--owner=x:3000000", "-C", root, ".")
    layer_tree = LayerTree(InMemoryFile(data), is_standalone=True)
    assert sorted(layer_tree.root.children) == sorted(os.listdir(root))
    for name, member in layer_tree.root.children.items():
        stat = member.stat()
        expected_stat = (root / name).stat()
        assert stat.uid == 3_000_000
        assert stat.size == expected_stat.st_size
        assert stat.mtime == expected_stat.st_mtime
        assert member.open().read() == (root / name).read_bytes()

    link_targets = {
        member for name, member in layer_tree.root.children.items() if name.startswith("a")
    }
    (tmp_path / "x").mkdir()
    filtered_tar = b"".join([*tar.remove_members(layer_tree, link_targets), tar.END_OF_ARCHIVE])
    run_command("tar", "-x", "--no-same-owner", "-C", tmp_path / "x", input=filtered_tar)
    extracted_files = {path.name: path.read_bytes() for path in (tmp_path / "x").iterdir()}
    assert extracted_files == {path.name: path.read_bytes() for path in root.glob("b*")}


def test_ustar_name_joins_prefix_and_name_fields():
    name = f"{'p' * 150}/{'n' * 99}"
    data = make_layer(make_file(name), tar_format=tarfile.USTAR_FORMAT)
    [member] = iter_members(InMemoryFile(data), require_end_marker=True)
    assert member.name == name
