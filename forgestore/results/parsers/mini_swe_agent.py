"""Parse a mini-swe-agent trajectory, which has an exit status but no reward."""

import os
from typing import Any

import msgspec

from forgestore.results.parsers import json_values
from forgestore.results.record import Outcome

AGENT_NAME = "mini-swe-agent"
TRAJECTORY_SUFFIX = ".traj.json"

_OUTCOME_BY_EXIT_STATUS: dict[str, Outcome | None] = {
    "submitted": None,
    "limitsexceeded": "stopped",
    "timeexceeded": "stopped",
    "contextwindowexceedederror": "stopped",
    "repeatedformaterror": "failed",
}


class Trajectory(msgspec.Struct, frozen=True):
    """A parsed trajectory.

    `outcome` is None if only a report can determine it. `is_empty` means an empty submission.
    """

    path: str
    task_id: str
    status: str | None
    outcome: Outcome | None
    reason: str | None
    is_empty: bool
    model: str | None
    steps: int | None


class _ModelConfig(msgspec.Struct):
    model_name: str | None = None


class _TrajectoryConfig(msgspec.Struct):
    model: _ModelConfig | None = None


class _TrajectoryInfo(msgspec.Struct):
    exit_status: str | None = None
    exception_str: str | None = None
    submission: str | None = None
    model_stats: dict[str, Any] | None = None
    config: _TrajectoryConfig | None = None


class _TrajectoryMessage(msgspec.Struct):
    role: str | None = None
    extra: _TrajectoryInfo | None = None


class _TrajectoryFile(msgspec.Struct):
    info: _TrajectoryInfo
    instance_id: str | int | None = None


def parse_trajectory(data: bytes, path: str) -> Trajectory:
    """Parse a trajectory file. Raise `ValueError` if it is invalid."""
    target_type: Any = _TrajectoryFile | list[_TrajectoryMessage]
    document: _TrajectoryFile | list[_TrajectoryMessage]
    document = json_values.decode_json(data, target_type)
    task_id = os.path.basename(path).removesuffix(".json").removesuffix(".traj")
    step_count: int | None
    if isinstance(document, list):
        info = (document[-1].extra if document else None) or _TrajectoryInfo()
        step_count = sum(message.role == "assistant" for message in document)
    else:
        info = document.info
        task_id = task_id if document.instance_id is None else str(document.instance_id)
        step_count = json_values.parse_count((info.model_stats or {}).get("api_calls"))
    outcome: Outcome | None
    reason: str | None
    if info.exit_status:
        outcome = _OUTCOME_BY_EXIT_STATUS.get(info.exit_status.lower(), "error")
        reason = ": ".join(filter(None, (info.exit_status, info.exception_str)))
    elif isinstance(document, list):
        outcome = None
        reason = None
    else:
        outcome = "error"
        reason = "it did not finish"
    model = info.config.model.model_name if info.config and info.config.model else None
    is_empty = info.submission is not None and not info.submission.strip()
    return Trajectory(path, task_id, info.exit_status, outcome, reason, is_empty, model, step_count)
