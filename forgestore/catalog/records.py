"""Catalog records for logs, imported envelopes and exports."""

import msgspec

from forgestore.image.record import DigestString


class LogReference(msgspec.Struct, frozen=True, gc=False):
    """A reference to a log file in content storage.

    A log may quote the solution, so it is not stored in git.
    """

    digest: DigestString
    size: int


class EnvelopeRecord(msgspec.Struct, frozen=True, gc=False):
    """The swe-task-forge manifest line from which a task id was last imported."""

    task_id: str
    line: LogReference


class ExportRecord(msgspec.Struct, frozen=True, gc=False):
    """Maps the Harbor digest of a task that an export modified to the original task's `digest`."""

    harbor_digest: str
    digest: str
    task_id: str
