"""Remove a remote, unless it is the store's only source of some content."""

from collections.abc import Iterable, Sequence

from forgestore.base.formatting import format_count
from forgestore.catalog import content_roots
from forgestore.catalog.content_roots import ContentRoot
from forgestore.errors import ForgestoreError, NotFoundError, format_suggestion
from forgestore.operations.workspace import Workspace
from forgestore.operations.workspace.configured_remotes import open_remote_content
from forgestore.remote.remote import Remote
from forgestore.storage import config
from forgestore.storage.content.reachability import ObjectWalker
from forgestore.storage.content.reader import ContentReader


def remove_remote(workspace: Workspace, name: str, *, force: bool) -> str:
    """Remove a remote from the config, and return its URL.

    Its last seen refs are retained, so its benches still count as pushed and its content is
    reported as unfetched instead of corrupt.
    """
    urls = workspace.config.remotes
    if name not in urls:
        message = f"there is no remote {name}{format_suggestion(name, urls)}"
        raise NotFoundError(message, "`forgestore remote ls` lists them")
    with workspace.acquire_write_lock():  # otherwise a concurrent gc could evict to it
        if not force:
            _require_not_needed(workspace, name)
        with workspace.history.lock_refs():
            config.remove_remote(workspace.config_file, name)
    return urls[name]


def _require_not_needed(workspace: Workspace, name: str) -> None:
    """Raise an error if only the remote `name` has some content.

    That remote is not contacted, since it may no longer exist.
    """
    revisions = workspace.history.list_revisions([workspace.history.read_refs().main])
    pushed_roots = workspace.find_pushed_roots()
    roots = content_roots.collect_revision_roots(workspace.catalog, revisions)
    sources = [workspace.content]
    absent_roots = _find_incomplete_roots(
        workspace,
        sources,
        (root for root in roots if content_roots.get_root_digest(root) in pushed_roots),
    )
    for other_name, url in workspace.config.remotes.items():
        if absent_roots and other_name != name:
            sources.append(open_remote_content(workspace.path, Remote(url)))
            absent_roots = _find_incomplete_roots(workspace, sources, absent_roots)
    if absent_roots:
        description = format_count(len(absent_roots), "task, layer or log", "tasks, layers or logs")
        message = f"neither this store nor another remote has the content of {description}"
        hint = f"fetch it with `forgestore pull {name} --all`, or pass --force to remove it anyway"
        raise ForgestoreError(f"{name} is still needed: {message}", hint)


def _find_incomplete_roots(
    workspace: Workspace, sources: Sequence[ContentReader], roots: Iterable[ContentRoot]
) -> list[ContentRoot]:
    object_walker = ObjectWalker(sources)
    incomplete_roots = []
    for root in roots:
        with workspace.translate_read_errors(root):
            keys = content_roots.collect_required_keys(sources, root)
            if not all(map(object_walker.find_source, keys)):
                incomplete_roots.append(root)
    return incomplete_roots
