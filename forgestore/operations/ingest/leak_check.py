"""Seal and audit the agent image of each ingested task, and reject tasks that leak."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from msgspec.structs import replace

from forgestore.base.seal_mode import get_mode_rank
from forgestore.catalog.evidence import Audit, index_audits_by_digest
from forgestore.errors import AbsentError, DamageError, ForgestoreError, Problem
from forgestore.image.archive import ArchivedImage
from forgestore.image.compression import DecompressionBombError
from forgestore.image.open_image import ImageOpener, OpenImage
from forgestore.image.record import ImageRecord
from forgestore.leaks.audit.auditor import AuditReport
from forgestore.leaks.image_check import ImageChecker
from forgestore.leaks.seal_policy import BROKEN_TASK_HINT
from forgestore.leaks.task_spec import TaskSpec
from forgestore.operations.ingest.images import ingest_images
from forgestore.operations.ingest.layers import StagedImage
from forgestore.operations.ingest.package_reader import PackageReader, PackageReadResult
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.results.verdicts import LEAK_HINT

# The limits of one scan, which also bound the size of the temporary directory.
_MAX_GROUP_IMAGES = 8
_MAX_GROUP_TASKS = 256

type _ImageSource = ArchivedImage | ImageRecord
type _WorkItem = tuple[_ImageSource, list[TaskSpec]]


@dataclass
class LeakCheck:
    """Seals and audits the agent images of one transaction.

    `leaking_ids` are the tasks that were rejected for a leak. `rejection_hint` is the hint for the
    first task that was rejected.
    """

    transaction: IngestTransaction
    reader: PackageReader
    rejection_hint: str | None = None
    leaking_ids: set[str] = field(default_factory=set)
    _audits: list[Audit] = field(default_factory=list)
    _reports: dict[str, AuditReport] = field(default_factory=dict)
    _sealed_image_ids: dict[str, str] = field(default_factory=dict)
    _rejections: dict[str, list[Problem]] = field(default_factory=dict)
    notes: dict[str, list[Problem]] = field(default_factory=dict)

    def seal_and_audit(
        self,
        read_results: Sequence[PackageReadResult],
        directories: Mapping[str, bytes],
        incoming_images: Iterable[ArchivedImage],
    ) -> list[PackageReadResult]:
        """Return the read results, updated with the sealed images and the rejections."""
        images_by_id = {image.id: image for image in incoming_images}
        for group in _group_work(self._plan_work(read_results, images_by_id)):
            with self.transaction.create_temp_directory() as temp_directory:
                ingest_images(self.transaction, self._check_group(group, temp_directory))
        final_results = {
            read_result.task_id: read_result
            for read_result in [*read_results, *self._reread_packages(read_results, directories)]
        }
        for read_result in read_results:
            task_id = read_result.task_id
            initial_task = read_result.task
            spec = read_result.spec
            task = final_results[task_id].task
            report = self._reports.get(task_id)
            if not (initial_task and spec and task and report):
                continue
            if task.source_digest == initial_task.source_digest:
                self._audits.append(
                    Audit.from_findings(task, *report[:3], spec.mode or self.reader.seal_mode)
                )
            else:
                problem = Problem(task_id, "changed while it was audited")
                self._reject_task(task_id, [problem], "run the command again")
        self.transaction.audits |= index_audits_by_digest(self._audits)
        for task_id, notes in self.notes.items():
            final_result = final_results[task_id]
            final_results[task_id] = replace(final_result, notes=final_result.notes + notes)
        final_results |= {
            task_id: PackageReadResult(task_id, None, problems)
            for task_id, problems in self._rejections.items()
        }
        return list(final_results.values())

    def _plan_work(
        self,
        read_results: Sequence[PackageReadResult],
        incoming_images: Mapping[str, ArchivedImage],
    ) -> list[_WorkItem]:
        """Group the tasks to audit by image.

        A task that already passed with the same image and seal mode is not audited again.
        """
        workspace = self.transaction.workspace
        specs_by_image = defaultdict[str, list[TaskSpec]](list)
        tasks = [result.task for result in read_results if result.task and result.spec]
        audits = workspace.find_audits(tasks)
        for read_result in read_results:
            if read_result.task and read_result.spec:
                audit = audits.get(read_result.task.digest)
                seal_mode = read_result.spec.mode or self.reader.seal_mode
                is_incoming = read_result.task.agent_image in incoming_images
                if (
                    audit
                    and audit.verdict != "leak"
                    and audit.seal == seal_mode
                    and not is_incoming
                ):
                    self._audits.append(replace(audit, task_ids=(read_result.task_id,)))
                else:
                    specs_by_image[read_result.task.agent_image or ""].append(read_result.spec)
        sources: dict[str, _ImageSource] = dict(incoming_images)
        head = workspace.get_head()
        sources |= {
            image.id: image
            for image in workspace.catalog.get_images(head, specs_by_image.keys() - sources.keys())
        }
        return [
            (sources[image_id], specs[start_index : start_index + _MAX_GROUP_TASKS])
            for image_id, specs in specs_by_image.items()
            for start_index in range(0, len(specs), _MAX_GROUP_TASKS)
        ]

    def _check_group(self, group: list[_WorkItem], temp_directory: Path) -> list[StagedImage]:
        workspace = self.transaction.workspace
        image_opener = ImageOpener(temp_directory)
        opened_items = []
        workspace.fetcher.fetch_images(
            [source for source, _ in group if isinstance(source, ImageRecord)]
        )
        for source, specs in group:
            with self._reject_on_error(source, specs):
                if isinstance(source, ImageRecord):
                    open_image = image_opener.open_stored_image(workspace.content, source)
                else:
                    open_image = image_opener.open_archived_image(source)
                if open_image.file_system:
                    opened_items.append((source, open_image, specs))
        checker = ImageChecker([item[1:] for item in opened_items], temp_directory)
        staged_images = list[StagedImage]()
        for image_index, (source, open_image, specs) in enumerate(opened_items):
            workspace.progress("Sealing and auditing", image_index, len(opened_items))
            with self._reject_on_error(source, specs):
                staged_images += self._check_image(checker, image_index, source, open_image, specs)
        return staged_images

    def _check_image(
        self,
        checker: ImageChecker,
        image_index: int,
        source: _ImageSource,
        open_image: OpenImage,
        specs: list[TaskSpec],
    ) -> list[StagedImage]:
        unsealed_image = StagedImage.from_source(source, open_image.config_file)
        variants = dict[str, StagedImage]()
        outcomes = checker.seal_image(
            image_index, self.reader.seal_mode, previous_mode=unsealed_image.seal
        )
        for spec, (image, seal_choice) in zip(specs, outcomes, strict=True):
            task_id = spec.task_id
            if seal_choice.problems:
                self._reject_task(task_id, seal_choice.problems, BROKEN_TASK_HINT)
                continue
            report = checker.audit_task(spec, image)
            leaks = [
                finding.to_problem(task_id)
                for finding in report.findings
                if finding.verdict == "leak"
            ]
            if leaks and not self.reader.allow_leaks:
                self.leaking_ids.add(task_id)
                self._reject_task(task_id, leaks, LEAK_HINT)
                continue
            self._sealed_image_ids[task_id] = image.id
            self._reports[task_id] = report
            is_first_use = image.id not in variants
            seal_notes = seal_choice.plan.notes if seal_choice.plan and is_first_use else []
            self.notes[task_id] = leaks + seal_notes
            if image is not open_image or isinstance(source, ArchivedImage):
                variants.setdefault(image.id, unsealed_image.apply_seal(image, seal_choice.mode))
        return sorted(variants.values(), key=lambda variant: get_mode_rank(variant.seal))

    @contextmanager
    def _reject_on_error(self, source: _ImageSource, specs: list[TaskSpec]) -> Iterator[None]:
        """Reject the tasks in `specs` if opening or sealing the image `source` fails."""
        try:
            with (
                self.transaction.workspace.translate_read_errors(source)
                if isinstance(source, ImageRecord)
                else nullcontext()
            ):
                yield
        except AbsentError, DamageError, DecompressionBombError:
            raise
        except ForgestoreError as error:
            for task_id in (spec.task_id for spec in specs):
                causes = error.problems or [Problem(source.id, error.message)]
                problems = [cause.with_affected(tasks=[task_id]) for cause in causes]
                self._reject_task(task_id, problems, error.hint)

    def _reject_task(self, task_id: str, problems: Iterable[Problem], hint: str) -> None:
        self._rejections[task_id] = list(problems)
        self._sealed_image_ids.pop(task_id, None)
        self._reports.pop(task_id, None)
        if self.rejection_hint is None:
            self.rejection_hint = hint

    def _reread_packages(
        self, read_results: Sequence[PackageReadResult], directories: Mapping[str, bytes]
    ) -> list[PackageReadResult]:
        """Reread the packages whose image bindings the ingested images can change."""
        ingest = self.transaction
        assert self.reader.image_names
        image_names = self.reader.image_names.with_images(ingest.images, ingest.aliases.values())
        reader = dataclasses.replace(
            self.reader, image_names=image_names, sealed_images=dict(self._sealed_image_ids)
        )
        sources = [
            (task.task_id, directories[task.task_id])
            for task in (read_result.task for read_result in read_results)
            if task and (sealed_id := self._sealed_image_ids.get(task.task_id))
            # The image's aliases may resolve the task's other slots.
            if sealed_id != task.agent_image or (ingest.aliases and task.state == "unbuilt")
        ]
        return reader.read_packages(sources, ingest.workspace.progress)


def _group_work(work_items: list[_WorkItem]) -> Iterator[list[_WorkItem]]:
    group: list[_WorkItem] = []
    for work_item in work_items:
        group.append(work_item)
        task_count = sum(len(specs) for _, specs in group)
        if len(group) == _MAX_GROUP_IMAGES or task_count >= _MAX_GROUP_TASKS:
            yield group
            group = []
    if group:
        yield group
