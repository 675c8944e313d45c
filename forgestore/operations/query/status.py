"""Summarize the contents and the size of a store."""

from collections import Counter

import msgspec

from forgestore.base.digest import parse_digest
from forgestore.catalog.task_summary import UNAUDITED, UNGATED
from forgestore.fs import atomic
from forgestore.operations.workspace import Workspace


class Status(msgspec.Struct, frozen=True):
    """A summary of a store.

    `bytes_held` is the size of the pool and its images as uncompressed files. `bytes_stored` is the
    size of the store on disk.
    """

    path: str
    revision: str | None
    revisions: int
    unpushed: int
    tasks: int
    states: dict[str, int]
    verdicts: dict[str, int]
    gates: dict[str, int]
    retired: int
    absent: int
    benches: int
    images: int
    files: int
    bytes_held: int
    bytes_stored: int
    remotes: dict[str, str]


def get_status(workspace: Workspace) -> Status:
    history = workspace.history
    catalog = workspace.catalog
    refs = history.read_refs()
    head = catalog.read_revision(refs.main)
    tasks = workspace.assess_tasks(catalog.live_tasks.list_rows_unsorted(head))
    images = catalog.images.list_rows(head)
    pushed_heads = [remote_refs.main for remote_refs in history.read_tracking_refs().values()]
    return Status(
        path=str(workspace.path),
        revision=refs.main,
        revisions=len(history.list_revisions([refs.main])),
        unpushed=len(history.list_revisions([refs.main], pushed_heads)),
        tasks=len(tasks),
        states=dict(Counter(task.state for task in tasks)),
        verdicts=dict(Counter(task.verdict or UNAUDITED for task in tasks)),
        gates=dict(Counter(task.gate or UNGATED for task in tasks)),
        retired=len(catalog.retired_tasks.list_rows(head)),
        absent=sum(not workspace.content.has_file(parse_digest(task.listing)) for task in tasks),
        benches=len(refs.tags),
        images=len(images),
        files=sum(task.files for task in tasks),
        bytes_held=sum(task.size for task in tasks) + sum(image.size for image in images),
        bytes_stored=atomic.compute_total_size(workspace.path),
        remotes=workspace.config.remotes,
    )
