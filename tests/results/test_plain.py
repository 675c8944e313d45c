"""Test the parsing and recording of generic result records."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import ForgestoreError
from tests.results.support import (
    read_notes,
    read_outcomes,
    read_problems,
    read_valid_results,
    write_file,
)

ROWS = [
    {"task_id": "alpha", "status": "passed"},
    {"task_id": "beta", "status": "Failed", "reason": "naïve\u2028fix"},
    {"task_id": "gamma", "status": "error"},
]
JSON_LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
DOCUMENTS = [
    json.dumps({"results": ROWS}, indent=1),
    json.dumps(ROWS),
    JSON_LINES,
    f"\n{JSON_LINES}\n\n",
]


@pytest.mark.parametrize("text", DOCUMENTS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_each_layout_and_encoding_produces_same_records(tmp_path, text, encoding):
    path = write_file(tmp_path / "night.json", text.replace("\n", "\r\n").encode(encoding))
    actual = [
        (record.run, record.task_id, record.attempt, record.outcome, record.reason)
        for record in read_valid_results(path).records
    ]
    assert actual == [
        ("night", "alpha", "1", "solved", None),
        ("night", "beta", "1", "failed", "naïve\u2028fix"),
        ("night", "gamma", "1", "error", None),
    ]


@pytest.mark.parametrize(
    ("fields", "outcome", "reward"),
    [
        ({"reward": True}, "solved", 1),
        ({"reward": "0.5"}, "failed", 0.5),
        ({"reward": float("nan")}, "error", None),
        ({"reward": float("inf"), "status": "failed"}, "failed", None),
        ({"reward": 0.8, "status": "passed"}, "solved", 0.8),
        ({"reward": 0, "error": "relay down"}, "error", 0),
        ({"resolved": False}, "failed", None),
        ({"status": "step_limit", "reason": "cut \ud83d"}, "stopped", None),
    ],
)
def test_reward_or_flag_substitutes_for_status(tmp_path, fields, outcome, reward):
    path = write_file(tmp_path / "a.json", [{"task_id": 7, "attempt": 0} | fields])
    (record,) = read_valid_results(path).records
    assert (record.task_id, record.attempt) == ("7", "0")
    assert (record.outcome, record.reward) == (outcome, reward)


def test_all_invalid_records_are_reported_and_nothing_is_recorded(store, pool, tmp_path):
    store.add(pool)
    invalid_rows = [
        {"status": "skipped"},
        {"status": "skipped"},
        {"status": "solved", "reward": 0},
        {"status": "failed", "passed": True},
        {"reward": "high"},
        {"task_id": True, "status": "solved"},
        {},
    ]
    path = write_file(
        tmp_path / "a.json", [ROWS[0], *({"task_id": "beta"} | row for row in invalid_rows), 3]
    )
    with pytest.raises(ForgestoreError) as exc_info:
        store.runs_add([path])
    assert [problem.reason for problem in exc_info.value.problems] == [
        "record 2, 3: the status 'skipped' is unknown; use solved, failed, stopped or error",
        "record 4: counts as solved, but its reward or another field contradicts that",
        "record 5: counts as failed, but its reward or another field contradicts that",
        "record 6: its reward is not a number",
        "record 7: its task_id is not a string or an integer",
        "record 8: has no status, and no reward",
        "record 9: is not a JSON object",
    ]
    assert not store.runs()
    truncated_data = JSON_LINES.encode() + b'{"task_id": "al'
    assert "line 4 is not JSON" in read_problems(write_file(path, truncated_data))


def test_generic_filename_falls_back_to_directory_name(tmp_path):
    path = write_file(tmp_path / "grader-v2/out/results.jsonl", JSON_LINES.encode())
    assert {record.run for record in read_valid_results(path).records} == {"grader-v2"}


def test_duplicate_records_are_noted(store, pool, tmp_path):
    store.add(pool)
    extra_rows = [
        ROWS[0] | {"status": "failed"},
        ROWS[0] | {"attempt": 2},
        ROWS[1] | {"task_id": "x"},
    ]
    result = store.runs_add([write_file(tmp_path / "a.json", [ROWS[0], *extra_rows])])
    assert (result.added, result.unmatched) == (2, ["x"])
    assert "1 of its records replaced" in result.notes[1].reason
    assert (store.stats().solved, store.stats().attempted) == (1, 2)


def test_rerun_replaces_errors(store, pool, tmp_path):
    store.add(pool)
    store.runs_add([write_file(tmp_path / "night.json", ROWS)])
    rerun = write_file(tmp_path / "again.json", [ROWS[2] | {"status": "solved"}])
    assert store.runs_add([rerun], name="night").replaced == 1
    stats = store.stats()
    assert (stats.solved, stats.attempted, stats.errors) == (2, 3, 0)


def test_trace_must_be_below_record_directory(tmp_path):
    write_file(tmp_path / "private", b"mine")
    trace = write_file(tmp_path / "run/traces/a.txt", b"steps")
    names = ["traces/a.txt", "../private", str(tmp_path / "private"), "absent", "a\0"]
    path = write_file(tmp_path / "run/a.json", [ROWS[0] | {"trace": name} for name in names])
    traces = [record.trace for record in read_valid_results(path).records]
    assert traces == [str(trace), *[None] * 4]
    assert "a trace was not kept" in read_notes(path)


STATUSES = st.sampled_from(["solved", "failed", "stopped", "error"])


@given(st.dictionaries(st.text(min_size=1), STATUSES, min_size=1), st.booleans())
def test_any_task_id_round_trips(tmp_path, statuses, ensure_ascii):
    rows = ({"task_id": task_id, "status": status} for task_id, status in statuses.items())
    text = "\n".join(json.dumps(row, ensure_ascii=ensure_ascii) for row in rows)
    assert read_outcomes(write_file(tmp_path / "a.jsonl", text.encode())) == statuses
