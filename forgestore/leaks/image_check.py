"""Seal images for the tasks that use them, and audit the sealed images."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from forgestore.base.seal_mode import Mode
from forgestore.errors import DamageError, ForgestoreError
from forgestore.fs import atomic
from forgestore.image.open_image import OpenImage
from forgestore.leaks.seal.apply.image import apply_plan
from forgestore.leaks.seal_policy import SealDecision, SealModeSelector
from forgestore.leaks.task_spec import TaskSpec

if TYPE_CHECKING:
    from forgestore.leaks.audit.auditor import AuditReport
    from forgestore.leaks.audit_batch import AuditBatch


class ImageSealResult(NamedTuple):
    """The result of sealing an image for one task. `image` is unchanged if the task is refused."""

    image: OpenImage
    decision: SealDecision


class ImageChecker:
    """Seals and audits images for their tasks. All the tasks share one scan."""

    def __init__(
        self, images: Sequence[tuple[OpenImage, Sequence[TaskSpec]]], temp_directory: Path
    ) -> None:
        self._images = images
        self._temp_directory = temp_directory

    def seal_image(
        self, image_index: int, mode: Mode, *, previous_mode: Mode = "off"
    ) -> list[ImageSealResult]:
        """Seal the image at `image_index`, and return one result for each of its tasks."""
        image, specs = self._images[image_index]
        if all((spec.mode or mode) == "off" for spec in specs):
            return [ImageSealResult(image, SealDecision("off", None))] * len(specs)

        def check_history_leaks(spec: TaskSpec) -> bool | None:
            batch = self._audit_batch
            return batch.check_history_leaks(spec, batch.get_view_builder(image))

        with atomic.create_temp_directory(self._temp_directory) as staging_directory:
            with verify_layers_on_error(image):
                selector = SealModeSelector(
                    image.file_system,
                    "/",
                    image.config.workdir,
                    lambda _: atomic.make_temp_path(staging_directory),
                    check_history_leaks,
                    image.config.environment,
                    previous_mode,
                )
                decisions = selector.select_modes(specs, mode)
            # Tasks with the same mode and workdir share a plan, which is applied only once.
            plans = {
                id(decision.plan): decision.plan
                for decision in decisions
                if decision.plan and not decision.problems
            }
            sealed_images = {
                plan_id: apply_plan(image, plan, self._temp_directory)
                for plan_id, plan in plans.items()
            }
        return [
            ImageSealResult(
                image if decision.problems else sealed_images.get(id(decision.plan), image),
                decision,
            )
            for decision in decisions
        ]

    def audit_task(self, spec: TaskSpec, image: OpenImage) -> AuditReport:
        return self._audit_batch.audit_task(spec, self._audit_batch.get_view_builder(image))

    @cached_property
    def _audit_batch(self) -> AuditBatch:
        from forgestore.leaks.audit_batch import AuditBatch

        batch = AuditBatch(self._temp_directory)
        for image, specs in self._images:
            for spec in specs:
                batch.add_task(spec, batch.get_view_builder(image))
        return batch


@contextmanager
def verify_layers_on_error(image: OpenImage) -> Iterator[None]:
    """Verify the layers of `image` after an error, since corruption is its most likely cause."""
    try:
        yield
    except DamageError:
        raise
    except ForgestoreError:
        for layer in image.layers:
            layer.verify_digest()
        raise
