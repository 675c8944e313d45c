"""Test the discovery of result files in every format."""

import os

from tests.helpers.common import make_task
from tests.results.support import (
    read_notes,
    read_outcomes,
    read_problems,
    read_valid_results,
    write_file,
    write_taskforge_run,
    write_trial,
)

RECORD = {"task_id": "plain", "status": "solved"}


def write_all_formats(directory):
    write_trial(directory / "jobs/night", "trial", {"reward": 0})
    write_file(directory / "jobs/night/result.json", {"n_total_trials": 1, "stats": {}})
    write_taskforge_run(make_task(directory / "pool/forge"), "step limit")
    write_file(directory / "m.n.json", {"resolved_ids": ["swe"], "unresolved_ids": []})
    write_file(directory / "graded/a.jsonl", RECORD)
    return {"trial": "failed", "forge": "stopped", "swe": "solved", "plain": "solved"}


def test_each_result_is_read_once_from_overlapping_paths(tmp_path, forced_process_pool):
    expected = write_all_formats(root := tmp_path / "all")
    (tmp_path / "link").symlink_to(root)
    (root / "graded/latest.jsonl").symlink_to("a.jsonl")
    nested_paths = [root / "jobs/night", root / "pool/forge/runs", root / "graded/latest.jsonl"]
    assert read_outcomes(root, root / "jobs/..", tmp_path / "link", *nested_paths) == expected
    assert not read_notes(root)


def test_records_are_ordered_by_argument_then_name(tmp_path):
    paths = [write_file(tmp_path / f"{name}.json", RECORD) for name in "bca"]
    assert [record.run for record in read_valid_results(*paths).records] == ["b", "c", "a"]
    assert [record.run for record in read_valid_results(tmp_path).records] == ["a", "b", "c"]


def test_path_without_results_is_reported(tmp_path):
    write_all_formats(tmp_path / "all")
    (tmp_path / "bare").mkdir()
    os.mkfifo(tmp_path / "pipe")
    write_file(tmp_path / "a.csv", b"task,status\n")
    names = ["all", "bare", "absent", "pipe", "a.csv", "all/jobs/night/result.json"]
    messages = read_problems(*(tmp_path / name for name in names)).replace(f"{tmp_path}/", "")
    expected_prefixes = ["absent: does not exist", "pipe: is not a file"]
    expected_prefixes += ["all/jobs/night/result.json: only summarizes"]
    expected_prefixes += ["a.csv: is not JSON", "bare: contains no finished"]
    assert all(
        line.startswith(prefix)
        for line, prefix in zip(messages.splitlines(), expected_prefixes, strict=True)
    )


def test_skipped_files_are_noted(tmp_path):
    expected = write_all_formats(tmp_path)
    write_file(tmp_path / "settings.json", b"// not JSON")
    write_file(tmp_path / "scores.json", {"plain": 1})
    write_file(tmp_path / "results.csv", b"")
    (tmp_path / "link").symlink_to(tmp_path)
    assert read_outcomes(tmp_path) == expected
    skipped_names = {os.path.basename(note.path) for note in read_valid_results(tmp_path).notes}
    assert skipped_names == {"settings.json", "scores.json", "results.csv", "link"}


def test_corrupt_results_are_reported_as_problems(tmp_path):
    write_all_formats(tmp_path)
    corrupt_files = {
        "jobs/night/trial__night/result.json": b"",
        "truncated.json": b'[{"task_id": "pl',
        "t/t.traj.json": b'{"info": ',
        "pool/forge/GATE.json": b"{}",
        "deep/report.json": b"[" * 100_000,
        "large.jsonl": b"",
    }
    for name, data in corrupt_files.items():
        write_file(tmp_path / name, data)
    os.truncate(tmp_path / "large.jsonl", (1 << 30) + 1)
    os.mkfifo(tmp_path / "pipe.json")
    reported_paths = {line.partition(": ")[0] for line in read_problems(tmp_path).splitlines()}
    assert reported_paths == {str(tmp_path / name) for name in [*corrupt_files, "pipe.json"]}
