"""The `pin` command: select a bench's tasks, audit those without a verdict, and pin them."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec.structs import asdict

from forgestore.catalog.bench import Bench
from forgestore.catalog.catalog import get_task_id
from forgestore.catalog.evidence import Audit
from forgestore.catalog.filter import drop_verdict_conditions
from forgestore.catalog.refs import TaskSelection
from forgestore.catalog.task_summary import get_default_verdict
from forgestore.errors import ForgestoreError
from forgestore.operations.pin import create
from forgestore.operations.pin.requirements import PinRequirements
from forgestore.operations.workspace import Workspace
from forgestore.task.record import Task


@dataclass(frozen=True)
class PinSelection:
    ref: str
    task_ids: Sequence[str]
    where: list[str]
    exclude: Sequence[str]
    ignore: Sequence[str]
    sample_size: int | None
    seed: int | str


class Trimmed(Bench, frozen=True):
    """A bench that was just pinned with `exclude`. `excluded` counts the omitted tasks."""

    excluded: int


def pin_bench(
    workspace: Workspace, name: str, criteria: PinSelection, requirements: PinRequirements
) -> Bench:
    create.validate_bench_name(name)
    selection = workspace.resolve_ref(criteria.ref)
    non_verdict_conditions = drop_verdict_conditions(criteria.where)
    candidates = workspace.filter_tasks(selection, criteria.task_ids, non_verdict_conditions)
    audits = None
    tasks = candidates
    if criteria.exclude:
        tasks = _exclude_overlapping(workspace, name, candidates, criteria)
    excluded_count = len(candidates) - len(tasks)
    if non_verdict_conditions != criteria.where:  # filtering by verdict requires auditing first
        audits = _run_missing_audits(workspace, selection, tasks)
        matches = workspace.filter_tasks(
            selection, criteria.task_ids, criteria.where, audits.values()
        )
        matching_ids = {task.task_id for task in matches}
        tasks = [task for task in tasks if task.task_id in matching_ids]
    if criteria.sample_size is not None:
        tasks = create.sample_tasks(tasks, criteria.sample_size, criteria.seed)
    audits = _run_missing_audits(workspace, selection, tasks) if audits is None else audits
    is_filtered = bool(
        criteria.task_ids or criteria.where or criteria.exclude or criteria.sample_size
    )
    bench = create.create_bench(
        name, selection, tasks, audits, requirements, is_filtered=is_filtered
    )
    return Trimmed(**asdict(bench), excluded=excluded_count) if criteria.exclude else bench


def _exclude_overlapping(
    workspace: Workspace, name: str, tasks: list[Task], criteria: PinSelection
) -> list[Task]:
    from forgestore.operations.query.overlap.match import find_overlap

    excluded_tasks = [
        task for ref in criteria.exclude for task in workspace.resolve_ref(ref).list_tasks()
    ]
    overlapping_ids = {
        match.task_id for match in find_overlap(workspace, tasks, excluded_tasks, criteria.ignore)
    }
    if tasks and len(overlapping_ids) == len(tasks):
        message = f"{name} would have no tasks: each overlaps {' or '.join(criteria.exclude)}"
        hint = "`forgestore overlap` has details, and `--ignore commit` lets tasks share a commit"
        raise ForgestoreError(message, hint)
    return [task for task in tasks if task.task_id not in overlapping_ids]


def _run_missing_audits(
    workspace: Workspace, selection: TaskSelection, tasks: list[Task]
) -> dict[str, Audit]:
    auditable_tasks = [task for task in tasks if not get_default_verdict(task)]
    audits = workspace.find_audits(auditable_tasks)
    if unaudited_tasks := [task for task in auditable_tasks if task.digest not in audits]:
        from forgestore.operations.audit import local

        return local.run_audits(workspace, selection, sorted(unaudited_tasks, key=get_task_id))[1]
    return {}
