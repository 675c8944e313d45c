"""Test that every kind of file, link and name survives a round trip."""

import os
import shutil
import stat
import subprocess

import pytest

from forgestore import ForgestoreError, verify_folder
from tests.helpers.common import make_task, run_git, snapshot_directory
from tests.task.support import assert_round_trips, checkout_tasks, create_symlinks

UNUSUAL_NAMES = {
    "punctuation": ["org@v1#2:x"],
    "spaces": [" two  words "],
    "chinese": ["任务"],
    "unicode normalization variants": ["caf\u00e9", "cafe\u0301"],
    "case variants": ["Readme", "README"],
    "line breaks": ["a\nb", "end\r", "a\u2028b"],
    "backslashes": ["a\\b", "a\\nb"],
    "not UTF-8": ["caf\udce9", "\udcff\udcfe"],
    "shell and JSON": ["-rf", "*", '"q"', "\\udce9"],
    "longest": ["n" * 255],
    "bytes adjacent to slash": ["a", "a-b", "a.b", "a0"],
}
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'a' * 64}\nsize 12\n"


@pytest.fixture
def umask(request):
    previous_umask = os.umask(request.param)
    yield
    os.umask(previous_umask)


@pytest.mark.parametrize("umask", [0o000, 0o022, 0o077, 0o027], indirect=True, ids=oct)
def test_only_exec_bit_is_preserved_under_any_umask(store, tmp_path, umask):
    modes = {"private": 0o600, "frozen": 0o444, "open": 0o666, "own": 0o700, "setuid": 0o4755}
    task = make_task(tmp_path / "task", dict.fromkeys(modes, b""))
    for name, mode in modes.items():
        (task / name).chmod(mode)
    (task / "empty/within").mkdir(0o700, parents=True)
    assert_round_trips(store, task)
    output_directory = checkout_tasks(store) / "task"
    actual_modes = {
        name: stat.S_IMODE((output_directory / name).stat().st_mode)
        for name in [*modes, "empty/within"]
    }
    assert actual_modes == {
        **dict.fromkeys(["private", "frozen", "open"], 0o644),
        **dict.fromkeys(["own", "setuid", "empty/within"], 0o755),
    }


@pytest.mark.parametrize(
    "target",
    ["Dockerfile", "../tests", "nowhere", "link", ".", "../../outside", "/no/where", "\udcff\n"],
    ids=ascii,
)
def test_symlink_is_preserved_and_not_followed(store, tmp_path, target):
    (tmp_path / "outside").write_text("not the task's")
    task = create_symlinks(make_task(tmp_path / "task"), {"environment/link": target})
    assert_round_trips(store, task)
    assert store.ls()[0].files == 5


def test_hard_links_become_separate_files(store, tmp_path):
    task = make_task(tmp_path / "task")
    (task / "twin").hardlink_to(task / "instruction.md")
    assert_round_trips(store, task)
    assert (checkout_tasks(store) / "task/twin").stat().st_nlink == 1


def test_gitignore_and_gitattributes_do_not_affect_stored_files(store, tmp_path):
    files = {
        ".gitignore": "*\n",
        ".gitattributes": "* text=auto eol=lf ident\n*.bin filter=lfs\n",
        ".gitmodules": '[submodule "a"]\n\tpath = environment/repo\n\turl = ../a\n',
        "environment/model.bin": LFS_POINTER,
        "environment/repo/dos.txt": "$Id$\r\nmixed\n\r",
        "environment/worktree/.git": "gitdir: ../repo/.git\n",
        "tests/__pycache__/a.pyc": b"\0",
    }
    task = make_task(tmp_path / "task", files)
    run_git(task / "environment/repo", "init", "--quiet")
    assert assert_round_trips(store, task).notes == []


@pytest.mark.parametrize("path", [".git/HEAD", ".git"])
def test_root_git_directory_is_excluded_with_note(store, tmp_path, path):
    expected = snapshot_directory(make_task(tmp_path / "task"))
    task = make_task(tmp_path / "task", {path: "the author's"})
    assert [note.path for note in store.add(task).notes] == [str(task / ".git")]
    assert snapshot_directory(checkout_tasks(store) / "task") == expected


@pytest.mark.parametrize("names", UNUSUAL_NAMES.values(), ids=UNUSUAL_NAMES)
def test_unusual_names_round_trip_as_id_directory_and_file(store, tmp_path, names):
    files = {f"tests/{name}/{name}": os.fsencode(name) for name in names}
    for name in names:
        make_task(tmp_path / "pool" / name, files)
    store.add(tmp_path / "pool")
    tasks = checkout_tasks(store)
    assert snapshot_directory(tasks) == snapshot_directory(tmp_path / "pool")
    assert sorted(task.task_id for task in store.ls()) == sorted(names)
    assert {path: store.cat(names[0], path) for path in files} == files
    assert verify_folder(tasks.parent).problems == []


def test_overwriting_checkout_does_not_modify_store(store, pool, tmp_path):
    store.add(pool)
    original_packs = snapshot_directory(store.path / "packs")
    for file in checkout_tasks(store).rglob("*.*"):
        with file.open("r+b") as stream:
            stream.write(b"corrupt")
    store.checkout("main", tmp_path / "again")
    assert snapshot_directory(tmp_path / "again/tasks") == snapshot_directory(pool)
    assert snapshot_directory(store.path / "packs") == original_packs


@pytest.fixture
def exfat_directory(tmp_path):
    """A mounted case-insensitive file system."""
    if os.geteuid() or not all(map(shutil.which, ["mkfs.exfat", "mount.exfat-fuse"])):
        pytest.skip("needs root, and the packages exfatprogs and exfat-fuse")
    image = tmp_path / "exfat.img"
    directory = tmp_path / "exfat"
    directory.mkdir()
    image.write_bytes(bytes(4 << 20))
    subprocess.run(["mkfs.exfat", image], check=True, capture_output=True)
    mount = subprocess.run(["mount", "-t", "exfat-fuse", "-o", "loop", image, directory])
    if mount.returncode:
        pytest.skip("needs a loop device and FUSE")
    yield directory
    subprocess.run(["umount", directory], check=True)


@pytest.mark.parametrize(
    ("ids", "paths", "colliding_paths"),
    [
        (["task"], ["Notes", "notes"], ["task/Notes", "task/notes"]),
        (["task"], ["Docs/a", "docs/b"], ["task/Docs", "task/docs"]),
        (["Twin", "twin"], [], ["Twin", "twin"]),
    ],
    ids=["files", "directories", "ids"],
)
def test_checkout_reports_both_names_on_case_collision(
    store, tmp_path, exfat_directory, ids, paths, colliding_paths
):
    store.add([make_task(tmp_path / name, dict.fromkeys(paths, "text")) for name in ids])
    with pytest.raises(ForgestoreError) as exc_info:
        store.checkout("main", exfat_directory / "out")
    assert not (exfat_directory / "out").exists()
    assert [path for path in colliding_paths if path in str(exc_info.value)] == colliding_paths


def test_checkout_leaves_no_temp_files_where_open_files_cannot_be_unlinked(
    store, pool, exfat_directory
):
    store.add(pool)
    store.checkout("main", exfat_directory / "out")
    assert os.listdir(exfat_directory) == ["out"]
