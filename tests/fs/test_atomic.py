"""Tests of atomic output files outside a store."""

import os
import signal

from forgestore.fs import atomic
from tests.invariants.task_factory import run_concurrently


def test_output_removes_temp_file_of_killed_process(tmp_path):
    def write_and_kill():
        with atomic.stage_output_file(tmp_path / "a.tar", [b"half"]):
            os.kill(os.getpid(), signal.SIGKILL)

    assert run_concurrently(write_and_kill) == [-signal.SIGKILL]
    [stale_file] = tmp_path.iterdir()
    assert stale_file.read_bytes() == b"half"
    (tmp_path / "tmp-0123456789abcdef").write_text("the user's own")
    atomic.write_output_file(tmp_path / "b.tar", [b"whole"])
    assert sorted(os.listdir(tmp_path)) == ["b.tar", "tmp-0123456789abcdef"]


def test_output_keeps_temp_file_of_running_process(tmp_path):
    with atomic.stage_output_file(tmp_path / "slow", [b"first"]):
        atomic.write_output_file(tmp_path / "quick", [b"second"])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "slow": b"first",
        "quick": b"second",
    }
