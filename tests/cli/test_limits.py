"""Tests for the documented limits, run through the CLI with memory and CPU time limits.

Work that is disproportionate to its input would exceed either resource limit many times over.
"""

import gzip
import json
import resource

import pytest

from tests.helpers.common import make_tar, make_task, run_cli, run_git
from tests.helpers.images import make_docker_archive_files, make_image_config
from tests.image import layers

MIB = 1 << 20
SOLUTION_TEXT = "".join(
    f"def answer_number_{index}(x):\n    return x * {index} + a_constant\n" for index in range(9)
)


def _set_resource_limits():
    resource.setrlimit(resource.RLIMIT_DATA, (1024 * MIB,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (30, 30))


def run_with_limits(*arguments, status):
    """Run a command with resource limits, check its exit status, and return its output."""
    result = run_cli(*arguments, status=status, preexec_fn=_set_resource_limits)
    return result.stdout + result.stderr


def make_nested_config(depth):
    return {"task.toml": f"[metadata]\na = {'[' * depth}{']' * depth}"}


def make_manifest_files(manifest_count, padding=0):
    manifest = json.dumps([{"Config": "c.json"}] * manifest_count).encode()
    return {"c.json": make_image_config([], Cmd=["x" * padding]), "manifest.json": manifest}


def make_image_files(names):
    return make_docker_archive_files([layers.make_layer(*map(layers.make_file, names))])


TASKS_OVER_LIMIT = {
    "200": lambda: {"d/" * 201 + "f": ""},
    "more than 32 levels deep": lambda: make_nested_config(33),
    "nested too deeply": lambda: make_nested_config(100_000),
    "limit of 64 MiB": lambda: {"SHA256SUMS": bytes(64 * MIB + 1)},
    "line 10 is not a checksum": lambda: {"SHA256SUMS": b"x\n" * (31 * MIB)},
}
IMAGES_OVER_LIMIT = {
    "limit of 16 MiB": lambda: make_manifest_files(1, 16 * MIB),
    "10,000 manifests": lambda: make_manifest_files(10_001),
    "512 MiB read": lambda: make_manifest_files(10_000, 15 * MIB),
    "1000": lambda: make_docker_archive_files([b""] * 1001),
    "limit of 1 MiB": lambda: make_image_files(["a" * MIB]),
    "limit of 4,096": lambda: make_image_files([("a" * 400 + "/") * 2000 + "f"]),
    "imply more directories": lambda: make_image_files(
        f"{index}/{'a/' * 2000}f" for index in range(1000)
    ),
}


@pytest.mark.parametrize("expected_message", TASKS_OVER_LIMIT)
def test_task_over_limit_is_rejected(expected_message, tmp_path):
    task = make_task(tmp_path / "t", TASKS_OVER_LIMIT[expected_message]())
    assert expected_message in run_with_limits("check", task, status=1)


@pytest.mark.parametrize("expected_message", IMAGES_OVER_LIMIT)
def test_image_over_limit_is_rejected(expected_message, store, tmp_path):
    (archive := tmp_path / "image.tar").write_bytes(make_tar(IMAGES_OVER_LIMIT[expected_message]()))
    output = run_with_limits("--store", store.path, "image", "add", archive, status=1)
    assert expected_message in output


def test_task_and_image_at_limits_are_stored(store, tmp_path):
    task = make_task(tmp_path / ("t" * 255), make_nested_config(32) | {"d/" * 200 + "f": ""})
    deep_member = layers.make_file("a/" * 2047 + "ff", pax_headers={"comment": "x" * (MIB - 5000)})
    layer_tars = [
        layers.make_layer(deep_member),
        *(make_tar({str(index): b""}) for index in range(999)),
    ]
    (archive := tmp_path / "image.tar").write_bytes(make_tar(make_docker_archive_files(layer_tars)))
    output = run_with_limits("--store", store.path, "add", task, "--image", archive, status=0)
    assert "1 added" in output


@pytest.mark.parametrize(
    ("depth", "status", "expected_message"), [(8, 4, "leak"), (9, 0, "nesting depth exceeds 8")]
)
def test_audit_decodes_up_to_eight_nesting_levels(depth, status, expected_message, tmp_path):
    data = SOLUTION_TEXT.encode()
    for _ in range(depth):
        data = gzip.compress(data)
    (app_directory := tmp_path / "app").mkdir()
    (app_directory / "packed").write_bytes(data)
    task = make_task(tmp_path / "t", {"solution/fix.py": SOLUTION_TEXT})
    output = run_with_limits("audit", "--target", app_directory, "--task", task, status=status)
    assert expected_message in output


def test_audit_of_many_diffs_to_one_large_file_remains_within_limits(tmp_path):
    (app_directory := tmp_path / "app").mkdir()
    (app_directory / "a.py").write_text("old\n" + f"# {'x' * 200}\n" * 40_000)
    diff = "--- a/a.py\n+++ b/a.py\n@@ -1 +1,4 @@\n-old\n+" + SOLUTION_TEXT.replace("\n", "\n+", 3)
    task = make_task(tmp_path / "t", {"solution/fix.patch": diff * 2000})
    assert "clean" in run_with_limits("audit", "--target", app_directory, "--task", task, status=0)


def test_audit_of_long_lines_and_malformed_tree_takes_linear_time(tmp_path):
    run_git(tmp_path, "init", "-q", "app")

    def write_object(object_type, data):
        (file := tmp_path / "object").write_bytes(data)
        return run_git(
            tmp_path / "app", "hash-object", "-w", "--literally", "-t", object_type, file
        )

    commit = write_object("commit", b"tree %s\n" % write_object("tree", b"1" * MIB).encode())
    (tmp_path / "app/.git/HEAD").write_text(commit)
    files = {
        "solution/solve.sh": f"sudo{' ' * MIB}run it\n",
        "solution/fix.patch": f"--- a/a\n+++ b/a\n@@ -1 +1 @@\n+{'x' * 3 * MIB}\n"
        + "\\\n" * 400_000,
    }
    task = make_task(tmp_path / "t", files)
    output = run_with_limits("audit", "--target", tmp_path / "app", "--task", task, status=0)
    assert "too small" in output


def test_check_rejects_overlong_path_in_checksum_file(tmp_path):
    task = make_task(tmp_path / "t", {"SHA256SUMS": f"{'0' * 64}  {'a/' * MIB}"})
    assert "outside the package" in run_with_limits("check", task, status=1)


@pytest.mark.parametrize(
    "patterns", ["*a" * 20 + "b", "a*\n" * 10_001], ids=["backtracking", "too many"]
)
def test_ignore_file_over_limit_produces_no_harbor_digest(patterns, store, tmp_path):
    task = make_task(tmp_path / "t", {".gitignore": patterns, "tests/" + "a" * 60: ""})
    run_with_limits("--store", store.path, "add", task, status=0)
    assert store.ls()[0].harbor_digest is None


def test_filter_rejects_huge_solve_rate_percentage(store):
    where = f"solve_rate<{'9' * 400}%"
    output = run_with_limits("--store", store.path, "ls", "--where", where, status=2)
    assert "invalid solve_rate" in output
