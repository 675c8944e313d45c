"""Detect a result file's format from its structure, and parse it."""

import io
import json
import os
import re
from collections.abc import Iterator, Mapping
from itertools import chain
from pathlib import PurePath
from typing import Any

import msgspec

from forgestore.results.parsers import (
    harbor,
    json_values,
    mini_swe_agent,
    paths,
    plain,
    swebench,
    taskforge,
)
from forgestore.results.record import ParsedAttempt, ParsedResults

type _ShallowJson = dict[str, msgspec.Raw] | list[msgspec.Raw]
_RESULT_FILENAME = re.compile("result|report", re.IGNORECASE)


class NoResultsError(ValueError):
    """Raised for a file that is not in a result format. A corrupt result file does not raise it."""


class JobSummaryError(NoResultsError):
    """Raised for the summary file that Harbor writes for each job."""


class ParsedResultFile(ParsedResults, frozen=True):
    """The parsed contents of a result file. Trajectories and grades are joined later."""

    trajectories: list[mini_swe_agent.Trajectory] = msgspec.field(default_factory=list)
    grades: list[swebench.Grade] = msgspec.field(default_factory=list)


def parse_result_file(path: str) -> ParsedResultFile:
    """Parse the file at `path`. Raise `OSError` or `ValueError` if that fails."""
    data = json_values.read_file(path)
    name = os.path.basename(path)
    parsed_file = ParsedResultFile()
    if name == swebench.LOG_FILENAME:
        return ParsedResultFile(grades=[swebench.parse_instance_log(data, path)])
    if name == taskforge.GATE_FILENAME:
        task_id = _get_package_id(PurePath(path).parent)
        return ParsedResultFile(taskforge.parse_gate(data, path, task_id))
    if name.endswith(mini_swe_agent.TRAJECTORY_SUFFIX):
        return ParsedResultFile(trajectories=[mini_swe_agent.parse_trajectory(data, path)])
    target_type: Any = _ShallowJson
    try:
        document: _ShallowJson = json_values.decode_json(data, target_type)
    except ValueError as error:
        _read_json_lines(data, path, error, parsed_file)
        return parsed_file
    if isinstance(document, list):
        _read_rows(json_values.decode_json(data, list[Any]), {}, path, parsed_file)
    else:
        _read_object(document, data, path, parsed_file)
    return parsed_file


def _read_object(
    raw_fields: Mapping[str, msgspec.Raw], data: bytes, path: str, parsed_file: ParsedResultFile
) -> None:
    if "task_name" in raw_fields and "agent_info" in raw_fields:
        parsed_file.records.append(harbor.parse_trial(data, path, parsed_file.notes))
    elif "resolved_ids" in raw_fields:
        parsed_file.grades.extend(swebench.parse_run_report(data, path))
    elif "info" in raw_fields and "messages" in raw_fields:
        parsed_file.trajectories.append(mini_swe_agent.parse_trajectory(data, path))
    elif _is_taskforge_run(raw_fields, path):
        fields = _decode_fields(raw_fields, "task_id")
        parsed_file.records.append(_parse_taskforge_run(fields, data, path, parsed_file))
    elif isinstance(rows := _decode_fields(raw_fields, "results").get("results"), list):
        fields = _decode_fields(raw_fields, "model", "agent")
        defaults = {key: value for key, value in fields.items() if type(value) is str}
        _read_rows(rows, defaults, path, parsed_file)
    elif plain.is_record(dict(raw_fields)):
        _read_rows([json_values.decode_json(data, dict[str, Any])], {}, path, parsed_file)
    elif "resolved" in raw_fields and "patch_successfully_applied" in raw_fields:
        parsed_file.grades.extend(swebench.parse_instance_report(data, path, is_keyed=False))
    elif raw_fields and _is_instance_report(next(iter(raw_fields.values()))):
        parsed_file.grades.extend(swebench.parse_instance_report(data, path, is_keyed=True))
    elif "n_total_trials" in raw_fields:
        raise JobSummaryError("only summarizes a Harbor job; pass the job's directory")
    else:
        raise NoResultsError("contains no results in a supported format")


def _decode_fields(raw_fields: Mapping[str, msgspec.Raw], *field_names: str) -> dict[str, Any]:
    return {
        key: json_values.decode_json(bytes(raw_fields[key]), object)
        for key in field_names
        if key in raw_fields
    }


def _is_taskforge_run(raw_fields: Mapping[str, msgspec.Raw], path: str) -> bool:
    has_outcome = "verdict" in raw_fields or "stopped_because" in raw_fields
    return has_outcome and os.path.basename(path) == taskforge.RESULT_FILENAME


def _is_instance_report(raw_value: msgspec.Raw) -> bool:
    report = json_values.decode_json(bytes(raw_value), object)
    return isinstance(report, dict) and isinstance(report.get("resolved"), bool)


def _read_rows(
    rows: list[Any], defaults: Mapping[str, Any], path: str, parsed_file: ParsedResultFile
) -> None:
    if not any(map(plain.is_record, rows)):
        raise NoResultsError("has no record with a task_id and a status or a reward")
    plain.parse_rows(enumerate(rows, 1), "record", defaults, path, parsed_file)


def _read_json_lines(
    data: bytes, path: str, document_error: ValueError, parsed_file: ParsedResultFile
) -> None:
    """Parse `data` as JSON lines, if its first line is a record.

    Checking only the first line avoids parsing an entire trace or data set.
    """
    rows = _decode_lines(data)
    try:
        line_number, first_row = next(rows)
    except ValueError, StopIteration:
        reason = f"is not JSON: {document_error}" if data.strip() else "is empty"
        if _RESULT_FILENAME.search(os.path.basename(path)) or re.search(rb'_ids?"', data):
            raise ValueError(f"it {reason}") from None
        raise NoResultsError(reason) from None
    if not plain.is_record(first_row):
        raise NoResultsError(f"has no task_id with a status or a reward in line {line_number}")
    plain.parse_rows(chain([(line_number, first_row)], rows), "line", {}, path, parsed_file)


def _decode_lines(data: bytes) -> Iterator[tuple[int, object]]:
    lines = io.TextIOWrapper(io.BytesIO(data), json.detect_encoding(data))
    for line_number, line in enumerate(lines, 1):
        try:
            if text := line.strip().removeprefix("\ufeff"):  # `cat` keeps each file's BOM
                yield line_number, json_values.decode_json(text, object)
        except ValueError:
            raise ValueError(f"line {line_number} is not JSON") from None


def _parse_taskforge_run(
    fields: Mapping[str, Any], data: bytes, path: str, parsed_file: ParsedResultFile
) -> ParsedAttempt:
    directory = PurePath(path).parent
    package = directory.parent.parent
    is_in_runs = directory.parent.name == taskforge.RUNS_DIRECTORY
    task_id = fields.get("task_id")
    if is_in_runs and (os.path.exists(package / "task.toml") or not isinstance(task_id, str)):
        task_id = _get_package_id(package)
    if not isinstance(task_id, str):
        raise ValueError("it has no task_id, and is not in TASK/runs/NAME/")
    record = taskforge.parse_result(data, path, task_id, directory.name)
    trace = paths.resolve_contained_file(
        str(directory), taskforge.TRACE_FILENAME, parsed_file.notes
    )
    return msgspec.structs.replace(record, trace=trace)


def _get_package_id(directory: PurePath) -> str:
    """Return a package's task id. In an offline pack, it is `ID` for the package `ID/task/`."""
    is_nested = directory.name == "task" and os.path.exists(directory.parent / "image.json")
    return directory.parent.name if is_nested else directory.name
