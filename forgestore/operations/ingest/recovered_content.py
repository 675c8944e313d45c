"""Report missing content that the history referenced, and that an ingest has restored."""

from collections.abc import Iterable
from contextlib import suppress

from forgestore.catalog import content_roots
from forgestore.catalog.content_roots import ContentRoot, FileRoot
from forgestore.errors import DamageError, Problem, group_problems
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.storage.content.index import PACKS_DIRECTORY, ContentIndex
from forgestore.task.record import Task


def report_recovered_content(
    ingest: IngestTransaction,
    initial_index: ContentIndex,
    tasks: Iterable[Task] = (),
    logs: Iterable[FileRoot] = (),
) -> list[Problem]:
    """Return a note for the existing tasks, images and logs whose content was restored.

    Call this after the commit. `initial_index` is the index from when the transaction was opened.
    """
    content = ingest.workspace.content
    if content.index.packs.keys() <= initial_index.packs.keys():
        return []
    existing_roots: list[ContentRoot] = [
        *(task for task in tasks if task.task_id not in ingest.edit.tasks),
        *content_roots.collect_image_roots(
            image for image in ingest.images.values() if image.id not in ingest.edit.images
        ),
        *logs,
    ]
    note = Problem(
        content.backend.get_location(PACKS_DIRECTORY), "was missing content that is now restored"
    )
    notes = []
    for root in existing_roots:
        with suppress(DamageError):  # reporting corruption is left to `verify`
            keys = content_roots.collect_required_keys([content], root)
            was_complete = all(map(initial_index.find_location, keys))
            if not was_complete and all(map(content.index.find_location, keys)):
                notes += content_roots.attribute_problems(root, [note])
    return list(group_problems(notes))
