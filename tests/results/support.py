"""Helpers that write other tools' result files and parse them without a store."""

import json

from forgestore.base.progress import ignore_progress
from forgestore.results import discovery


def write_file(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(value if isinstance(value, bytes) else json.dumps(value, indent=2).encode())
    return path


def read_valid_results(*paths):
    results = discovery.read_results(paths, ignore_progress)
    assert not results.problems
    return results


def read_outcomes(*paths):
    records = read_valid_results(*paths).records
    outcome_by_task = {record.task_id: record.outcome for record in records}
    assert len(outcome_by_task) == len(records)
    return outcome_by_task


def read_problems(*paths):
    return "\n".join(map(str, discovery.read_results(paths, ignore_progress).problems))


def read_notes(*paths):
    return "\n".join(map(str, read_valid_results(*paths).notes))


def make_exception_info(exception_type, message="why"):
    return exception_type and {"exception_type": exception_type, "exception_message": message}


def write_trial(job, task, rewards=None, exception=None, *, agent="terminus-2", **fields):
    """Write a trial directory with the Harbor fields that the parser reads."""
    directory = job / f"{task}__{job.name}"
    result = {
        "task_name": f"org/named-{task}",
        "trial_name": directory.name,
        "task_id": {"path": f"/tasks/{task}"},
        "agent_info": {"name": agent, "model_info": {"name": "small", "provider": None}},
        "verifier_result": rewards and {"rewards": rewards},
        "exception_info": make_exception_info(exception),
    }
    write_file(directory / "trial.log", b"")
    write_file(directory / "result.json", result | fields)
    return directory


def write_taskforge_run(
    package, stop_reason="done", verdict="NOT SOLVED", timestamp="20260914T101500Z", **fields
):
    reward = {"reward": int(verdict == "SOLVED"), "pass": verdict == "SOLVED", "detail": "suite"}
    result = {
        "verdict": verdict,
        "stopped_because": stop_reason,
        "reward": reward,
        "verifier_rc": 0,
    }
    directory = package / f"runs/loop-small_v2_{timestamp}"
    write_file(directory / "trace.jsonl", b'{"task_id": "x", "status": "solved"}\n')
    details = {"model": "small", "harness": "loop", "steps": 7}
    write_file(directory / "result.json", result | details | fields)
    return directory
