"""Parse a Harbor trial. A retry reuses the trial's directory, and overwrites its result."""

import os
import re
from pathlib import Path
from typing import Any

import msgspec

from forgestore.errors import Problem
from forgestore.results.parsers import json_values, mini_swe_agent, paths
from forgestore.results.record import Arm, Outcome, ParsedAttempt
from forgestore.results.verdicts import is_passing_reward

_ARM_BY_AGENT: dict[str, Arm] = {"nop": "empty", "oracle": "oracle"}
_CRASH_ERROR = "NonZeroAgentExitCodeError"
_TIMEOUT_ERROR = "AgentTimeoutError"
_CRASH_WARNING = f"counts as failed, as in Harbor, though it ended in {_CRASH_ERROR}"
_LIMIT_ERRORS = {
    _TIMEOUT_ERROR,
    "ContextLengthExceededError",
    "ContextWindowExceededError",
    "OutputLengthExceededError",
    "OutputTokenExceededError",
}
_AGENT_ERRORS = {
    *_LIMIT_ERRORS,
    _CRASH_ERROR,
    "AgentSafetyRefusalError",
    "ContentPolicyViolationError",
}
"""The exception types that the agent causes. With any other type, the reward is not valid."""

_TAIL_BYTES = 4096
_TOTAL_STEPS = re.compile(rb'"total_steps":\s*(\d{1,9})\b[^\]]*\Z')  # not a subagent's total


class _ExceptionInfo(msgspec.Struct):
    exception_type: str
    exception_message: str = ""

    def get_effective_type(self, agent: str) -> str:
        """Return the exception type, or a timeout for a limit that is reported as another type.

        The oracle has its own timer, and Claude Code exits non-zero at its turn limit.
        """
        name = self.exception_type
        message = self.exception_message
        if agent == "oracle" and message.startswith("Command timed out"):
            return _TIMEOUT_ERROR
        return _TIMEOUT_ERROR if name == _CRASH_ERROR and "error_max_turns" in message else name

    @property
    def is_missing_solution(self) -> bool:
        return self.exception_message.startswith("Solution script not found")

    def __str__(self) -> str:
        if self.is_missing_solution:
            return "it has no solution"
        return f"{self.exception_type}: {self.exception_message}".removesuffix(": ")


class _VerifierResult(msgspec.Struct):
    rewards: dict[str, Any] | None = None


class _NamedObject(msgspec.Struct):
    name: str = ""
    path: str | None = None
    digest: str | None = None


class _AgentInfo(msgspec.Struct):
    name: str
    model_info: _NamedObject | None = None


class _TurnCounts(msgspec.Struct):
    n_episodes: Any = None
    max_turns: Any = None


class _AgentUsage(msgspec.Struct):
    metadata: _TurnCounts | None = None
    kwargs: _TurnCounts | None = None


class _TrialConfig(msgspec.Struct):
    agent: _AgentUsage | None = None


class _StepResult(msgspec.Struct, kw_only=True):
    step_name: str = ""
    agent_result: _AgentUsage | None = None
    verifier_result: _VerifierResult | None = None
    exception_info: _ExceptionInfo | None = None

    @property
    def reward(self) -> float | None:
        verifier = self.verifier_result
        return json_values.parse_reward(verifier.rewards) if verifier else None

    @property
    def turns(self) -> int | None:
        metadata = self.agent_result.metadata if self.agent_result else None
        return json_values.parse_count(metadata.n_episodes) if metadata else None


class _TrialResult(_StepResult, kw_only=True):
    task_name: str
    agent_info: _AgentInfo
    trial_name: str = ""
    task_id: _NamedObject | None = None
    config: _TrialConfig | None = None
    step_results: list[_StepResult] | None = None
    reward_valid: bool = True

    def list_exceptions(self) -> list[_ExceptionInfo]:
        """Return the exceptions of the trial and of its steps."""
        trial_and_steps = [self, *(self.step_results or [])]
        return [result.exception_info for result in trial_and_steps if result.exception_info]


class _TrialLockFile(msgspec.Struct):
    task: _NamedObject


def parse_trial(data: bytes, path: str, notes: list[Problem]) -> ParsedAttempt:
    """Parse a trial's `result.json` and its sibling files. Raise `ValueError` if invalid."""
    result = json_values.decode_json(data, _TrialResult)
    directory = os.path.dirname(path)
    task = _read_locked_task(directory) or result.task_id or _NamedObject()
    steps = result.step_results or [result]
    log_directories = [
        f"steps/{step.step_name}/agent" if step.step_name else "agent" for step in steps
    ]
    traces = [
        paths.resolve_contained_file(directory, f"{log_directory}/trajectory.json", notes)
        for log_directory in log_directories
    ]
    step_counts = [
        step.turns or _read_step_count(trace) for step, trace in zip(steps, traces, strict=True)
    ]
    outcome, reason = _classify_outcome(result)
    exceptions = result.list_exceptions()
    has_crashed = False
    if outcome == "failed":
        if stop := _detect_unreported_stop(result, directory, log_directories[-1], notes):
            outcome, reason = stop
        elif exceptions:
            has_crashed = exceptions[0].exception_type == _CRASH_ERROR
    model = result.agent_info.model_info
    return ParsedAttempt(
        path,
        os.path.basename(os.path.dirname(directory)),
        Path(task.name or task.path or "").name or Path(result.task_name).name,
        outcome,
        attempt=result.trial_name or os.path.basename(directory),
        harbor_digest=task.digest,
        reward=None if outcome == "error" else result.reward,
        model=model.name if model else None,
        agent=result.agent_info.name,
        steps=sum(filter(None, step_counts)) or None,
        reason=reason,
        trace=next(filter(None, reversed(traces)), None),
        arm=_ARM_BY_AGENT.get(result.agent_info.name),
        warning=_CRASH_WARNING if has_crashed else None,
        has_no_solution=len(exceptions) == 1 and exceptions[0].is_missing_solution,
    )


def _read_locked_task(directory: str) -> _NamedObject | None:
    path = Path(directory, "lock.json")
    if not path.is_file():
        return None
    try:
        return json_values.decode_json(path.read_bytes(), _TrialLockFile).task
    except ValueError as error:
        raise ValueError(f"its lock.json is corrupt: {error}") from None


def _classify_outcome(result: _TrialResult) -> tuple[Outcome, str | None]:
    trial_and_steps = [result, *(result.step_results or [])]
    exceptions = result.list_exceptions()
    message = "; ".join(map(str, exceptions)) or None
    exception_types = {
        exception.get_effective_type(result.agent_info.name) for exception in exceptions
    }
    if exception_types - _AGENT_ERRORS:
        return "error", message
    # Harbor omits a step without a reward from the mean, which may then be a full reward.
    if result.reward is None or any(step_result.reward is None for step_result in trial_and_steps):
        return "error", "; ".join(filter(None, ["the verifier gave no reward", message]))
    if not result.reward_valid:
        return "error", message or "Harbor marks its reward as invalid"
    if is_passing_reward(result.reward):
        return "solved", message
    return "stopped" if exception_types & _LIMIT_ERRORS else "failed", message


def _detect_unreported_stop(
    result: _TrialResult, directory: str, log_directory: str, notes: list[Problem]
) -> tuple[Outcome, str | None] | None:
    """Detect a stop that raises no exception in Harbor.

    Terminus and mini-swe-agent reach their step limits without raising an exception.
    """
    agent = result.config.agent if result.config else None
    max_turns = json_values.parse_count(agent.kwargs.max_turns) if agent and agent.kwargs else None
    steps = result.step_results or [result]
    if max_turns and any((step.turns or 0) >= max_turns for step in steps):
        return "stopped", f"it used all of its {max_turns} turns"
    trajectory_name = f"{log_directory}/mini-swe-agent.trajectory.json"
    if path := paths.resolve_contained_file(directory, trajectory_name, notes):
        try:
            trajectory = mini_swe_agent.parse_trajectory(json_values.read_file(path), path)
        except ValueError as error:
            notes.append(Problem(path, f"does not show how the agent ended: {error}"))
            return None
        if trajectory.status and trajectory.outcome:
            return trajectory.outcome, trajectory.reason
    return None


def _read_step_count(trace: str | None) -> int | None:
    """Read `total_steps` from the end of an ATIF trace, without parsing the rest."""
    if trace is None:
        return None
    with open(trace, "rb") as file:
        file.seek(max(os.path.getsize(trace) - _TAIL_BYTES, 0))
        match = _TOTAL_STEPS.search(file.read(_TAIL_BYTES))
    return int(match[1]) if match else None
