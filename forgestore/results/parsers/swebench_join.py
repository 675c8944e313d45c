"""Join mini-swe-agent's trajectories with SWE-bench's grades of their patches."""

import os
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from forgestore.errors import Problem
from forgestore.results.parsers import mini_swe_agent, paths
from forgestore.results.parsers.mini_swe_agent import Trajectory
from forgestore.results.parsers.swebench import EMPTY_PATCH_REASON, Evaluation, Grade
from forgestore.results.record import ParsedAttempt, ParsedResults

type _TrajectoriesByRun = Mapping[str, Mapping[str, Trajectory]]
"""Trajectories by run directory, and then by task id."""

_REWARD_BY_OUTCOME = {"solved": 1.0, "failed": 0.0}
_GOLD_RUN_PREFIX = "gold."  # the harness's name for a run of the reference patches
_GOLD_RUN_WARNING = "counts as an attempt, though its name says that the gold patch was graded"
_EMPTY_PATCH_WARNING = (
    "counts as failed for its empty patch, which a limit or an API error can also cause; "
    "add the trajectories together with the report to distinguish these cases"
)


def join_results(
    trajectories: Iterable[Trajectory], grades: Iterable[Grade], results: ParsedResults
) -> None:
    """Add a record to `results` for each grade, and each trajectory with a known outcome."""
    batches = defaultdict[str, dict[str, Trajectory]](dict)
    for trajectory in trajectories:
        directory = paths.get_run_directory(trajectory.path, trajectory.task_id)
        if duplicate := batches[directory].get(trajectory.task_id):
            reason = f"has the same task as {duplicate.path}; put each run in its own directory"
            results.problems.append(Problem(trajectory.path, reason))
        batches[directory][trajectory.task_id] = trajectory
    evaluations = defaultdict[Evaluation, list[Grade]](list)
    for grade in grades:
        evaluations[grade.evaluation].append(grade)
    run_directories = _pair_evaluations(evaluations, batches, results)
    paired_grades = defaultdict[str, list[Grade]](list)
    unpaired_grades = defaultdict[str, list[Grade]](list)
    for evaluation, group_grades in evaluations.items():
        if evaluation in run_directories:
            paired_grades[run_directories[evaluation]] += group_grades
        else:
            unpaired_grades[evaluation.name] += group_grades
    for name, group_grades in unpaired_grades.items():
        merged_grades = _merge_grades(group_grades, results).values()
        results.records.extend(_build_record_from_grade(name, grade) for grade in merged_grades)
    for directory, batch in batches.items():
        name = paths.derive_run_name(directory)
        grade_by_task = _merge_grades(paired_grades[directory], results)
        was_graded = bool(grade_by_task)
        records = [
            _build_record_from_trajectory(name, trajectory, grade_by_task.get(task_id), was_graded)
            for task_id, trajectory in batch.items()
        ]
        results.records.extend(filter(None, records))
        results.records.extend(
            _build_record_from_grade(name, grade)
            for task_id, grade in grade_by_task.items()
            if task_id not in batch
        )
        if ungraded_count := records.count(None):
            reason = (
                f"no report grades {ungraded_count:,} of its trajectories, "
                "so they were not recorded"
            )
            results.notes.append(Problem(directory, f"{reason}; add both in one command"))


def _pair_evaluations(
    evaluations: Mapping[Evaluation, Sequence[Grade]],
    batches: _TrajectoriesByRun,
    results: ParsedResults,
) -> dict[Evaluation, str]:
    """Map each evaluation to the run directory of its model, or else the nearest run directory."""
    prefixes = {directory: _list_model_prefixes(batch) for directory, batch in batches.items()}
    best_matches = {}
    for evaluation, grades in evaluations.items():
        scores = {
            directory: (
                evaluation.name.startswith(prefixes[directory]),
                evaluation.name.endswith(f".{os.path.basename(directory)}"),
                len(os.path.commonpath([directory, evaluation.location])),
            )
            for directory, batch in batches.items()
            if any(grade.task_id in batch for grade in grades)
        }
        if scores and not evaluation.name.startswith(_GOLD_RUN_PREFIX):
            best_directory, *tied_directories = (
                directory for directory in scores if scores[directory] == max(scores.values())
            )
            best_matches[evaluation] = best_directory, scores[best_directory][0]
            if tied_directories:
                reason = (
                    f"may grade {best_directory} or {tied_directories[0]}; "
                    "add each run with its report separately"
                )
                results.problems.append(Problem(evaluation.location, reason))
    model_matched_directories = {
        directory for directory, matches_model in best_matches.values() if matches_model
    }
    run_directories = {
        evaluation: directory
        for evaluation, (directory, matches_model) in best_matches.items()
        if matches_model or directory not in model_matched_directories
    }
    for evaluation, directory in run_directories.items():
        models = [prefix.rpartition("__")[2][:-1] for prefix in prefixes[directory]]
        names_model = any(model in evaluation.name for model in models)
        if "." in evaluation.name and models and not names_model:
            reason = f"was paired with {directory}, though it does not name that run's model"
            results.notes.append(Problem(evaluation.location, reason))
    return run_directories


def _list_model_prefixes(batch: Mapping[str, Trajectory]) -> tuple[str, ...]:
    """Return the `MODEL.` prefix of the harness's evaluation name for each model."""
    models = {trajectory.model for trajectory in batch.values() if trajectory.model}
    return tuple(f"{model.replace('/', '__')}." for model in models)


def _merge_grades(grades: Iterable[Grade], results: ParsedResults) -> dict[str, Grade]:
    """Return the most informative grade of each task. On a conflict, use the later grade."""
    grade_by_task: dict[str, Grade] = {}
    for grade in grades:
        previous_grade = grade_by_task.get(grade.task_id, grade)
        if {previous_grade.outcome, grade.outcome} == {"solved", "failed"}:
            reason = f"overrides {previous_grade.evaluation.location} on {grade.task_id}"
            results.notes.append(Problem(grade.path, reason))
            previous_grade = grade
        best_grade = max(grade, previous_grade, key=_rank_grade)
        grade_with_model = grade if grade.evaluation.model else previous_grade
        grade_by_task[grade.task_id] = replace(best_grade, evaluation=grade_with_model.evaluation)
    return grade_by_task


def _rank_grade(grade: Grade) -> tuple[bool, ...]:
    return grade.outcome == "solved", grade.is_outage, grade.outcome == "failed", bool(grade.reason)


def _build_record_from_grade(run: str, grade: Grade) -> ParsedAttempt:
    warning = _EMPTY_PATCH_WARNING if grade.has_empty_patch else None
    return ParsedAttempt(
        grade.path,
        run,
        grade.task_id,
        grade.outcome,
        reward=_REWARD_BY_OUTCOME.get(grade.outcome),
        model=grade.evaluation.model,
        reason=grade.reason,
        warning=_GOLD_RUN_WARNING if run.startswith(_GOLD_RUN_PREFIX) else warning,
    )


def _build_record_from_trajectory(
    run: str, trajectory: Trajectory, grade: Grade | None, was_graded: bool
) -> ParsedAttempt | None:
    outcome = trajectory.outcome
    reason = trajectory.reason
    if grade and (outcome is None or (grade.outcome == "solved" and outcome != "error")):
        outcome = grade.outcome
        reason = grade.reason
    elif outcome is None and trajectory.is_empty and was_graded:  # the harness skips these
        outcome = "failed"
        reason = EMPTY_PATCH_REASON
    if outcome is None:
        return None
    return ParsedAttempt(
        trajectory.path,
        run,
        trajectory.task_id,
        outcome,
        reward=_REWARD_BY_OUTCOME.get(grade.outcome) if grade and outcome != "error" else None,
        model=trajectory.model,
        agent=mini_swe_agent.AGENT_NAME,
        steps=trajectory.steps,
        reason=reason,
        trace=trajectory.path,
    )
