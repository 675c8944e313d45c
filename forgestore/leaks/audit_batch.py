"""Audit multiple tasks on multiple file systems in one scan."""

from functools import cached_property
from pathlib import Path

from forgestore.image.open_image import OpenImage
from forgestore.leaks.audit.agent_view import AgentView
from forgestore.leaks.audit.auditor import Auditor, AuditReport
from forgestore.leaks.task_spec import TaskSpec
from forgestore.leaks.view_builder import AgentViewBuilder
from forgestore.task.solution.fragments import AuditInput


class AuditBatch:
    """A batch of tasks to audit. Add all tasks before auditing, so that each file is read once."""

    def __init__(self, temp_directory: Path) -> None:
        self._temp_directory = temp_directory
        self._view_builders: dict[str | None, AgentViewBuilder] = {}
        self._inputs: list[tuple[AuditInput, AgentView]] = []
        self._task_indexes: dict[str, int] = {}

    def get_view_builder(self, image: OpenImage | None) -> AgentViewBuilder:
        image_id = image.id if image else None
        if image_id not in self._view_builders:
            self._view_builders[image_id] = AgentViewBuilder.from_image(image, self._temp_directory)
        return self._view_builders[image_id]

    def add_task(
        self, spec: TaskSpec, view_builder: AgentViewBuilder, *, is_built: bool = True
    ) -> None:
        self._task_indexes[spec.task_id] = len(self._inputs)
        view = view_builder.get_view(spec, is_built=is_built)
        self._inputs.append((spec.audit_input or AuditInput(), view))

    def audit_task(self, spec: TaskSpec, view_builder: AgentViewBuilder) -> AuditReport:
        task_index = self._task_indexes[spec.task_id]
        _, original_view = self._inputs[task_index]
        view = view_builder.get_view(spec, is_built=original_view.is_built)
        return self._auditor.audit_task(task_index, view)

    def check_history_leaks(self, spec: TaskSpec, view_builder: AgentViewBuilder) -> bool | None:
        """Return whether HEAD or its ancestors contain the solution, or None if unknown."""
        if not view_builder.get_view(spec).checkouts:
            return False
        return self.audit_task(spec, view_builder).history_leaks

    @cached_property
    def _auditor(self) -> Auditor:
        return Auditor(self._inputs)
