"""Test `forgestore seal` and the container-start hook on a directory."""

import os
import subprocess
import sys

from tests.helpers.common import PROJECT_ROOT, run_cli, snapshot_directory
from tests.leaks.seal.cases import build_case, find_leaks, find_regressions


def run_hook(*arguments, **variables):
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    environment = os.environ | {"PATH": path} | variables
    command_line = [PROJECT_ROOT / "hooks/seal-at-start", *arguments]
    return subprocess.run(command_line, env=environment, capture_output=True, text=True)


def test_seal_modifies_directory_only_with_in_place(tmp_path):
    initial_snapshot = snapshot_directory(build_case(tmp_path, "branch"))
    dry_run_result = run_cli("seal", tmp_path, status=1)
    assert "heads/next" in dry_run_result.stdout
    assert "--in-place" in dry_run_result.stderr
    assert snapshot_directory(tmp_path) == initial_snapshot
    run_cli("seal", "--in-place", tmp_path)
    assert (find_leaks(tmp_path), find_regressions(tmp_path)) == ([], [])


def test_hook_seals_silently_and_then_runs_command(tmp_path):
    build_case(tmp_path, "past-in-parent")
    count_command = ["git", "-C", tmp_path / "repo", "rev-list", "--count", "--all"]
    process = run_hook(tmp_path, *count_command, FORGESTORE_SEAL_MODE="squash")
    assert (process.returncode, process.stdout, process.stderr) == (0, "1\n", "")
    assert (find_leaks(tmp_path), find_regressions(tmp_path)) == ([], [])


def test_hook_does_not_run_command_after_refusal(tmp_path):
    (build_case(tmp_path, "branch") / "repo/.git/index").write_bytes(b"junk")
    process = run_hook(tmp_path, "echo", "started")
    assert (process.returncode, process.stdout) == (1, "")
    assert "the index has unsupported signature b'junk'" in process.stderr
    assert "Traceback" not in process.stderr
