"""Test the parsing and recording of swe-task-forge runs and gates."""

import json
import shutil

import pytest

from forgestore.results.parsers import taskforge
from tests.helpers.common import make_task, run_cli, run_cli_json
from tests.results.support import (
    read_notes,
    read_outcomes,
    read_problems,
    read_valid_results,
    write_file,
    write_taskforge_run,
)

STOP_REASONS = {
    "failed": [
        "done",
        "agent_finished",
        "submitted",
        "done: fixed the API error",
        "no tool calls",
        "RepeatedFormatError",
    ],
    "stopped": [
        "step limit (500)",
        "max_steps",
        "StepLimitExceeded",
        "timeout",
        *("wall-clock limit", "wallclock", "steps exhausted", "reached 100 steps", "limit"),
    ],
    "error": [
        *("relay error", "relay_timeout", "HTTP 502", "APIConnectionError", "model call failed"),
        *("rate limit exceeded at step 3", "model timeout", "503 Service Unavailable", "KeyError"),
        *("model unreachable", "no_response", "ECONNRESET", "401 Unauthorized"),
    ],
}
RELAY_ERROR = "model relay error: 502 Bad Gateway"


def parse_fields(directory="loop_20260914", **fields):
    return taskforge.parse_result(json.dumps(fields).encode(), "source", "alpha", directory)


@pytest.mark.parametrize(
    ("stop_reason", "outcome"),
    [(reason, outcome) for outcome in STOP_REASONS for reason in STOP_REASONS[outcome]],
)
def test_stop_reason_determines_unsolved_outcome(stop_reason, outcome):
    record = parse_fields(verdict="NOT SOLVED", stopped_because=stop_reason, reward={"reward": 0})
    assert (record.outcome, record.reason, record.warning) == (outcome, stop_reason, None)


@pytest.mark.parametrize(
    ("fields", "outcome"),
    [
        ({"verdict": "SOLVED", "stopped_because": "step limit"}, "solved"),
        ({"verdict": "SOLVED", "stopped_because": RELAY_ERROR}, "error"),
        ({"verdict": "NOT_SOLVED"}, "failed"),
        ({"verdict": "NOT SOLVED", "reward": None, "verifier_rc": 125}, "error"),
        ({"verdict": "NOT SOLVED", "stopped_because": "done", "error": "no answer"}, "error"),
        ({"verdict": "INFRA ERROR"}, "error"),
        ({"reward": {"reward": 1.0, "pass": True}, "steps": "many"}, "solved"),
    ],
)
def test_verdict_reward_and_error_fields_affect_outcome(fields, outcome):
    assert parse_fields(**fields).outcome == outcome


@pytest.mark.parametrize(("verdict", "reward"), [("SOLVED", 0), ("NOT SOLVED", 1)])
def test_verdict_contradicted_by_reward_is_rejected(verdict, reward):
    with pytest.raises(ValueError, match=f"its reward is {reward}"):
        parse_fields(verdict=verdict, stopped_because="done", reward={"reward": reward})


@pytest.mark.parametrize(
    "timestamp", ["20260914T101500Z", "20260914_101500", "2026-09-14", "1789000000"]
)
def test_run_name_is_directory_name_without_timestamp(timestamp):
    record = parse_fields(f"loop-qwen_3.5_{timestamp}", verdict="SOLVED")
    assert (record.run, record.attempt) == ("loop-qwen_3.5", f"loop-qwen_3.5_{timestamp}")


@pytest.mark.parametrize("data", [b"", b"[]", b"{}", b"\xff", b'{"verdict": "MAYBE"}', b"[" * 9999])
def test_invalid_files_raise_value_error(data):
    with pytest.raises(ValueError, match=r"\w"):
        taskforge.parse_result(data, "source", "alpha", "loop_20260914")
    with pytest.raises(ValueError, match=r"\w"):
        taskforge.parse_gate(data, "source", "alpha")


def test_package_is_found_from_each_path(tmp_path):
    package = make_task(tmp_path / "pack/tasks/a b#1/task", {"tests/results.json": "[{"})
    write_file(package.parent / "image.json", {"base_tarball": "images/a.tar.gz"})
    directory = write_taskforge_run(package, verdict="SOLVED")
    for path in (
        tmp_path / "pack",
        package,
        package / "runs",
        directory,
        directory / "result.json",
    ):
        (record,) = read_valid_results(path).records
        assert (record.task_id, record.run, record.steps) == ("a b#1", "loop-small_v2", 7)
        assert record.trace == str(directory / "trace.jsonl")
    write_file(package / "runs/loop_20260915/trace.jsonl", b"")
    assert "loop_20260915: has no result.json" in read_notes(package)


def test_run_outside_package_requires_task_id(tmp_path):
    path = write_file(tmp_path / "result.json", {"verdict": "SOLVED"})
    assert "no task_id" in read_problems(path)
    write_taskforge_run(tmp_path / "loose", task_id="beta")
    assert read_outcomes(tmp_path / "loose") == {"beta": "failed"}


def test_gates_are_recorded_and_unknown_stop_reason_is_noted(store, pool):
    store.add(pool)
    passing_arm = {"rc": 0, "reward": {"reward": 1, "pass": True}, "tail": ""}
    write_file(pool / "alpha/GATE.json", {"empty": {"rc": 1, "reward": 0}, "oracle": passing_arm})
    write_file(
        pool / "beta/GATE.json", {"empty": passing_arm, "oracle": {"rc": 125, "reward": None}}
    )
    write_taskforge_run(pool / "gamma", "moon phase")
    recorded_runs = store.runs_add([pool])
    assert recorded_runs.gates == {"pass": 1, "empty-passes": 1}
    assert "gamma: counts as failed, though the stop 'moon phase'" in str(recorded_runs.notes[0])
    assert "'moon phase' is of no known kind" in str(store.add(pool).notes)


@pytest.fixture
def taskforge_packages(store, tmp_path, monkeypatch):
    monkeypatch.setenv("FORGESTORE_STORE", str(store.path))
    packages = [make_task(tmp_path / f"forge/task-{index:02}") for index in range(94)]
    store.add(tmp_path / "forge")
    return packages


def get_outcome_counts():
    stats = run_cli_json("stats")
    return stats["solved"], stats["attempted"], stats["stopped"], stats["errors"]


def test_relay_errors_are_not_attempts_and_rerun_merges(taskforge_packages, tmp_path):
    for index, package in enumerate(taskforge_packages):
        write_taskforge_run(
            package, RELAY_ERROR if index >= 43 else "done", "NOT " * (index >= 34) + "SOLVED"
        )
    run_cli("runs", "add", tmp_path / "forge")
    assert get_outcome_counts() == (34, 43, 0, 51)
    for package in taskforge_packages:
        shutil.rmtree(package / "runs")
    for index, package in enumerate(taskforge_packages[43:]):
        write_taskforge_run(package, "done", "NOT " * (index >= 35) + "SOLVED", "20260915T090000Z")
    run_cli("runs", "add", tmp_path / "forge")
    assert get_outcome_counts() == (69, 94, 0, 51)


def test_stats_count_budget_stops(taskforge_packages, store, tmp_path):
    for index, package in enumerate(taskforge_packages):
        stop_reason = "step limit" if index >= 70 else "done"
        write_taskforge_run(package, stop_reason, "NOT " * (index >= 69) + "SOLVED")
    store.add(tmp_path / "forge")
    assert get_outcome_counts() == (69, 94, 24, 0)
    assert store.runs_add([tmp_path / "forge"]).added == 0
