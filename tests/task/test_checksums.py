"""Test that `add` verifies a package against its own SHA256SUMS."""

import hashlib
import subprocess

import pytest

from tests.helpers.common import make_task, snapshot_directory
from tests.task.support import (
    assert_rejected,
    assert_round_trips,
    checkout_tasks,
    create_symlinks,
    run_sha256sum_check,
)

LINE_FORMATS = {
    "text": "{hex}  {name}\n",
    "binary": "{hex} *{name}\n",
    "one space": "{hex} {name}\n",
    "dot slash": "{hex}  ./{name}\n",
    "upper case": "{upper}  {name}\n",
    "CRLF": "{hex}  {name}\r\n",
    "blank lines": "\n{hex}  {name}\n \t\n",
    "comments": "# about {name}\n{hex}  {name}\n",
    "BSD": "SHA256 ({name}) = {hex}\n",
    "OpenSSL": "SHA2-256({name})= {hex}\n",
    "escaped": "\\{hex}  {name}\n",
    "repeats": "{hex}  {name}\n{hex}  {name}\n",
}
WRONG_DIGEST = "0" * 64


def write_checksums(task, line_format=LINE_FORMATS["text"], prefix=""):
    files = {
        name: data
        for name, (file_type, data) in snapshot_directory(task).items()
        if file_type in ("file", "exec")
    }
    digests = {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    lines = [
        line_format.format(hex=digest, upper=digest.upper(), name=name)
        for name, digest in digests.items()
    ]
    (task / "SHA256SUMS").write_text(prefix + "".join(lines))
    return task


@pytest.mark.parametrize(
    ("line_format", "prefix"),
    [
        *((line_format, "") for line_format in LINE_FORMATS.values()),
        (LINE_FORMATS["CRLF"], "\ufeff"),
    ],
    ids=[*LINE_FORMATS, "BOM"],
)
def test_each_line_format_is_accepted_preserved_and_verified(store, tmp_path, line_format, prefix):
    task = write_checksums(make_task(tmp_path / "task", {"a (1) = b": "odd"}), line_format, prefix)
    assert assert_round_trips(store, task).notes == []
    (task / "a (1) = b").write_text("new")
    (problem,) = set(assert_rejected(store, task))
    assert problem.path == str(task / "SHA256SUMS")
    assert problem.reason.startswith("does not match")
    assert problem.reason.endswith("a (1) = b")


@pytest.mark.parametrize("flag", ["--text", "--binary", "--tag"])
def test_sha256sum_output_that_lists_itself_is_accepted(store, tmp_path, flag):
    names = ["a\nb", "a\\nb", "end\r", " space ", "*star", "caf\udce9"]
    task = make_task(tmp_path / "task", {"SHA256SUMS": "", **dict.fromkeys(names, "text")})
    pipeline = f"find . -type f -print0 | xargs -0 sha256sum {flag} > SHA256SUMS"
    subprocess.run(pipeline, shell=True, cwd=task, check=True)
    assert b"./SHA256SUMS" in (task / "SHA256SUMS").read_bytes()
    assert assert_round_trips(store, task).notes == []


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (f"{WRONG_DIGEST}  task.toml", "does not match task.toml"),
        (f"{WRONG_DIGEST}  gone", "gone, which is missing"),
        (f"{WRONG_DIGEST}  tests", "names tests"),
        ("garbage", "line 6"),
        (f"{WRONG_DIGEST[1:]}  task.toml", "line 6"),
        (f"{WRONG_DIGEST}0  task.toml", "line 6"),
        (f"MD5 (task.toml) = {WRONG_DIGEST[:32]}", "line 6"),
        (WRONG_DIGEST, "line 6"),
        ("{outside}  ../outside", "outside the package"),
        ("{outside}  tests/../../outside", "outside the package"),
        ("{outside}  {directory}/outside", "outside the package"),
        ("{outside}  environment/up/outside", "outside the package"),
    ],
    ids=lambda text: text.replace(WRONG_DIGEST[1:], "HEX"),
)
def test_invalid_checksum_line_is_rejected(store, tmp_path, line, expected_message):
    (tmp_path / "outside").write_bytes(b"")
    task = create_symlinks(
        write_checksums(make_task(tmp_path / "task")), {"environment/up": "../.."}
    )
    with (task / "SHA256SUMS").open("a") as checksums_file:
        print(
            line.format(outside=hashlib.sha256().hexdigest(), directory=tmp_path),
            file=checksums_file,
        )
    (problem,) = assert_rejected(store, task)
    assert expected_message in problem.reason


def test_utf16_checksums_are_rejected_with_hint(store, tmp_path):
    task = write_checksums(make_task(tmp_path / "task"))
    (task / "SHA256SUMS").write_bytes((task / "SHA256SUMS").read_text().encode("utf-16"))
    assert "save it as UTF-8" in assert_rejected(store, task)[0].reason


def test_checksum_of_link_is_verified_against_target(store, tmp_path):
    task = create_symlinks(make_task(tmp_path / "task"), {"README.md": "instruction.md"})
    (task / "SHA256SUMS").write_bytes(subprocess.check_output(["sha256sum", "README.md"], cwd=task))
    assert_round_trips(store, task)
    (task / "instruction.md").write_text("new")
    assert assert_rejected(store, task)[0].reason == "does not match README.md"


def test_uncovered_files_are_reported_and_stored(store, tmp_path):
    task = make_task(write_checksums(make_task(tmp_path / "task")), {"late": "", "tests/late": ""})
    (note,) = assert_round_trips(store, task).notes
    assert note.reason == "does not cover late, tests/late"


def test_update_sums_changes_only_stored_checksums_file(store, tmp_path):
    task = make_task(tmp_path / "task", {"SHA256SUMS": "garbage\n", "a\nb\\": "odd"})
    original_snapshot = snapshot_directory(task)
    store.add(task, update_sums=True)
    output_directory = checkout_tasks(store) / "task"
    run_sha256sum_check(output_directory)
    assert len((output_directory / "SHA256SUMS").read_bytes().splitlines()) == 6
    stored_snapshot = snapshot_directory(output_directory)
    assert stored_snapshot | {"SHA256SUMS": original_snapshot["SHA256SUMS"]} == original_snapshot
    assert snapshot_directory(task) == original_snapshot
    assert store.add(output_directory).unchanged == 1
