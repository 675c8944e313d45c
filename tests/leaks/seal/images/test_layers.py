"""Test which members of an image's layers sealing removes and which it preserves."""

import json
import os
import shutil

import pytest

from forgestore import seal_target
from tests.helpers.common import make_tar, run_cli, run_cli_json, snapshot_directory
from tests.helpers.container_tools import run_command
from tests.helpers.images import (
    compute_digest,
    make_docker_archive_files,
    make_image,
    make_image_config,
)
from tests.image.archive_formats import compress_gzip, make_oci_files, write_directory, write_parts
from tests.image.layers import make_directory, make_file, make_hard_link, make_layer, make_symlink
from tests.leaks.seal.images.support import (
    BASE_LAYER,
    is_in_git_dir,
    make_unrelated_repository,
    read_headers,
    read_images,
    read_members,
    seal_layers,
    unpack_layers,
)
from tests.leaks.seal.repository_builder import FSCK_COMMAND, run_git

XATTRS = {"SCHILY.xattr.user.note": "kept", "SCHILY.xattr.user.raw": "\udcff\x00\x01"}


def assert_sealed(project, image, output_directory, repo="repo"):
    assert project.find_leaked_markers(*image.layers) == set()
    unpack_layers(image.layers, output_directory)
    assert run_git(output_directory / repo, "rev-parse HEAD") == project.base
    assert run_git(output_directory / repo, FSCK_COMMAND) == ""
    assert run_git(output_directory / repo, "status --porcelain") == ""
    return output_directory


def test_stripped_layers_are_identical_in_every_mode(project, tmp_path):
    history_image, squashed_image, removed_image = (
        seal_layers(tmp_path, [BASE_LAYER, project.layer], mode)
        for mode in ("history", "squash", "remove")
    )
    assert history_image.layers[:-1] == squashed_image.layers[:-1] == removed_image.layers
    assert history_image.layers[-1] != squashed_image.layers[-1]
    squashed_repo = unpack_layers(squashed_image.layers, tmp_path / "x") / "repo"
    assert run_git(squashed_repo, "rev-list --count HEAD") == "1"
    expected_layer = make_layer(
        *(member for member in read_members(project.root) if not is_in_git_dir(member[0].name))
    )
    assert removed_image.layers[1].rstrip(b"\0") == expected_layer.rstrip(b"\0")


HIDING_LAYERS = {
    "deleted": [make_file("src/.wh..git")],
    "deleted with its checkout": [make_file(".wh.src")],
    "opaque whiteout": [make_directory("src"), make_file("src/.wh..wh..opq")],
    "replaced by a link to the new path": [make_symlink("src", "repo")],
    "replaced by a file": [make_file("src/.git", b"nothing")],
}


@pytest.mark.parametrize("name", HIDING_LAYERS)
def test_git_directory_hidden_by_later_layer_is_stripped(project, tmp_path, name):
    lower_layer = make_layer(*read_members(project.root / "repo", "src/"))
    image = seal_layers(tmp_path, [lower_layer, make_layer(*HIDING_LAYERS[name]), project.layer])
    assert_sealed(project, image, tmp_path / "x")
    assert list(filter(is_in_git_dir, read_headers(image.layers[0]))) == []


def test_deleted_git_directory_is_stripped_without_other_repository(project, tmp_path):
    deletion_layer = make_layer(make_directory("repo"), make_file("repo/.wh..git"))
    image = seal_layers(tmp_path, [project.layer, deletion_layer])
    assert project.find_leaked_markers(*image.layers) == set()
    assert image.layers[1:] == [deletion_layer]


def test_deleted_copy_is_stripped_under_unrelated_repository(project, tmp_path):
    copy_layer = make_layer(*read_members(project.root / "repo", "build/"))
    unrelated_layer = make_layer(
        *read_members(make_unrelated_repository(tmp_path / "tool"), "build/")
    )
    image = seal_layers(
        tmp_path, [copy_layer, make_layer(make_file(".wh.build")), unrelated_layer, project.layer]
    )
    assert_sealed(project, image, tmp_path / "x")
    assert image.layers[2] == unrelated_layer


def test_image_config_is_preserved(project, tmp_path):
    files = make_docker_archive_files([project.layer], WorkingDir="/repo", User="dev", Env=["A=é"])
    [name] = [name for name in files if name.endswith(".json") and name != "manifest.json"]
    config = json.loads(files.pop(name))
    config |= {"created": "2020-01-01T00:00:00Z", "history": [{"created_by": "a"}], "x": [1.5]}
    data = json.dumps(config).encode()
    new_name = f"{compute_digest(data)[7:]}.json"
    files |= {
        new_name: data,
        "manifest.json": files["manifest.json"].replace(*map(str.encode, (name, new_name))),
    }
    (tmp_path / "a.tar").write_bytes(make_tar(files))
    seal_target(tmp_path / "a.tar", output=tmp_path / "b.tar")
    [image] = read_images(tmp_path / "b.tar")
    config["history"].append({"created": config["created"], "created_by": "forgestore seal"})
    assert image.config | {"rootfs": None} == config | {"rootfs": None}


def test_owners_modes_and_xattrs_are_preserved(project, tmp_path):
    owner_fields = {
        "uid": 3_000_000,
        "gid": 50,
        "uname": "dev",
        "gname": "staff",
        "pax_headers": XATTRS,
    }
    opaque_fields = owner_fields | {
        "pax_headers": XATTRS | {"SCHILY.xattr.trusted.overlay.opaque": "y"}
    }
    parents = (
        make_directory("home", 0o751, **opaque_fields),
        make_directory("home/dev", 0o2770, **owner_fields),
    )
    source = make_layer(*parents, *read_members(project.root, "home/dev/", **owner_fields))
    image = seal_layers(tmp_path, [source], WorkingDir="/home/dev/repo")
    old_headers = read_headers(source)
    new_headers = read_headers(image.layers[-1])

    def get_attributes(info):
        xattrs = {key: value for key, value in info.pax_headers.items() if "xattr.user" in key}
        return info.mode, info.uid, info.gid, info.uname, info.gname, xattrs

    assert list(new_headers)[:4] == ["home", "home/dev", "home/dev/repo", "home/dev/repo/.git"]
    for name in new_headers.keys() & old_headers.keys():
        assert get_attributes(new_headers[name]) == get_attributes(old_headers[name]), name
    assert {(info.uid, info.gid) for info in new_headers.values()} == {(3_000_000, 50)}
    assert b"overlay.opaque" not in image.layers[-1]


def test_hard_links_into_and_out_of_git_directory_are_preserved(project, tmp_path):
    source = make_layer(
        make_file("first", b"out"),
        *read_members(project.root),
        make_hard_link("repo/.git/linked", "first"),
        make_hard_link("second", "repo/.git/linked"),
        make_file("repo/.git/inner", b"in", mode=0o751, uid=7, pax_headers=XATTRS),
        make_hard_link("x" * 120, "repo/.git/inner", mode=0o751, uid=7),
        make_hard_link("third", "repo/.git/inner", mode=0o751, uid=7),
    )
    image = seal_layers(tmp_path, [source])
    output_directory = assert_sealed(project, image, tmp_path / "x")
    for first_name, second_name, data in ("first", "second", b"out"), ("x" * 120, "third", b"in"):
        assert (output_directory / first_name).samefile(output_directory / second_name)
        assert (output_directory / first_name).read_bytes() == data
    link_target = read_headers(image.layers[0])["x" * 120]
    assert (link_target.mode, link_target.uid) == (0o751, 7)
    assert XATTRS.items() <= link_target.pax_headers.items()


def test_unrelated_repositories_are_unchanged(project, root, tmp_path):
    for name in "root/.pyenv", "opt/nvm":
        make_unrelated_repository(tmp_path / "others" / name)
    run_git(tmp_path / "others", "clone -q --bare opt/nvm root/.cache/git/db")
    unrelated_layer = make_layer(*read_members(tmp_path / "others"))
    update_layer = make_layer(make_file("opt/nvm/.git/refs/heads/.wh.stable"))
    make_unrelated_repository(root / "usr/src/lib")
    image = seal_layers(
        tmp_path, [unrelated_layer, update_layer, make_layer(*read_members(root))], "squash"
    )
    assert image.layers[:2] == [unrelated_layer, update_layer]
    output_directory = unpack_layers(image.layers, tmp_path / "x")
    assert snapshot_directory(output_directory / "usr") == snapshot_directory(root / "usr")


COPY_COMMANDS = {
    "a mirror": "clone -q --mirror . ../srv/mirror",
    "a hidden mirror": "clone -q --mirror --no-local . ../root/.forge-sealed-git",
    "a second clone": "clone -q -b next . ../tmp/second",
    "a clone with alternates": "clone -q --shared -b next . ../tmp/second",
    "a linked worktree": "worktree add -q ../review next",
}


@pytest.mark.parametrize("copy", COPY_COMMANDS)
def test_copy_of_repository_is_removed(project, root, tmp_path, copy):
    run_git(root / "repo", COPY_COMMANDS[copy])
    image = seal_layers(
        tmp_path, [make_layer(*read_members(root, f"{root}/"[1:]))], WorkingDir=f"{root}/repo"
    )
    shutil.rmtree(root)
    assert_sealed(project, image, tmp_path / "x", f"{root}/repo"[1:])


def test_moved_git_directory_is_removed(project, root, tmp_path):
    (root / "root").mkdir()
    (root / "repo/.git").rename(root / "root/.forge-sealed-git")
    move_layer = make_layer(make_file("repo/.wh..git"), *read_members(root / "root", "root/"))
    image = seal_layers(tmp_path, [project.layer, move_layer])
    assert project.find_leaked_markers(*image.layers) == set()
    assert os.listdir(unpack_layers(image.layers, tmp_path / "x") / "repo/src") == ["calc.py"]


@pytest.mark.parametrize(
    ("workdir", "commit_count"),
    [("", 1), ("/", 1), ("/work", 1), ("/repo/", 1), ("/repo/src", 1), ("/etc", 3), ("/none", 3)],
)
def test_mode_applies_to_checkouts_in_or_enclosing_workdir(
    project, tmp_path, workdir, commit_count
):
    layers = [BASE_LAYER, project.layer, make_layer(make_symlink("work", "/repo"))]
    image = seal_layers(tmp_path, layers, "squash", WorkingDir=workdir)
    assert project.find_leaked_markers(*image.layers) == set()
    repo = unpack_layers(image.layers, tmp_path / "x") / "repo"
    assert run_git(repo, "rev-list --count HEAD") == str(commit_count)


def test_every_source_format_produces_same_layers(project, tmp_path):
    layers = [BASE_LAYER, project.layer, BASE_LAYER]
    uncompressed_tar = make_tar(make_docker_archive_files(layers))
    write_directory(tmp_path, {"a.tar": uncompressed_tar, "a.tgz": compress_gzip(uncompressed_tar)})
    (tmp_path / "oci.tar").write_bytes(make_tar(make_oci_files(compress_gzip, layers)))
    write_directory(tmp_path / "oci", make_oci_files(compress_gzip, layers))
    write_parts(tmp_path, compress_gzip(uncompressed_tar), 3)
    ids = set()
    for name in "a.tar", "a.tgz", "oci.tar", "oci", "image.tar.part00":
        [reported_image] = seal_target(tmp_path / name, output=tmp_path / "out.tar").images
        [image] = read_images(tmp_path / "out.tar")
        assert reported_image.id == image.id
        assert reported_image.source_id == compute_digest(make_image_config(layers))
        ids.add(image.id)
    assert len(ids) == 1 and project.find_leaked_markers(*image.layers) == set()


def test_multiple_images_keep_their_tags(project, tmp_path):
    layers_by_tag = {
        "a:1": [BASE_LAYER, project.layer],
        "b:1": [project.layer, BASE_LAYER],
        "c:1": [BASE_LAYER],
    }
    archives = [make_docker_archive_files(layers, [tag]) for tag, layers in layers_by_tag.items()]
    manifest = json.dumps([json.loads(files["manifest.json"])[0] for files in archives]).encode()
    files = archives[0] | archives[1] | archives[2] | {"manifest.json": manifest}
    (tmp_path / "all.tar").write_bytes(make_tar(files))
    seal_target(tmp_path / "all.tar", output=tmp_path / "out.tar")
    images = {
        image.tags[0].rpartition("/")[2]: image for image in read_images(tmp_path / "out.tar")
    }
    assert images["a:1"].layers[1] == images["b:1"].layers[0]
    assert images["c:1"].id == compute_digest(make_image_config([BASE_LAYER]))
    assert project.find_leaked_markers((tmp_path / "out.tar").read_bytes()) == set()
    assert "-o" in run_cli("seal", tmp_path / "all.tar", "--tag", "x:1", status=2).stderr


@pytest.mark.parametrize(
    "corrupted_bytes",
    [b"one\n", b"def times_7", b"etc/release", b"ref: refs/heads", b"DIRC", b"repo/.git/HEAD"],
)
def test_corrupt_layer_exits_3_and_writes_nothing(project, tmp_path, corrupted_bytes):
    source = tmp_path / "a.tar"
    make_image(source, [BASE_LAYER, project.layer])
    source.write_bytes(source.read_bytes().replace(corrupted_bytes, b"X" + corrupted_bytes[1:], 1))
    run_cli("seal", source, "-o", tmp_path / "out.tar", status=3)
    assert os.listdir(tmp_path) == ["a.tar"]


def test_output_is_deterministic_across_processes(project, tmp_path):
    make_image(tmp_path / "a.tar", [BASE_LAYER, project.layer], ["app:1"])
    for seed, umask in ("1", 0o022), ("2", 0o077):
        options = {"cwd": tmp_path, "umask": umask, "env": os.environ | {"PYTHONHASHSEED": seed}}
        report = run_cli_json("seal", "a.tar", "--mode", "squash", "-o", f"{seed}.tgz", **options)
    digests = [compute_digest((tmp_path / name).read_bytes()) for name in ("1.tgz", "2.tgz")]
    assert digests[0] == digests[1]
    actions = [(repository["path"], repository["action"]) for repository in report["repositories"]]
    assert actions == [("/repo", "squash")]


@pytest.mark.parametrize("name", ["tree.tar", "tree.tar.gz"])
def test_gnu_tar_of_checkout_is_sealed(project, tmp_path, name):
    run_command("tar", "-caf", tmp_path / name, "-C", project.root / "repo", ".")
    for source, output in (name, f"once-{name}"), (f"once-{name}", f"twice-{name}"):
        seal_target(tmp_path / source, output=tmp_path / output)
    assert (tmp_path / source).read_bytes() == (tmp_path / output).read_bytes()
    (tmp_path / "x").mkdir()
    run_command("tar", "-xf", tmp_path / output, "-C", tmp_path / "x")
    assert run_git(tmp_path / "x", "log --all --format=%s").split("\n")[0] == "Add tests"
    assert run_git(tmp_path / "x", FSCK_COMMAND) == ""
    assert run_git(tmp_path / "x", "status --porcelain") == ""


@pytest.mark.parametrize(
    ("arguments", "status", "expected_text"),
    [
        ("a.tar", 2, "-o FILE"),
        ("a.tar --in-place", 2, "-o FILE"),
        ("a.tar -o ./a.tar", 2, "overwritten"),
        ("a.tar --tag Bad::", 2, "not a valid image tag"),
        ("a.tar --tag App:1 -o b.tar", 2, "not a valid image tag"),
        ("tree.tar --tag a:1", 2, "not an image"),
        ("container:x -o b.tar", 2, "--in-place"),
        ("absent.tar -o b.tar", 1, "does not exist"),
        ("truncated.tar -o b.tar", 1, "is truncated or corrupt"),
        ("a.tar -o no/b.tar", 1, "directory no does not exist"),
        ("a.tar --task . -o b.tar", 1, "task.toml"),
        ("a.tar --tag a:1", 1, "DOCKER_HOST"),
    ],
)
def test_invalid_arguments_produce_actionable_error(
    project, tmp_path, arguments, status, expected_text
):
    make_image(tmp_path / "a.tar", [BASE_LAYER])
    write_directory(tmp_path, {"tree.tar": BASE_LAYER, "truncated.tar": project.layer[:5120]})
    initial_snapshot = snapshot_directory(tmp_path)
    assert expected_text in run_cli("seal", *arguments.split(), cwd=tmp_path, status=status).stderr
    assert snapshot_directory(tmp_path) == initial_snapshot
