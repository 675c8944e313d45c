"""The `build` command: plan the missing images, build them in waves, and summarize."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
from msgspec.structs import replace

from forgestore.base.seal_mode import Mode
from forgestore.errors import ForgestoreError, Problem, UsageError
from forgestore.image.engine import builder
from forgestore.operations.build import plan
from forgestore.operations.build.image_builder import ImageBuilder
from forgestore.operations.build.job import BuildJob
from forgestore.operations.jobs.job import JobOutcome
from forgestore.operations.jobs.runner import ExecutorOptions, clean_engine, run_job
from forgestore.operations.workspace import Workspace
from forgestore.task.record import Task


class Built(msgspec.Struct, frozen=True):
    """The result of `Store.build`.

    `frozen` counts the tasks that the build froze, and `unchanged` those that already were frozen.
    `failed` contains the reason for each other task. `leaks` lists the tasks that were rejected for
    a leak.
    """

    revision: str | None
    frozen: int
    unchanged: int
    failed: list[Problem]
    leaks: list[str]
    verdicts: dict[str, int]
    notes: list[Problem]


@dataclass(frozen=True)
class BuildOptions:
    rebuild: bool = False
    network: str | None = None
    seal: Mode = "auto"
    allow_leaks: bool = False

    def __post_init__(self) -> None:
        if self.network not in (None, "none", "default", "host"):
            raise UsageError(f"invalid --network {self.network!r}", "use none, default or host")


def build_tasks(
    workspace: Workspace,
    tasks: Sequence[Task],
    options: BuildOptions,
    executor_options: ExecutorOptions,
) -> Built:
    if not tasks:
        raise ForgestoreError("there is no task to build", "`forgestore ls` lists the tasks")
    pending_tasks = [task for task in tasks if options.rebuild or task.state != "frozen"]
    failures = dict[str, list[Problem]]()
    build_plans = []
    for build_plan in plan.plan_builds(workspace, pending_tasks, rebuild=options.rebuild):
        task_id = build_plan.task.task_id
        if build_plan.error is not None:
            failures[task_id] = [Problem(task_id, f"cannot be built: {build_plan.error}")]
        elif build_plan.requests or build_plan.task.state != "frozen":
            build_plans.append(build_plan)
    if executor_options.ray_address is None:
        requests = [request for build_plan in build_plans for request in build_plan.requests]
        clean_engine(needs_engine=bool(requests))
        if not all(request.reference for request in requests):
            builder.find_docker_cli()  # fail once, not for every task
    # Sort by base image, so that a worker loads each base once.
    build_plans.sort(key=lambda build_plan: build_plan.task.env_id or "")
    image_builder = ImageBuilder(options.network, use_cache=not options.rebuild)
    revision = workspace.history.read_refs().main
    outcome = JobOutcome()
    for groups in plan.schedule_waves(build_plans):
        built_images = {
            key: image_id
            for key, image_id in outcome.built_images.items()
            if image_id in outcome.images
        }
        job = BuildJob(
            image_builder, options.seal, options.rebuild, options.allow_leaks, built_images
        )
        revision, wave_outcome = run_job(workspace, "build", job, groups, executor_options)
        outcome.merge_outcome(wave_outcome)
    failures |= outcome.failures | outcome.leaks
    audits = (outcome.audits.get(new_task.digest) for _, new_task in outcome.tasks.values())
    verdict_counts = Counter[str](audit.verdict for audit in audits if audit)
    return Built(
        revision=revision,
        frozen=len(outcome.tasks),
        unchanged=len(tasks) - len(outcome.tasks) - len(failures),
        failed=[
            replace(problem, tasks=(task_id,))
            for task_id in sorted(failures)
            for problem in failures[task_id]
        ],
        leaks=sorted(outcome.leaks),
        verdicts=dict(sorted(verdict_counts.items())),
        notes=[note for task_id in sorted(outcome.notes) for note in outcome.notes[task_id]],
    )
