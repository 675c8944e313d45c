"""Scan and read packages in parallel."""

import stat
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING

import msgspec

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import sha256
from forgestore.base.encoding import to_json
from forgestore.base.progress import Progress
from forgestore.base.seal_mode import Mode
from forgestore.errors import Problem
from forgestore.image.names import ImageNameIndex, get_frozen_name
from forgestore.operations.ingest.pending_results import EmbeddedResult, read_embedded_results
from forgestore.storage.content.staging import StagingArea, open_sink
from forgestore.storage.content.writer import ContentSink
from forgestore.task import package
from forgestore.task.freeze import Freezer
from forgestore.task.record import AGENT_SLOT, ImageBinding, Task
from forgestore.task.scanner import DirectoryScan

if TYPE_CHECKING:
    from forgestore.leaks.task_spec import TaskSpec
    from forgestore.operations.ingest.import_constraints import ImportConstraints

_TYPICAL_PACKAGE_COST = 12 * process_pool.FILE_COST
_MAX_ESTIMATED_PACKAGES = 2 * process_pool.MIN_PARALLEL_COST // _TYPICAL_PACKAGE_COST
_TIMESTAMP_RESOLUTION_NS = 2_000_000_000
"""The coarsest file timestamp resolution in use. A newer file can change and keep its mtime."""

type PackageSource = tuple[str, bytes]
"""A task id and its package directory."""


class PackageReadResult(msgspec.Struct, frozen=True):
    """The task that a package contains, or the package's problems.

    `fingerprint` is set only if any later modification is certain to change it. `spec` is set if
    the task's agent uses a stored image.
    """

    task_id: str
    task: Task | None
    problems: list[Problem]
    notes: list[Problem] = []
    fingerprint: bytes | None = None
    spec: TaskSpec | None = None
    embedded_results: list[EmbeddedResult] = []


@dataclass(frozen=True)
class PackageReader:
    """Reads packages into tasks.

    Without `staging`, packages are only validated. `store_path` is excluded from a package that
    contains it. Without `image_names` no task can be frozen, so Dockerfiles and compose files are
    not parsed. `agent_image` applies to every task, and `explicit_images` contains image ids by
    task and slot. `constraints` contains the images and checksums that an imported layout declares
    for each task. `has_incoming_image` means that the image's bytes are supplied, so they can
    repair a stored image with the same id.
    """

    staging: StagingArea | None = None
    store_path: bytes = b""
    update_sums: bool = False
    labels: Mapping[str, str] = field(default_factory=dict)
    image_names: ImageNameIndex | None = None
    agent_image: str | None = None
    seal_mode: Mode = "auto"
    allow_leaks: bool = False
    previous_bindings: Mapping[str, Sequence[ImageBinding]] = field(default_factory=dict)
    explicit_images: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    sealed_images: Mapping[str, str] = field(default_factory=dict)
    constraints: Mapping[str, ImportConstraints] = field(default_factory=dict)
    has_incoming_image: bool = False

    @cached_property
    def _settings_digest(self) -> bytes:
        names = sorted(self.image_names.images.items()) if self.image_names else []
        settings = (
            self.update_sums,
            sorted(self.labels.items()),
            self.agent_image,
            self.has_incoming_image,
            self.seal_mode,
            self.allow_leaks,
            names,
        )
        return sha256(to_json(settings))

    def compute_fingerprints(
        self, sources: Sequence[PackageSource], progress: Progress
    ) -> dict[str, bytes]:
        """Return a digest of each package's file stats and of the settings that affect its task."""
        package_costs = [_TYPICAL_PACKAGE_COST // 4] * len(sources)
        report_progress = partial(progress, "Scanning")
        batches = process_pool.map_batches(
            self._fingerprint_batch, sources, package_costs, report_progress
        )
        return {task_id: fingerprint for batch in batches for task_id, fingerprint in batch.items()}

    def read_packages(
        self, sources: Sequence[PackageSource], progress: Progress
    ) -> list[PackageReadResult]:
        # Estimate costs only for a small batch, because a large batch always runs in parallel.
        should_estimate = len(sources) <= _MAX_ESTIMATED_PACKAGES
        package_costs = [
            self._estimate_cost(directory) if should_estimate else _TYPICAL_PACKAGE_COST
            for _, directory in sources
        ]
        read_results = []
        report_progress = partial(progress, "Reading")
        batches = process_pool.map_batches(
            self._read_batch, sources, package_costs, report_progress
        )
        for batch in batches:
            read_results += batch
            if self.staging:
                self.staging.sync_files()
        return sorted(read_results, key=lambda read_result: read_result.task_id)

    def _fingerprint_batch(self, sources: Sequence[PackageSource]) -> dict[str, bytes]:
        scans = ((task_id, self._scan_package(directory)) for task_id, directory in sources)
        return {
            task_id: self._compute_fingerprint(scan) for task_id, scan in scans if not scan.problems
        }

    def _read_batch(self, sources: Sequence[PackageSource]) -> list[PackageReadResult]:
        with open_sink(self.staging) as sink:
            return [self._read_package(*source, sink) for source in sources]

    def _read_package(self, task_id: str, directory: bytes, sink: ContentSink) -> PackageReadResult:
        cutoff_ns = time.time_ns() - _TIMESTAMP_RESOLUTION_NS
        scan = self._scan_package(directory)
        parsed_package = package.read_package(
            task_id, scan, sink, self._create_freezer(task_id), update_sums=self.update_sums
        )
        if parsed_package and task_id in self.constraints:
            violations = self.constraints[task_id].find_violations(parsed_package.source_tree)
            for path, reason in violations:
                scan.add_problem(path, reason, "checksum")
        is_stable = all(
            max(file_stat[2], file_stat[3]) < cutoff_ns for _, file_stat in scan.file_stats
        )
        spec = None
        if parsed_package and parsed_package.task.agent_image and task_id not in self.sealed_images:
            from forgestore.leaks.task_spec import build_spec, create_entry_reader

            read_entry = create_entry_reader(directory)
            spec = build_spec(
                task_id, parsed_package.source_tree, parsed_package.settings, read_entry
            )
        embedded_results = list[EmbeddedResult]()
        if parsed_package:
            embedded_results += read_embedded_results(
                task_id, parsed_package.source_tree, sink, parsed_package.notes
            )
        if parsed_package is None or scan.problems:
            return PackageReadResult(task_id, None, scan.problems)
        fingerprint = self._compute_fingerprint(scan) if is_stable else None
        return PackageReadResult(
            task_id,
            parsed_package.task,
            [],
            parsed_package.notes,
            fingerprint,
            spec,
            embedded_results,
        )

    def _create_freezer(self, task_id: str) -> Freezer | None:
        if self.image_names is None:
            return None
        previous_bindings = self.previous_bindings.get(task_id, ())
        explicit_images = self.explicit_images.get(task_id, {})
        if self.agent_image:
            explicit_images = {AGENT_SLOT: self.agent_image}
        freezer = Freezer(
            self.image_names.find_image_id,
            get_frozen_name,
            explicit_images,
            previous_bindings,
            self.sealed_images.get(task_id),
        )
        if task_id in self.constraints:
            return self.constraints[task_id].constrain_freezer(freezer)
        return freezer

    def _scan_package(self, directory: bytes) -> DirectoryScan:
        # A top-level `.git` is the author's repository, and is not part of the task.
        return DirectoryScan(directory, (b".git", self.store_path.removeprefix(directory + b"/")))

    def _compute_fingerprint(self, scan: DirectoryScan) -> bytes:
        return sha256(self._settings_digest + msgspec.msgpack.encode(scan.file_stats))[:16]

    def _estimate_cost(self, directory: bytes) -> int:
        file_sizes = [
            file_stat[1]
            for _, file_stat in self._scan_package(directory).file_stats
            if stat.S_ISREG(file_stat[0])
        ]
        return sum(file_sizes) + len(file_sizes) * process_pool.FILE_COST
