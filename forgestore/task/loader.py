"""Load and validate a task's listing, tree and metadata from stored content."""

from typing import Any

from forgestore.base.digest import format_digest, parse_digest
from forgestore.errors import make_corruption_error
from forgestore.storage.content.reader import ContentReader
from forgestore.task import checksums, config, listing
from forgestore.task.listing import EntryStreamer, Listing
from forgestore.task.record import Task
from forgestore.task.tree import TaskTree


def read_listing(content: ContentReader, task: Task) -> Listing:
    try:
        return listing.decode_listing(content.read_raw_object(parse_digest(task.listing)))
    except ValueError as error:
        raise make_corruption_error(f"the listing of {task.task_id}", str(error)) from None


def read_tree(content: ContentReader, task: Task) -> TaskTree:
    entries = read_listing(content, task)
    return TaskTree(entries, lambda entry: content.read_file(entry.digest, entry.size))


def make_entry_streamer(content: ContentReader) -> EntryStreamer:
    return lambda entry: content.stream_file(entry.digest, entry.size)


def read_verified_listing(content: ContentReader, task: Task) -> Listing:
    """Return a task's listing, verified against the catalog and the task's own SHA256SUMS."""
    tree = read_tree(content, task)
    if format_digest(listing.compute_task_digest(tree.listing, task.image_ids)) != task.digest:
        reason = "does not match the task's digest"
        raise make_corruption_error(f"the listing of {task.task_id}", reason)
    if errors := checksums.verify_checksums(tree).errors:
        raise make_corruption_error(f"{task.task_id}/SHA256SUMS", "; ".join(errors))
    return tree.listing


def read_metadata(tree: TaskTree, task: Task) -> dict[str, Any]:
    """Return a task's complete metadata, including the long values that the catalog omits."""
    try:
        return config.extract_metadata(config.read_config(tree))
    except ValueError as error:
        raise make_corruption_error(f"{task.task_id}/task.toml", str(error)) from None
