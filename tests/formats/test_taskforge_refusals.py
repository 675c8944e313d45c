"""Test that an import reports missing, corrupt and unsafe input, and stores nothing."""

import gzip
import json
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import DamageError
from forgestore.formats.taskforge import manifest
from tests.formats.taskforge import (
    MANIFEST,
    SUMS,
    assert_import_rejected,
    make_hub_snapshot,
    split_file,
    write_checksums,
)
from tests.helpers.common import make_tar, make_task, run_cli
from tests.helpers.images import make_docker_archive_files

TREE_PATH = "environment/tree.tar"
LFS_POINTER = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'1' * 64}\nsize 99\n"


@pytest.mark.parametrize("has_checksums", [True, False])
def test_pack_without_images_is_rejected(store, pool_builder, has_checksums):
    pool_builder.add_task()
    pack = pool_builder.build_pack()
    (pack / "images/env.tar.gz").unlink()
    if not has_checksums:
        (pack / SUMS).unlink()
    assert "images/env.tar.gz: is missing (affects a)" in assert_import_rejected(store, pack)


def test_uncovered_tree_archive_is_rejected(store, pool_builder):
    write_checksums(pool_builder.add_task(), exclude=[TREE_PATH])
    assert f"{TREE_PATH}: is not covered" in pool_builder.assert_rejected(
        store, error_type=DamageError
    )
    write_checksums(pack := pool_builder.build_pack(), exclude=[f"tasks/a/task/{TREE_PATH}"])
    message = assert_import_rejected(store, pack, error_type=DamageError)
    assert f"{TREE_PATH}: is not covered" in message
    (pack / "tasks/a/task" / SUMS).unlink()
    write_checksums(pack, exclude=[f"tasks/a/task/{TREE_PATH}"])
    message = assert_import_rejected(store, pack, error_type=DamageError)
    assert f"{TREE_PATH}: is not covered" in message
    write_checksums(pack)
    assert store.import_task_forge(pack).added == 1


@pytest.mark.parametrize("name", ["images/env.tar.gz", "tasks/a/image.json"])
def test_pack_image_files_must_be_covered_and_match(store, pool_builder, name):
    pool_builder.add_task()
    write_checksums(pack := pool_builder.build_pack(), exclude=[name])
    assert f"{name}: is not covered" in assert_import_rejected(store, pack, error_type=DamageError)
    write_checksums(pack)
    (pack / name).write_bytes((pack / name).read_bytes() + b" ")
    assert f"{name}: does not match" in assert_import_rejected(store, pack, error_type=DamageError)


def test_pool_checksums_detect_package_with_regenerated_checksums(store, pool_builder):
    package = pool_builder.add_task()
    write_checksums(pool_builder.tasks)
    (package / "instruction.md").write_text("Another.\n")
    assert "does not match ./instruction.md" in pool_builder.assert_rejected(
        store, error_type=DamageError
    )
    write_checksums(package)
    message = pool_builder.assert_rejected(store, error_type=DamageError)
    assert "instruction.md: does not match the pool's" in message


def test_manifest_mismatch_is_rejected_and_readme_mismatch_is_noted(store, pool_builder):
    pool_builder.add_task()
    (pool_builder.tasks / "README.md").write_text("Ours.\n")
    write_checksums(pool_builder.tasks, exclude=[MANIFEST])
    assert f"does not cover {MANIFEST}" in pool_builder.assert_rejected(store)
    write_checksums(pool_builder.tasks)
    (pool_builder.tasks / "README.md").write_text("Theirs.\n")
    assert [note.reason for note in pool_builder.import_into(store).notes] == [
        f"differs from {SUMS}"
    ]
    pool_builder.add_task(shape="other")
    assert f"{MANIFEST}: does not match" in pool_builder.assert_rejected(store, skip_invalid=True)


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize("missing_part", ["part00", "part01", "part02"])
def test_missing_tarball_part_is_rejected(store, pool_builder, missing_part, has_checksums):
    pool_builder.add_task()
    split_file(pool_builder.get_tarball_path())
    if has_checksums:
        write_checksums(pool_builder.environments)
    pool_builder.get_tarball_path().with_name(f"image.tar.gz.{missing_part}").unlink()
    message = pool_builder.assert_rejected(store)
    pattern = (
        f"{missing_part}:? is missing" if has_checksums or missing_part != "part02" else "truncated"
    )
    assert re.search(pattern, message)


def test_parts_are_verified_against_complete_file_checksum(store, pool_builder):
    pool_builder.add_task()
    write_checksums(pool_builder.get_tarball_path().parent)
    original_bytes = pool_builder.get_tarball_path().read_bytes()
    pool_builder.get_tarball_path().write_bytes(gzip.compress(gzip.decompress(original_bytes), 9))
    split_file(pool_builder.get_tarball_path())
    assert "image.tar.gz: does not match" in pool_builder.assert_rejected(
        store, error_type=DamageError
    )
    pool_builder.get_tarball_path().write_bytes(original_bytes)
    split_file(pool_builder.get_tarball_path())
    assert pool_builder.import_into(store).added == 1


def test_tarball_with_different_image_is_rejected(store, pool_builder):
    pool_builder.add_task()
    declared_id = pool_builder.image_ids["env"]
    actual_id = pool_builder.add_image(layers=[make_tar({"rebuilt": b""})])
    message = pool_builder.assert_rejected(store, error_type=DamageError)
    assert f"expected {declared_id[7:]} (from environment.digest), got {actual_id}" in message
    arguments = pool_builder.tasks, "--environments", pool_builder.environments
    run_cli("--store", store.path, "import", "task-forge", *arguments, status=3)


def test_id_suffix_of_different_image_is_rejected(store, pool_builder):
    pool_builder.add_task("a@39783384527b", environment={"digest": None})
    message = pool_builder.assert_rejected(store, error_type=DamageError)
    assert "expected 39783384527b (from the id's suffix)" in message


def test_layer_that_mismatches_config_is_rejected(store, pool_builder):
    pool_builder.add_task()
    files = make_docker_archive_files([make_tar({"name": b"env"})])
    files |= {name: make_tar({"name": b"bad"}) for name in files if name.endswith("layer.tar")}
    pool_builder.get_tarball_path().write_bytes(gzip.compress(make_tar(files)))
    assert "but its config declares" in pool_builder.assert_rejected(store, error_type=DamageError)


def test_all_invalid_tasks_are_reported_and_skippable(store, pool_builder):
    pool_builder.add_task("good")
    pool_builder.add_task("no-image", "lost")
    pool_builder.add_task("no-env", env_id=None)
    pool_builder.add_task("odd-digest", environment={"digest": "md5:1"})
    pool_builder.add_task("newer", schema="forge-task.v2")
    shutil.rmtree(pool_builder.add_task("no-directory"))
    (pool_builder.add_task("stale", "unused") / "instruction.md").write_text("Edited.\n")
    make_task(pool_builder.tasks / "tasks/no-envelope")
    pool_builder.get_tarball_path("lost").unlink()
    message = pool_builder.assert_rejected(store)
    for name in (
        "no-image",
        "no-env",
        "odd-digest",
        "newer",
        "no-directory",
        "stale",
        "no-envelope",
    ):
        assert name in message
    result = pool_builder.import_into(store, skip_invalid=True)
    assert all(str(problem) in message for problem in result.skipped)
    assert [task.task_id for task in store.ls()] == ["good"]
    assert [image.id for image in store.image_ls()] == [pool_builder.image_ids["env"]]


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b"{", "line 2 is invalid: it is not one JSON object"),
        (b"[]", "line 2 is invalid: Expected `object`"),
        (b'{"task_id": 7}', "line 2 is invalid: Expected `str`"),
        (b'{"task_id": "a", "env_id": "other"}', "an earlier line has the id a"),
        (b"[" * 100_000, "nested too deeply"),
        *(
            (json.dumps({"task_id": task_id}).encode(), "no task can have the id")
            for task_id in ("../x", "", "\0")
        ),
    ],
    ids=lambda value: str(value)[:20],
)
def test_invalid_manifest_line_is_rejected(store, pool_builder, line, reason):
    pool_builder.add_task()
    with (pool_builder.tasks / MANIFEST).open("ab") as file:
        file.write(line)
    assert reason in pool_builder.assert_rejected(store)


@pytest.mark.parametrize("env_id", ["../pool-environments/env", "/", "a\0", "\ud800", "x" * 300])
def test_unsafe_env_id_is_rejected(store, pool_builder, env_id):
    pool_builder.add_task(env_id=env_id)
    assert "(affects a)" in pool_builder.assert_rejected(store)


@pytest.mark.parametrize(
    "tarball_path", ["../../../pool-environments/env/image.tar.gz", "/x", "\0", 1]
)
def test_unsafe_base_tarball_is_rejected(store, pool_builder, tarball_path):
    pool_builder.add_task()
    pack = pool_builder.build_pack()
    (pack / "tasks/a/image.json").write_text(json.dumps({"base_tarball": tarball_path}))
    write_checksums(pack)
    message = assert_import_rejected(store, pack)
    reasons = "outside the pack", "cannot contain", "no `base_tarball`"
    assert any(reason in message for reason in reasons)


@pytest.mark.parametrize("name", ["pool-tasks/tasks/a", "pool-environments/env/image.tar.gz"])
def test_escaping_link_is_rejected(store, pool_builder, tmp_path, name):
    pool_builder.add_task()
    (pool_builder.directory / name).rename(tmp_path / "private")
    (pool_builder.directory / name).symlink_to(tmp_path / "private")
    assert "resolves outside the repository" in pool_builder.assert_rejected(store)


def test_snapshot_links_are_followed_only_into_blobs(store, pool_builder, tmp_path):
    package = pool_builder.add_task()
    tasks = make_hub_snapshot(pool_builder.tasks, tmp_path / "cache")
    (link := tasks / "tasks/a/instruction.md").resolve().unlink()
    assert f"{link}: is a dangling link" in assert_import_rejected(store, tasks)
    link.unlink()
    link.symlink_to(package / "instruction.md")
    assert "instruction.md, which is outside the package" in assert_import_rejected(store, tasks)


@pytest.mark.parametrize("has_checksums", [True, False])
def test_lfs_pointers_are_rejected(store, pool_builder, has_checksums):
    package = pool_builder.add_task()
    pool_builder.add_task("b", "two")
    (package / TREE_PATH).write_text(LFS_POINTER)
    pool_builder.get_tarball_path("two").write_text(LFS_POINTER)
    if not has_checksums:
        (package / SUMS).unlink()
    message = pool_builder.assert_rejected(store)
    assert f"{TREE_PATH}: is a Git LFS pointer" in message
    assert "image.tar.gz: is a Git LFS" in message


def test_path_without_pool_is_rejected(store, pool, tmp_path):
    assert "is not a directory" in assert_import_rejected(store, tmp_path / "absent")
    assert f"has no {MANIFEST}" in assert_import_rejected(store, pool)
    (pool / MANIFEST).touch()
    assert "has no task" in assert_import_rejected(store, pool)


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(),
    lambda children: (
        st.lists(children, max_size=3) | st.dictionaries(st.text(), children, max_size=3)
    ),
    max_leaves=6,
)


@given(
    st.dictionaries(
        st.sampled_from(manifest.EnvelopeFields.__struct_fields__) | st.text(), JSON_VALUES
    )
)
def test_any_envelope_round_trips_or_is_rejected(fields):
    line = json.dumps({"task_id": "a"} | fields).encode()
    try:
        manifest.parse_envelope(line)
    except ValueError:
        assert fields.keys() & set(manifest.EnvelopeFields.__struct_fields__)
    else:
        assert manifest.encode_envelope(manifest.decode_object(line)) == line
