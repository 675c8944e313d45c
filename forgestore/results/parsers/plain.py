"""Parse generic result records, each with a task id and either a status or a reward."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import PurePath
from typing import Any

from forgestore.base.formatting import format_names
from forgestore.errors import Problem
from forgestore.results.parsers import json_values, paths
from forgestore.results.record import Outcome, ParsedAttempt, ParsedResults
from forgestore.results.verdicts import is_passing_reward

_STATUSES_BY_OUTCOME: dict[Outcome, tuple[str, ...]] = {
    "solved": ("solved", "passed", "pass", "resolved", "success"),
    "failed": ("failed", "fail", "failure", "unsolved", "not solved", "unresolved"),
    "stopped": ("stopped", "timeout", "timed out", "step limit", "budget exceeded"),
    "error": ("error", "errored", "infra error"),
}
_OUTCOME_BY_STATUS = {
    word: outcome for outcome, words in _STATUSES_BY_OUTCOME.items() for word in words
}
_SOLVED_FLAGS = ("solved", "resolved", "passed")
_MAX_REPORTED_ROWS = 5


def is_record(row: object) -> bool:
    required_key_groups = ("task_id", "instance_id"), ("status", "reward", *_SOLVED_FLAGS)
    return isinstance(row, dict) and not any(map(row.keys().isdisjoint, required_key_groups))


def parse_rows(
    rows: Iterable[tuple[int, object]],
    unit: str,
    defaults: Mapping[str, Any],
    path: str,
    results: ParsedResults,
) -> None:
    """Add the numbered `rows` to `results`, with `defaults` for missing fields.

    `unit` is the term for a row in messages, such as "line".
    """
    directory = os.path.dirname(path)
    run = paths.derive_run_name(directory, PurePath(path).stem)
    rows_by_error = defaultdict[str, list[int]](list)
    for row_number, row in rows:
        try:
            if not isinstance(row, dict):
                raise ValueError("is not a JSON object")
            results.records.append(_parse_record({**defaults, **row}, path, run, results.notes))
        except ValueError as error:
            rows_by_error[str(error)].append(row_number)
    for message, row_numbers in rows_by_error.items():
        listed_rows = format_names(row_numbers, _MAX_REPORTED_ROWS)
        results.problems.append(Problem(path, f"{unit} {listed_rows}: {message}"))


def _parse_record(
    row: Mapping[str, Any], path: str, run: str, notes: list[Problem]
) -> ParsedAttempt:
    task_id = _parse_identifier(row, "task_id") or _parse_identifier(row, "instance_id")
    if task_id is None:
        raise ValueError("has no task_id")
    raw_reward = row.get("reward")
    reward = json_values.parse_reward(raw_reward)
    if reward is None and str(raw_reward).lower() not in ("none", "", "nan", "inf", "-inf"):
        raise ValueError("its reward is not a number")
    return ParsedAttempt(
        path,
        run,
        task_id,
        _classify_outcome(row, reward),
        attempt=_parse_identifier(row, "attempt") or "1",
        harbor_digest=_parse_identifier(row, "harbor_digest"),
        reward=reward,
        model=_parse_identifier(row, "model"),
        agent=_parse_identifier(row, "agent"),
        steps=json_values.parse_count(row.get("steps")),
        reason=json_values.format_reason(row.get("reason") or row.get("error")),
        trace=_resolve_trace(row.get("trace"), path, notes),
    )


def _classify_outcome(row: Mapping[str, Any], reward: float | None) -> Outcome:
    flags = {row[key] for key in _SOLVED_FLAGS if isinstance(row.get(key), bool)}
    outcome: Outcome | None
    if (status := row.get("status")) is not None:
        normalized_status = str(status).strip().lower().replace("_", " ").replace("-", " ")
        outcome = _OUTCOME_BY_STATUS.get(normalized_status)
        if outcome is None:
            hint = "use solved, failed, stopped or error"
            raise ValueError(f"the status {status!r:.80} is unknown; {hint}")
    elif row.get("error"):
        outcome = "error"
    elif flags or reward is not None:
        is_solved = True in flags if flags else reward is not None and is_passing_reward(reward)
        outcome = "solved" if is_solved else "failed"
    elif "reward" in row:
        outcome = "error"
    else:
        raise ValueError("has no status, and no reward")
    # Partial rewards may pass.
    if reward is not None and (reward <= 0 or is_passing_reward(reward)):
        flags.add(is_passing_reward(reward))
    if outcome != "error" and flags - {outcome == "solved"}:
        raise ValueError(f"counts as {outcome}, but its reward or another field contradicts that")
    return outcome


def _parse_identifier(row: Mapping[str, Any], key: str) -> str | None:
    value = row.get(key)
    if value is None or isinstance(value, str):
        return value or None
    if type(value) is int or (type(value) is float and value.is_integer()):
        return str(int(value))
    raise ValueError(f"its {key} is not a string or an integer")


def _resolve_trace(name: object, path: str, notes: list[Problem]) -> str | None:
    if not name:
        return None
    directory = os.path.dirname(path)
    trace = paths.resolve_contained_file(directory, name, []) if isinstance(name, str) else None
    if trace is None:
        reason = "a trace was not kept, as it is not a file below this directory"
        notes.append(Problem(path, reason))
    return trace
