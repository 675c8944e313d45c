"""`audit --target`: audit a directory, tar, image or container without a store."""

import os
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from msgspec.structs import replace

from forgestore.errors import translate_system_errors
from forgestore.image.archive import ImageArchive
from forgestore.image.open_image import ImageOpener, OpenLayer
from forgestore.leaks import task_spec
from forgestore.leaks.audit_batch import AuditBatch
from forgestore.leaks.target import open_target
from forgestore.leaks.task_spec import TaskSpec
from forgestore.leaks.view_builder import AgentViewBuilder
from forgestore.results.verdicts import Audited, Judged


def audit_target(
    target: str | os.PathLike[str], *, task: str | os.PathLike[str] | None = None
) -> Audited:
    """Search a directory, a tar, an image or a `container:NAME` for leaks.

    `task` is the directory of the task's package. Without it, the audit finds only git history that
    is unreachable from HEAD, and the verdict is never `clean`.
    """
    name = os.fspath(target)
    with translate_system_errors(), tempfile.TemporaryDirectory(prefix="forgestore-") as temp_name:
        spec = TaskSpec() if task is None else task_spec.read_spec(task)
        temp_directory = Path(temp_name)
        with open_target(name, temp_directory) as source:
            if isinstance(source, ImageArchive):
                builders = _create_view_builders(source, temp_directory)
                return Audited.from_tasks([_audit_task(spec, builder) for builder in builders])
            result = _audit_task(spec, AgentViewBuilder.from_target(source, temp_directory))
            if source.enclosing_checkout and result.verdict != "leak":
                reason = f"it is only part of the checkout {source.enclosing_checkout}"
                result = replace(result, verdict="unproven", reason=reason)
            return Audited.from_tasks([result])


def _create_view_builders(archive: ImageArchive, temp_directory: Path) -> list[AgentViewBuilder]:
    images = list(map(ImageOpener(temp_directory).open_archived_image, archive.images.values()))
    layers = {layer for image in images for layer in image.layers}
    with ThreadPoolExecutor() as executor:  # verify the layers before auditing them
        list(executor.map(OpenLayer.verify_digest, layers))
    return [AgentViewBuilder.from_image(image, temp_directory) for image in images]


def _audit_task(spec: TaskSpec, view_builder: AgentViewBuilder) -> Judged:
    batch = AuditBatch(view_builder.temp_directory)
    batch.add_task(spec, view_builder)
    report = batch.audit_task(spec, view_builder)
    return Judged(spec.task_id or None, report.verdict, report.reason, report.findings)
