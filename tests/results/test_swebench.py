"""Test the parsing and joining of SWE-bench reports and mini-swe-agent trajectories."""

import pytest

from tests.results.support import (
    read_notes,
    read_outcomes,
    read_problems,
    read_valid_results,
    write_file,
)

EXIT_STATUSES = {
    "right": "Submitted",
    "wrong": "Submitted",
    "limit": "LimitsExceeded",
    "late": "TimeExceeded",
    "relay": "RetryError",
    "eof": "EOFError",
    "outage": "Submitted",
}
REPORT = {
    "resolved_ids": ["right", "eof"],
    "unresolved_ids": ["wrong", "outage"],
    "empty_patch_ids": ["limit", "late", "relay"],
    "error_ids": ["broken"],
    "incomplete_ids": ["never-run"],
    "infra_failure_ids": ["outage"],
    "failure_reasons": {"outage": "network_unreachable"},
}


def write_trajectories(
    directory, exit_statuses=EXIT_STATUSES, model="lab/small-1.5", submission="diff"
):
    for task, status in exit_statuses.items():
        info = {
            "exit_status": status,
            "submission": submission if status == "Submitted" else "",
            "model_stats": {"instance_cost": float("nan"), "api_calls": 12},
            "config": {"model": {"model_name": model}},
        }
        write_file(
            directory / f"{task}/{task}.traj.json",
            {"info": info, "messages": [], "instance_id": task},
        )
    write_file(directory / "preds.json", {task: {"model_patch": ""} for task in exit_statuses})
    return directory


def write_report(path, solved=(), failed=()):
    return write_file(path, {"resolved_ids": solved, "unresolved_ids": failed})


def test_trajectories_refine_report_outcomes(tmp_path):
    paths = (
        write_trajectories(tmp_path / "night"),
        write_file(tmp_path / "lab__small-1.5.n.json", REPORT),
    )
    expected = {
        "right": "solved",
        "wrong": "failed",
        "limit": "stopped",
        "late": "stopped",
        **dict.fromkeys(["relay", "eof", "outage", "broken"], "error"),
    }
    assert read_outcomes(*paths) == read_outcomes(tmp_path) == expected
    solved_record = next(
        record for record in read_valid_results(*paths).records if record.task_id == "right"
    )
    assert solved_record.run == "night"
    assert solved_record.model == "lab/small-1.5"
    assert solved_record.steps == 12
    assert solved_record.reward == 1
    assert solved_record.trace == str(paths[0] / "right/right.traj.json")
    assert not read_notes(*paths)


def test_submission_without_report_is_not_recorded(tmp_path):
    assert read_outcomes(write_trajectories(tmp_path)).keys() == {"limit", "late", "relay", "eof"}
    assert "no report grades 3 of its trajectories" in read_notes(tmp_path)


def test_report_without_trajectories_warns_of_empty_patches(tmp_path):
    records = {
        record.task_id: record
        for record in read_valid_results(write_file(tmp_path / "m.n.json", REPORT)).records
    }
    assert {record.run for record in records.values()} == {"m.n"}
    warned_ids = {task_id for task_id, record in records.items() if record.warning}
    assert warned_ids == {"limit", "late", "relay"}
    assert (records["outage"].outcome, records["outage"].reason) == ("error", "network_unreachable")


def test_instance_directories_and_report_form_one_run(tmp_path):
    logs = tmp_path / "logs/run_evaluation/n/lab__small"
    tests = {"FAIL_TO_PASS": {"success": [], "failure": ["a", "b"]}}
    write_file(logs / "wrong/report.json", {"wrong": {"resolved": False, "tests_status": tests}})
    write_file(logs / "flat/report.json", {"resolved": True, "patch_successfully_applied": True})
    write_file(logs / "garbled/run_instance.log", b"INFO - >>>>> Patch Apply Failed:\n")
    write_file(logs / "broken/run_instance.log", b"ERROR - no such image\n")
    summary = {"resolved_ids": ["flat"], "unresolved_ids": ["wrong"]}
    write_file(tmp_path / "lab__small.n.json", summary | {"error_ids": ["garbled", "broken"]})
    records = read_valid_results(tmp_path).records
    assert {(record.run, record.model) for record in records} == {("lab__small.n", "lab/small")}
    assert sorted((record.task_id, record.outcome, record.reason) for record in records) == [
        ("broken", "error", "the harness made no report"),
        ("flat", "solved", None),
        ("garbled", "failed", "the patch did not apply"),
        ("wrong", "failed", "2 of FAIL_TO_PASS failed"),
    ]


def test_empty_submission_skipped_by_harness_counts_as_failed(tmp_path):
    write_trajectories(tmp_path / "trajs", {"nothing": "Submitted"}, submission="")
    write_file(tmp_path / "logs/right/report.json", {"right": {"resolved": True}})
    write_trajectories(tmp_path / "trajs", {"right": "Submitted"})
    assert read_outcomes(tmp_path) == {"nothing": "failed", "right": "solved"}


def test_message_list_uses_filename_as_task_id(tmp_path):
    roles = ["system", "user", "assistant", "user", "assistant"]
    write_file(tmp_path / "right.traj.json", [{"role": role, "content": ""} for role in roles])
    report = write_report(tmp_path / "report.json", ["right"])
    (record,) = read_valid_results(tmp_path, report).records
    assert (record.task_id, record.outcome, record.steps) == ("right", "solved", 2)


@pytest.mark.parametrize(
    ("models", "reports"),
    [
        (("a/x", "a/y"), ("a__x.n.json", "a__y.n.json")),
        (("a/x", "a/x"), ("a__x.one.json", "a__x.two.json")),
        (("a/x", "a/x"), ("one/report.json", "two/report.json")),
    ],
)
def test_each_report_is_paired_with_its_trajectories(tmp_path, models, reports):
    for run, model in zip(("one", "two"), models, strict=True):
        write_trajectories(tmp_path / run, {"t": "Submitted"}, model)
    write_report(tmp_path / reports[0], failed=["t"])
    write_report(tmp_path / reports[1], ["t"])
    write_report(tmp_path / "gold.check.json", ["t"])
    actual = sorted(
        (record.run, record.outcome, bool(record.warning))
        for record in read_valid_results(tmp_path).records
    )
    assert actual == [
        ("gold.check", "solved", True),
        ("one", "failed", False),
        ("two", "solved", False),
    ]


def test_ambiguous_pairing_is_noted_or_rejected(tmp_path):
    write_trajectories(tmp_path / "one", {"t": "Submitted"})
    write_report(tmp_path / "other.n.json", ["t"])
    assert "does not name that run's model" in read_notes(tmp_path)
    write_report(tmp_path / "recheck.json", failed=["t"])
    assert "recheck.json: overrides" in read_notes(tmp_path)
    write_trajectories(tmp_path / "two", {"t": "Submitted"})
    assert "other.n.json: may grade" in read_problems(tmp_path)


def test_structured_failure_reason_is_stored_as_json(tmp_path):
    id_lists = {"resolved_ids": [], "unresolved_ids": ["a"], "infra_failure_ids": ["a"]}
    write_file(tmp_path / "night.json", id_lists | {"failure_reasons": {"a": {"kind": "oom"}}})
    [record] = read_valid_results(tmp_path).records
    assert (record.outcome, record.reason) == ("error", '{"kind":"oom"}')
