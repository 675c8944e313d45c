"""Parse the output of SWE-bench's harness: a run report, and a directory per instance."""

import os
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import msgspec

from forgestore.results.parsers import json_values, paths
from forgestore.results.record import Outcome

REPORT_FILENAME = "report.json"
LOG_FILENAME = "run_instance.log"
EMPTY_PATCH_REASON = "the patch is empty"

_NOT_APPLIED_REASON = "the patch did not apply"
_NO_REPORT_REASON = "the harness made no report"


class Evaluation(msgspec.Struct, frozen=True):
    """One run of SWE-bench's harness, with grades at `location`. `name` is `MODEL.RUN_ID`."""

    location: str
    name: str
    model: str | None = None


class Grade(msgspec.Struct, frozen=True):
    """One instance's outcome.

    `is_outage` marks an error attributed to the environment. `has_empty_patch` marks a failure
    whose only known cause is an empty patch.
    """

    path: str
    evaluation: Evaluation
    task_id: str
    outcome: Outcome
    reason: str | None = None
    is_outage: bool = False
    has_empty_patch: bool = False


class _RunReport(msgspec.Struct):
    resolved_ids: list[str]
    unresolved_ids: list[str]
    empty_patch_ids: list[str] = []
    error_ids: list[str] = []
    failed_ids: list[str] = []  # evaluations that failed in sb-cli
    infra_failure_ids: list[str] = []
    failure_reasons: dict[str, Any] = {}


class _TestStatus(msgspec.Struct):
    failure: list[msgspec.Raw] = []


class _InstanceReport(msgspec.Struct):
    resolved: bool
    patch_exists: bool = True
    patch_successfully_applied: bool = True
    infra_failure: bool = False
    infra_failure_reason: str | None = None
    tests_status: dict[str, _TestStatus] | None = None


def parse_run_report(data: bytes, path: str) -> list[Grade]:
    """Parse a run report. Instances that are pending or have no prediction get no grade."""
    report = json_values.decode_json(data, _RunReport)
    report_path = PurePath(path)
    evaluation = Evaluation(path, paths.derive_run_name(str(report_path.parent), report_path.stem))
    if conflicting_ids := set(report.resolved_ids) & set(report.unresolved_ids):
        raise ValueError(f"it has {min(conflicting_ids)} as both resolved and unresolved")
    id_groups: list[tuple[list[str], Outcome, str | None]] = [
        (report.unresolved_ids, "failed", None),
        (report.empty_patch_ids, "failed", EMPTY_PATCH_REASON),
        (report.error_ids + report.failed_ids, "error", _NO_REPORT_REASON),
        (report.infra_failure_ids, "error", "its environment failed"),
        (report.resolved_ids, "solved", None),
    ]
    outage_ids = set(report.infra_failure_ids)
    grades = {}
    for task_ids, outcome, default_reason in id_groups:
        is_empty_patch_group = task_ids is report.empty_patch_ids
        for task_id in task_ids:
            reported_reason = json_values.format_reason(report.failure_reasons.get(task_id))
            grades[task_id] = Grade(
                path,
                evaluation,
                task_id,
                outcome,
                reported_reason or default_reason,
                is_outage=task_id in outage_ids,
                has_empty_patch=is_empty_patch_group and not reported_reason,
            )
    return list(grades.values())


def parse_instance_report(data: bytes, path: str, *, is_keyed: bool) -> list[Grade]:
    """Parse an instance report. Unless `is_keyed`, its directory name is the instance id."""
    if is_keyed:
        reports = json_values.decode_json(data, dict[str, _InstanceReport])
    else:
        reports = {PurePath(path).parent.name: json_values.decode_json(data, _InstanceReport)}
    return list(_iter_grades(reports, path))


def parse_instance_log(data: bytes, path: str) -> Grade:
    """Grade an instance that has a log but no report.

    The harness reports a patch that does not apply as an error, but it is the agent's failure.
    """
    task_id = PurePath(path).parent.name
    evaluation = _identify_evaluation(path, task_id)
    if b">>>>> Patch Apply Failed" in data:
        return Grade(path, evaluation, task_id, "failed", _NOT_APPLIED_REASON)
    return Grade(path, evaluation, task_id, "error", _NO_REPORT_REASON)


def _iter_grades(reports: Mapping[str, _InstanceReport], path: str) -> Iterator[Grade]:
    for task_id, report in reports.items():
        common_fields = path, _identify_evaluation(path, task_id), task_id
        if report.resolved:
            yield Grade(*common_fields, "solved")
        elif report.infra_failure:
            yield Grade(*common_fields, "error", report.infra_failure_reason, is_outage=True)
        elif report.infra_failure_reason:
            yield Grade(*common_fields, "failed", report.infra_failure_reason)
        elif not report.patch_exists:
            yield Grade(*common_fields, "failed", EMPTY_PATCH_REASON, has_empty_patch=True)
        else:
            yield Grade(*common_fields, "failed", _describe_failure(report))


def _describe_failure(report: _InstanceReport) -> str | None:
    if not report.patch_successfully_applied:
        return f"{_NOT_APPLIED_REASON}, or the tests did not run"
    tests = report.tests_status or {}
    failure_counts = {
        group: len(tests[group].failure)
        for group in ("FAIL_TO_PASS", "PASS_TO_PASS")
        if group in tests
    }
    descriptions = [
        f"{failure_count} of {group} failed"
        for group, failure_count in failure_counts.items()
        if failure_count
    ]
    return ", ".join(descriptions) or None


def _identify_evaluation(path: str, task_id: str) -> Evaluation:
    directory = paths.get_run_directory(path, task_id)
    match directory.split(os.sep)[-3:]:
        case ["run_evaluation", run_id, model]:
            return Evaluation(directory, f"{model}.{run_id}", model.replace("__", "/"))
        case _ if directory == os.path.dirname(path):
            return Evaluation(path, paths.derive_run_name(directory, PurePath(path).stem))
        case _:
            return Evaluation(directory, paths.derive_run_name(directory))
