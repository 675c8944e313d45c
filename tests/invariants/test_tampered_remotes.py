"""Tests that tampered data from a remote is rejected without writing any output."""

import re
from contextlib import suppress

import pytest

from forgestore import DamageError, ForgestoreError, Store, checkout_from
from forgestore.base.digest import format_digest, sha256
from tests.helpers.common import make_tar, make_task, run_cli, snapshot_directory
from tests.invariants.malformed_remotes import RemoteBuilder
from tests.invariants.task_factory import make_random_bytes, snapshot_checkout

ORIGINAL_FILE = make_tar({"a": make_random_bytes("a", 20_000)})
ZERO_DIGEST = "sha256:" + "0" * 64
TAMPER_CASES = {}


def register_tamper_case(function):
    TAMPER_CASES[function.__name__] = function
    return function


def get_outside_directory(remote):
    """Return a sibling directory of the checkout, in which nothing may be written."""
    return remote.path.parent / "area/outside"


def make_trailer_editor(trailer):
    """Return a function that replaces the value of `trailer` with an all-zero digest."""
    return lambda data: re.sub(trailer + rb": \S+", trailer + b": " + ZERO_DIGEST.encode(), data)


def put_tampered_recipe(remote):
    return remote.put_recipe(ORIGINAL_FILE, remote.put_object(bytes(len(ORIGINAL_FILE))))


for name in ["../x", "../../outside/x", "a/b", "..", ".", "", ".git", "a\0b", "x" * 256]:
    TAMPER_CASES[f"id {name[:20]!r}"] = lambda remote, name=name: remote.task_overrides.update(
        task_id=name
    )
for path in [b"../x", b"../../../../outside/x", b"..", b"./x", b"", b".git", b"a\0b", b"no/parent"]:
    TAMPER_CASES[f"path {path!r}"] = lambda remote, path=path: remote.add_file(path, b"x")
for name in ["../x", "../heads/main", "main", "a\nb", "a b", "", "x.lock"]:
    TAMPER_CASES[f"bench {name!r}"] = lambda remote, name=name: vars(remote).update(
        ref_name=name, tag_name=name.replace("\n", "") or "v1"
    )
for field in [
    {"main": "../x"},
    {"main": "0" * 40},
    {"main": None},
    {"number": 7},
    {"tags": {"v1": "../x"}},
    {"history": []},
    {"history": [{"name": "../x", "size": 1, "main": "0" * 40, "tags": []}]},
]:
    TAMPER_CASES[f"head {str(field)[:30]}"] = lambda remote, field=field: (
        remote.head_overrides.update(field)
    )


@register_tamper_case
def set_absolute_task_id(remote):
    remote.task_overrides["task_id"] = str(get_outside_directory(remote) / "x")


@register_tamper_case
def add_absolute_path(remote):
    remote.add_file(bytes(get_outside_directory(remote) / "x"), b"x")


@register_tamper_case
def add_path_through_symlink(remote):
    remote.add_entry(b"link", "link", target=bytes(get_outside_directory(remote)))
    remote.add_file(b"link/x", b"x")


@register_tamper_case
def add_path_through_symlink_listed_as_directory(remote):
    add_path_through_symlink(remote)
    remote.add_entry(b"link", "folder")


@register_tamper_case
def add_path_through_directory_with_target(remote):
    remote.add_entry(b"link", "folder", target=bytes(get_outside_directory(remote)))
    remote.add_file(b"link/x", b"x")


@register_tamper_case
def add_file_with_target(remote):
    remote.add_entry(b"x", "file", 1, remote.put_object(b"x"), b"elsewhere")


@register_tamper_case
def add_root_git_directory(remote):
    remote.add_entry(b".git", "folder")
    remote.add_file(b".git/config", b"[core]\n")


@register_tamper_case
def understate_file_size(remote):
    remote.add_entry(b"x", "file", 1, remote.put_object(b"four"))


@register_tamper_case
def overstate_file_size(remote):
    remote.add_entry(b"x", "file", 1 << 60, remote.put_object(b"four"))


@register_tamper_case
def add_missing_file(remote):
    remote.add_entry(b"x", "file", 4, sha256(b"four"))


@register_tamper_case
def add_object_with_wrong_key(remote):
    remote.packer.add_object(sha256(b"true"), b"fake", is_metadata=False)
    remote.add_entry(b"x", "file", 4, sha256(b"true"))


@register_tamper_case
def add_recipe_with_wrong_content(remote):
    put_tampered_recipe(remote)
    remote.add_entry(b"x", "file", len(ORIGINAL_FILE), sha256(ORIGINAL_FILE))


@register_tamper_case
def add_recipe_with_wrong_size(remote):
    remote.put_recipe(ORIGINAL_FILE, remote.put_object(ORIGINAL_FILE[:5]), size=5)
    remote.add_entry(b"x", "file", 5, sha256(ORIGINAL_FILE))


@register_tamper_case
def add_recipe_with_invalid_segment(remote):
    remote.put_recipe(
        ORIGINAL_FILE, remote.put_object(b"x"), segments=[remote.put_object(b"garbage")]
    )
    remote.add_entry(b"x", "file", len(ORIGINAL_FILE), sha256(ORIGINAL_FILE))


@register_tamper_case
def add_recipe_as_raw_object(remote):
    remote.add_entry(b"x", "file", 1, put_tampered_recipe(remote))


@register_tamper_case
def add_recipe_as_part(remote):
    remote.put_recipe(b"x", put_tampered_recipe(remote))
    remote.add_entry(b"x", "file", 1, sha256(b"x"))


@register_tamper_case
def add_recipe_as_listing(remote):
    remote.task_overrides["listing"] = format_digest(put_tampered_recipe(remote))


@register_tamper_case
def add_frame_declaring_terabyte(remote):
    frame = b"\x28\xb5\x2f\xfd\xe0" + (1 << 40).to_bytes(8, "little") + b"\x01\0\0"
    remote.packer.add_frame(frame, [sha256(b"true")], is_metadata=False)
    remote.add_entry(b"x", "file", 4, sha256(b"true"))


@register_tamper_case
def add_mismatched_checksums(remote):
    remote.add_file(b"SHA256SUMS", b"0" * 64 + b"  instruction.md\n")


@register_tamper_case
def set_wrong_task_digest(remote):
    remote.task_overrides["digest"] = ZERO_DIGEST


@register_tamper_case
def set_malformed_listing(remote):
    remote.task_overrides["listing"] = format_digest(remote.put_object(b"garbage"))


@register_tamper_case
def set_malformed_listing_digest(remote):
    remote.task_overrides["listing"] = "../x"


@register_tamper_case
def set_mismatched_tag_name(remote):
    remote.tag_name = "v0"


@register_tamper_case
def set_wrong_revision_root(remote):
    remote.edit_commit = make_trailer_editor(b"Root")


@register_tamper_case
def set_wrong_tag_root(remote):
    remote.edit_tag = make_trailer_editor(b"Root")


@register_tamper_case
def set_wrong_bench_digest(remote):
    remote.edit_tag = make_trailer_editor(b"Digest")


@pytest.fixture
def remote(tmp_path):
    builder = RemoteBuilder(tmp_path / "remote")
    get_outside_directory(builder).mkdir(parents=True)
    return builder


def test_untampered_remote_is_accepted(tmp_path, remote, store):
    remote.add_file(b"x", b"true")
    remote.write_remote()
    store.pull(remote.path, everything=True)
    assert snapshot_checkout(store, tmp_path / "out", "v1")["alpha/x"] == ("file", b"true")


@pytest.mark.parametrize("name", TAMPER_CASES)
def test_checkout_rejects_tampered_remote_and_writes_nothing(tmp_path, remote, name):
    TAMPER_CASES[name](remote)
    remote.write_remote()
    try:
        with pytest.raises(DamageError):
            checkout_from(remote.path, "v1", tmp_path / "area/out")
    finally:
        assert snapshot_directory(get_outside_directory(remote)) == {}
    assert snapshot_directory(tmp_path / "area") == {"outside": ("folder", None)}


@pytest.mark.parametrize("name", TAMPER_CASES)
def test_full_pull_rejects_tampered_remote_and_updates_no_ref(remote, store, name):
    TAMPER_CASES[name](remote)
    remote.write_remote()
    with pytest.raises(DamageError):
        store.pull(remote.path, everything=True)
    assert (store.log(), store.benches(), store.verify().problems) == ([], [], [])


@pytest.mark.parametrize(
    "name", [name for name in TAMPER_CASES if name.startswith(("add_recipe", "add_object"))]
)
def test_add_succeeds_after_rejecting_tampered_object(tmp_path, remote, store, name):
    TAMPER_CASES[name](remote)
    remote.write_remote()
    with suppress(DamageError):
        store.pull(remote.path, everything=True)
    make_task(tmp_path / "pool/true", {"environment/tree.tar": ORIGINAL_FILE, "tests/x": b"true"})
    store.add(tmp_path / "pool")
    assert snapshot_checkout(store, tmp_path / "out") == snapshot_directory(tmp_path / "pool")


@pytest.mark.parametrize(
    "name", ["add_absolute_path", "bench 'a\\nb'", "add_recipe_with_wrong_content"]
)
def test_cli_exits_3_on_tampered_remote(tmp_path, remote, name):
    TAMPER_CASES[name](remote)
    remote.write_remote()
    result = run_cli("checkout", "v1", tmp_path / "out", "--from", remote.path, status=3)
    assert "corrupt" in result.stderr


def test_clone_rejects_newer_format_with_upgrade_hint(tmp_path, remote):
    remote.head_overrides.update(format=2, main=["of", "another", "shape"])
    remote.write_remote()
    with pytest.raises(ForgestoreError, match="format 2") as exc_info:
        Store.clone(remote.path, tmp_path / "clone")
    assert "upgrade" in exc_info.value.hint
    assert not (tmp_path / "clone").exists()


@pytest.mark.parametrize("subdirectory", ["packs", "history", "heads"])
def test_push_does_not_follow_symlink_in_remote(remote, store, pool, subdirectory):
    remote.path.mkdir()
    (remote.path / subdirectory).symlink_to(get_outside_directory(remote))
    store.add(pool)
    with pytest.raises(DamageError, match="is a symlink"):
        store.push(remote.path)
    assert snapshot_directory(get_outside_directory(remote)) == {}
