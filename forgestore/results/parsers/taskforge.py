"""Parse swe-task-forge's `runs/NAME/result.json` and `GATE.json`. Neither has a public schema."""

import re
from typing import Any

from forgestore.results.parsers import json_values
from forgestore.results.record import Arm, Outcome, ParsedAttempt
from forgestore.results.verdicts import is_passing_reward

GATE_FILENAME = "GATE.json"
RUNS_DIRECTORY = "runs"
RESULT_FILENAME = "result.json"
TRACE_FILENAME = "trace.jsonl"

_ARMS: tuple[Arm, ...] = ("empty", "oracle")
_TIMESTAMP_SUFFIX = r"(?<=.)_(\d{4}-?\d\d-?\d\d_\d\d([-:]?\d\d){1,2}Z?|\d{4}[^_]*)$"
_ERROR_KEYS = ("error", "infra_error", "relay_error")
_IS_SOLVED_BY_VERDICT = {"solved": True, "not solved": False, "unsolved": False, "failed": False}
_MAX_MESSAGE_CHARACTERS = 300  # only this prefix is classified or quoted
_DONE_PATTERN = (
    r"done|finish(ed)?|submit(ted)?|completed?|end turn|final answer|gave up|no tool calls?"
)
_STOP_PATTERNS: tuple[tuple[Outcome, str], ...] = (
    (
        "failed",
        rf"^((agent|model|task) )?((said|called) )?({_DONE_PATTERN}|stop(ped)?|success)( :|$)",
    ),
    ("stopped", r"(step|turn|iteration)s? (limit|cap|budget)|context (window|length|limit)"),
    ("stopped", r"(max|maximum|out of|too many) ?(step|turn|iteration)s?|steplimit"),
    ("stopped", r"(steps|turns) (exhausted|exceeded)|^(reached )?(\d+ )?(steps|turns|limit)$"),
    ("stopped", r"context overflow|prompt (is )?too long"),
    ("failed", r"format errors?"),  # caused by the model
    ("error", r"relay|api|http|gateway|upstream|provider|proxy|rate limit(ed)?|quota|overloaded"),
    ("error", r"connect(ion)?|network|infra(structure)?|docker|unavailable|^(429|5\d\d)"),
    ("error", r"unreachable|unauthori[sz]ed|transport|econn[a-z]+|^40[13]"),
    ("error", r"(no|empty) (model )?(response|reply)"),
    ("error", r"(model|llm|request|read|verifier|setup) (call )?(time ?out|timed out)"),
    ("stopped", r"(time|clock|token|cost)s? (limit|cap|exceeded)|limits exceeded|budget"),
    ("stopped", r"wall ?clock"),
    ("stopped", r"(max|maximum|out of) (time|seconds|tokens|cost)|time ?out|timed out|deadline"),
    ("error", r"errors?|errored|exception|crash(ed)?|interrupt(ed)?|cancell?ed|killed|aborted"),
    ("error", r"(model|llm|request|call|harness|container|sandbox) (failed|failures?|died)"),
    ("failed", rf"^(?!.*\b(not|never|before|without)\b).*\b({_DONE_PATTERN})"),
)
"""Patterns that map an unsolved run's stop reason to an outcome, in order of precedence."""


def parse_result(data: bytes, source: str, task_id: str, directory_name: str) -> ParsedAttempt:
    """Parse the result file in `runs/<directory_name>/`. Raise `ValueError` if it is invalid."""
    fields = json_values.decode_json(data, dict[str, Any])
    error_messages = (_to_optional_string(fields.get(key)) for key in _ERROR_KEYS)
    error_message = next(filter(None, error_messages), None)
    stop_reason = _to_optional_string(fields.get("stopped_because"))
    reward = json_values.parse_reward(fields.get("reward"))
    verdict = _to_optional_string(fields.get("verdict"))
    reason = error_message or stop_reason
    warning = None
    stop_outcome = _classify_stop(reason) if reason else "failed"
    if verdict:
        is_solved = _IS_SOLVED_BY_VERDICT.get(_normalize_words(verdict))
    else:
        is_solved = reward is not None and is_passing_reward(reward)
    if verdict and is_solved is None:
        if (verdict_outcome := _classify_stop(verdict)) not in ("error", "stopped"):
            raise ValueError(
                f"its verdict {verdict[:_MAX_MESSAGE_CHARACTERS]!r} is not SOLVED or NOT SOLVED"
            )
        stop_outcome = stop_outcome if stop_outcome == "error" else verdict_outcome
    if not (verdict or stop_reason or error_message or "reward" in fields):
        raise ValueError("it has no verdict")
    outcome: Outcome
    if stop_outcome == "error" or (error_message and stop_outcome != "stopped"):
        outcome = "error"
    elif reward is not None and _contradicts_verdict(reward, is_solved):
        raise ValueError(f"its verdict is {verdict}, but its reward is {reward:g}")
    elif is_solved or stop_outcome == "stopped":
        outcome = "solved" if is_solved else "stopped"
    elif reward is None and ("reward" in fields or not verdict):
        outcome = "error"
        reason = "the verifier gave no reward"
    else:
        outcome = "failed"
        if stop_reason and stop_outcome is None:
            warning = (
                f"counts as failed, though the stop {stop_reason[:_MAX_MESSAGE_CHARACTERS]!r} "
                "is of no known kind"
            )
    return ParsedAttempt(
        source,
        re.sub(_TIMESTAMP_SUFFIX, "", directory_name),
        task_id,
        outcome,
        attempt=directory_name,
        reward=reward,
        model=_to_optional_string(fields.get("model")),
        agent=_to_optional_string(fields.get("harness")),
        steps=json_values.parse_count(fields.get("steps")),
        reason=warning or reason,
        warning=warning,
    )


def parse_gate(data: bytes, source: str, task_id: str) -> list[ParsedAttempt]:
    """Return a record for each arm that has a reward. Raise `ValueError` if there is none."""
    fields = json_values.decode_json(data, dict[str, Any])
    records = []
    for arm in _ARMS:
        arm_result = fields.get(arm)
        if not isinstance(arm_result, dict):
            continue
        reward = json_values.parse_reward(arm_result.get("reward"))
        if reward is None:
            continue
        outcome: Outcome = "solved" if is_passing_reward(reward) else "failed"
        record = ParsedAttempt(
            source, GATE_FILENAME, task_id, outcome, reward=reward, agent=GATE_FILENAME, arm=arm
        )
        records.append(record)
    if not records:
        raise ValueError("it has no reward under `empty` or `oracle`")
    return records


def _contradicts_verdict(reward: float, is_solved: bool | None) -> bool:
    """Return whether `reward` contradicts `is_solved`. A partial reward never does."""
    return reward <= 0 if is_solved else is_solved is False and is_passing_reward(reward)


def _classify_stop(stop_reason: str) -> Outcome | None:
    words = _normalize_words(stop_reason)
    for outcome, pattern in _STOP_PATTERNS:
        if re.search(rf"\b({pattern})(?!\w)", words):
            return outcome
    return None


def _normalize_words(text: str) -> str:
    """Convert `StepLimit`, `step_limit` and `STEP LIMIT` alike to `step limit`."""
    tokens = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+|:", text[:_MAX_MESSAGE_CHARACTERS])
    return " ".join(tokens).lower()


def _to_optional_string(value: object) -> str | None:
    return str(value) if value else None
