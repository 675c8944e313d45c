"""Select each task's seal mode, and refuse a seal that would break the task."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from forgestore.base.seal_mode import Mode
from forgestore.errors import ForgestoreError, Problem
from forgestore.fs.protocol import FileSystem
from forgestore.leaks.seal import git_usage
from forgestore.leaks.seal.plan import SealPlan, StagingPathFactory
from forgestore.leaks.seal.planner import SealPlanner
from forgestore.leaks.task_spec import TaskSpec

BROKEN_TASK_HINT = (
    "put the files that the task takes from git into its tests/ or solution/, as files or a patch. "
    'Set seal = "off" under [metadata.forgestore] only if the task is about git itself and its '
    "solution is not in the history"
)


@dataclass(frozen=True)
class SealDecision:
    """The seal mode and plan for one task. The task is refused if `problems` is not empty.

    Tasks with the same mode and workdir share one plan.
    """

    mode: Mode
    plan: SealPlan | None
    problems: list[Problem] = field(default_factory=list)

    def require_plan(self) -> SealPlan | None:
        """Return `plan`, or raise ForgestoreError if it would break the task."""
        if self.problems:
            raise ForgestoreError("sealing would break the task", BROKEN_TASK_HINT, self.problems)
        return self.plan


@dataclass
class SealModeSelector:
    """Selects a seal mode and builds a plan for each task that uses one file system.

    `workdir` is None if tasks cannot override it, because the target is a directory and is itself
    the workdir. `previous_mode` is the mode in which `files` were already sealed.
    """

    files: FileSystem
    root: str
    workdir: str | None
    create_staging_path: StagingPathFactory
    check_history_leaks: Callable[[TaskSpec], bool | None]
    environment: Sequence[str] = ()
    previous_mode: Mode = "off"

    def select_modes(self, specs: Sequence[TaskSpec], mode: Mode) -> list[SealDecision]:
        specs = list(map(self._add_external_references, specs))
        self._queried_ids = {
            object_id
            for spec in specs
            for object_id in git_usage.collect_object_ids(spec.git_references)
        }
        self._plans: dict[tuple[str, Mode], SealPlan] = {}
        return [self._decide_mode(spec, spec.mode or mode) for spec in specs]

    def _add_external_references(self, spec: TaskSpec) -> TaskSpec:
        files = self.files if self.workdir else None  # absolute paths escape a directory
        variables = [*self.environment, *spec.variables]
        references = git_usage.find_external_references(spec.git_references, files, variables)
        return spec._replace(git_references=(*spec.git_references, *references))

    def _decide_mode(self, spec: TaskSpec, mode: Mode) -> SealDecision:
        if mode == "off":
            return SealDecision(mode, None)
        if mode == "auto":
            return self._decide_auto_mode(spec)
        plan = self._get_plan(spec.resolve_workdir(self.root, self.workdir), mode)
        broken_references = git_usage.find_broken_references(
            spec.git_references, plan, mode, previous_mode=self.previous_mode
        )
        problems = [
            Problem(f"{spec.task_id}/{problem.path}", problem.reason)
            for problem in broken_references
        ]
        return SealDecision(mode, plan, problems)

    def _decide_auto_mode(self, spec: TaskSpec) -> SealDecision:
        """Select `history` or `squash` mode for a task whose mode is `auto`.

        History is kept if it is proven safe, or if the task needs it and no leak is found.
        """
        history_leaks = self.check_history_leaks(spec) if spec.audit_input else False
        if history_leaks is not False:
            squash_decision = self._decide_mode(spec, "squash")
            if not squash_decision.problems:
                return squash_decision
            if history_leaks:
                reason = "has its solution in the history, which must be removed"
                leak_problem = Problem(spec.task_id, reason)
                return replace(squash_decision, problems=[leak_problem, *squash_decision.problems])
        return self._decide_mode(spec, "history")

    def _get_plan(self, workdir: str, mode: Mode) -> SealPlan:
        workdir = self.files.resolve_path(workdir) or workdir
        if (workdir, mode) not in self._plans:
            planner = SealPlanner(
                self.files, self.root, workdir, mode, self.create_staging_path, self._queried_ids
            )
            self._plans[workdir, mode] = planner.build_plan()
        return self._plans[workdir, mode]
