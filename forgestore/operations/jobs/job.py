"""The job protocol. A job stores its content, and the caller commits its catalog changes."""

from collections.abc import Generator, Sequence
from dataclasses import dataclass, field, fields
from typing import Protocol

from forgestore.base.digest import format_digest
from forgestore.base.seal_mode import Mode
from forgestore.catalog import content_roots
from forgestore.catalog.content_roots import ContentRoot
from forgestore.catalog.evidence import Audit, BuildRecord, Gate
from forgestore.catalog.records import LogReference
from forgestore.errors import Problem
from forgestore.image.record import ImageAlias, ImageRecord
from forgestore.operations.workspace import Workspace
from forgestore.results.verdicts import Judged
from forgestore.storage.content.staging import StagingArea
from forgestore.task.record import Task


@dataclass
class JobOutcome:
    """The catalog changes and diagnostics that a job produced.

    `tasks` contains the version that the job received and the version that it produced. Keys are
    ids, except in `built_images`, which maps a request key and a seal mode to a stored image id.
    """

    tasks: dict[str, tuple[Task, Task]] = field(default_factory=dict)
    images: dict[str, ImageRecord] = field(default_factory=dict)
    built_images: dict[tuple[bytes, Mode], str] = field(default_factory=dict)
    aliases: dict[str, ImageAlias] = field(default_factory=dict)
    audits: dict[str, Audit] = field(default_factory=dict)
    builds: dict[str, BuildRecord] = field(default_factory=dict)
    gates: dict[str, Gate] = field(default_factory=dict)
    audit_results: dict[str, Judged] = field(default_factory=dict)
    failures: dict[str, list[Problem]] = field(default_factory=dict)
    leaks: dict[str, list[Problem]] = field(default_factory=dict)
    notes: dict[str, list[Problem]] = field(default_factory=dict)

    def merge_outcome(self, other: JobOutcome) -> None:
        for outcome_field in fields(self):
            getattr(self, outcome_field.name).update(getattr(other, outcome_field.name))

    def drop_unused_images(self) -> None:
        """Remove the images of rejected tasks."""
        used_ids = {image_id for _, task in self.tasks.values() for image_id in task.image_ids}
        self.images = {
            image_id: image for image_id, image in self.images.items() if image_id in used_ids
        }
        self.aliases = {
            name: alias for name, alias in self.aliases.items() if alias.image in used_ids
        }

    def get_content_roots(self) -> list[ContentRoot]:
        logs = content_roots.collect_log_roots([*self.builds.values(), *self.gates.values()])
        tasks = [new_task for _, new_task in self.tasks.values()]
        return [*content_roots.collect_image_roots(self.images.values()), *tasks, *logs]


type OutcomeStream = Generator[tuple[int, JobOutcome] | None]
"""A generator of each group's index and outcome, and None periodically while waiting."""


class JobItem(Protocol):
    """The input of a job for one task."""

    @property
    def agent_image(self) -> str | None:
        """The id of the agent's image, which is the partition key for Ray calls."""


class Job[Item: JobItem](Protocol):
    """A callable that is pickled to each worker. It may hold engine resources until `close`."""

    def __call__(self, workspace: Workspace, items: Sequence[Item], /) -> JobOutcome: ...

    def close(self) -> None: ...


def store_log(staging: StagingArea | None, data: bytes) -> LogReference:
    assert staging
    with staging.open_writer() as sink:
        return LogReference(format_digest(sink.put(data)), len(data))
