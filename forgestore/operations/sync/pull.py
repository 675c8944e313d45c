"""Fetch and verify a remote's history, and merge it into the local history."""

from collections.abc import Sequence
from functools import partial

import msgspec

from forgestore.base.concurrency import process_pool
from forgestore.catalog import bench, content_roots, merge, refs
from forgestore.catalog.content_roots import ContentRoot
from forgestore.errors import (
    AbsentError,
    ConflictError,
    DamageError,
    Problem,
    make_corruption_error,
)
from forgestore.git.pack_stream import GitObject
from forgestore.operations import trust
from forgestore.operations.sync import remotes
from forgestore.operations.workspace import Workspace
from forgestore.operations.workspace.configured_remotes import DEFAULT_REMOTE
from forgestore.remote.head import RemoteHead
from forgestore.remote.remote import Remote
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.history.repository import RefSnapshot
from forgestore.task.record import Task


class Pulled(msgspec.Struct, frozen=True):
    """The result of `Store.pull`.

    `revisions` and `benches` are those that are new to the store. `tasks` and `bytes` measure the
    content that was pulled.
    """

    remote: str
    revision: str | None
    revisions: int
    benches: list[str]
    merged: bool
    tasks: int
    bytes: int


def pull_remote(
    workspace: Workspace,
    remote: Remote,
    benches: Sequence[str],
    *,
    everything: bool,
    prefer: merge.Side | None,
) -> Pulled:
    history = workspace.history
    catalog = workspace.catalog
    workspace = workspace.with_remote(remote)
    with workspace.acquire_write_lock():
        remote_refs = _fetch_refs(workspace, remote)
        roots = [
            root
            for name in benches
            for root in _list_bench_roots(refs.resolve_ref(catalog, remote_refs, name))
        ]
        if everything:
            roots = content_roots.collect_revision_roots(
                catalog, history.list_revisions([remote_refs.main])
            )
        fetch_and_verify(workspace, roots)
        with history.lock_refs() as local_refs:
            tags = bench.merge_bench_tags(history, remote_refs.tags, local_refs.tags)
            main = merge.merge_histories(catalog, local_refs.main, remote_refs.main, prefer)
            history.update_refs(local_refs, RefSnapshot(main, tags), {remote.key: remote_refs})
    if not workspace.config.remotes:  # so that content can be fetched on demand later
        remotes.add_remote(workspace, DEFAULT_REMOTE, remote.url)
    return Pulled(
        remote=remote.url,
        revision=main,
        revisions=len(history.list_revisions([remote_refs.main], [local_refs.main])),
        benches=sorted(tags.keys() - local_refs.tags.keys()),
        merged=main not in (local_refs.main, remote_refs.main),
        tasks=sum(isinstance(root, Task) for root in roots),
        bytes=workspace.fetcher.fetched_bytes,
    )


def update_remote_refs(workspace: Workspace, remote: Remote) -> RefSnapshot:
    """Record a remote's current refs. Local refs fast-forward only if they mirrored the remote."""
    history = workspace.history
    with workspace.acquire_write_lock():
        remote_refs = _fetch_refs(workspace, remote)
        with history.lock_refs() as local_refs:
            is_mirror = local_refs == history.read_tracking_refs().get(remote.key, RefSnapshot())
            can_fast_forward = is_mirror and history.has_ancestor(remote_refs.main, local_refs.main)
            new_refs = local_refs
            if can_fast_forward:
                new_refs = RefSnapshot(remote_refs.main, local_refs.tags | remote_refs.tags)
            history.update_refs(local_refs, new_refs, {remote.key: remote_refs})
    return remote_refs


def _fetch_refs(workspace: Workspace, remote: Remote) -> RefSnapshot:
    # Read this before the remote's head, or a concurrent push could make it the newer of the two.
    last_seen_refs = workspace.history.read_tracking_refs().get(remote.key, RefSnapshot())
    head = receive_history(workspace, remote, remote.read_head())
    remote_refs = RefSnapshot(head.main, head.tags)
    require_no_rollback(workspace, last_seen_refs, remote_refs)
    return remote_refs


def require_no_rollback(
    workspace: Workspace, last_seen_refs: RefSnapshot, current_refs: RefSnapshot
) -> None:
    """Raise `ConflictError` if the remote no longer has a revision or bench that it had."""
    history = workspace.history
    hint = (
        "if they were deleted, `forgestore push --restore` sends them again; if it was replaced on "
        f"purpose, use another store than {workspace.path}"
    )
    try:
        bench.merge_bench_tags(history, last_seen_refs.tags, current_refs.tags)
    except ConflictError as error:
        raise ConflictError("a bench has moved on the remote", hint, error.problems) from None
    problems = [
        Problem(name, "is no longer a bench")
        for name in sorted(last_seen_refs.tags.keys() - current_refs.tags)
    ]
    if not history.has_ancestor(current_refs.main, last_seen_refs.main):
        problems.append(Problem(str(last_seen_refs.main), "is no longer a revision of main"))
    if problems:
        raise ConflictError("the remote was rolled back or rewritten", hint, problems)


def receive_history(workspace: Workspace, remote: Remote, head: RemoteHead) -> RemoteHead:
    """Download `head`'s history as pending objects, and verify its new revisions and tags."""
    history = workspace.history
    objects = workspace.history.objects
    known_refs = [history.read_refs(), *history.read_tracking_refs().values()]
    known_revisions = {ref_snapshot.main for ref_snapshot in known_refs if ref_snapshot.main}
    received_objects: dict[str, GitObject] = {}
    if head.main:
        head, received_objects = remote.history_store.fetch_objects(
            head, objects.is_written, known_revisions
        )
    objects.pending |= received_objects
    try:
        revisions = history.list_revisions([head.main], known_revisions)
        for revision in revisions:
            workspace.catalog.validate_revision(revision)
        verified_tags = {
            tag_item for ref_snapshot in known_refs for tag_item in ref_snapshot.tags.items()
        }
        new_tags = dict(head.tags.items() - verified_tags)
        main_revisions = history.list_revisions([head.main]) if new_tags else []
        reachable_revisions = {revision.revision for revision in main_revisions}
        for selection in refs.list_benches(workspace.catalog, RefSnapshot(head.main, new_tags)):
            if not selection.revision or selection.revision.revision not in reachable_revisions:
                raise make_corruption_error(
                    remote.url, f"the bench {selection.ref} is not on a revision of main"
                )
            selection.list_tasks_unsorted()
        reachable_objects = history.collect_objects(revisions, new_tags.values())
    except DamageError as error:
        if not received_objects:
            raise
        reason = f"its history is invalid: {error.problems[0].reason}"
        raise make_corruption_error(remote.url, reason) from None
    objects.pending = {
        object_id: reachable_objects[object_id]
        for object_id in reachable_objects
        if object_id in objects.pending
    }
    trust.verify_trust(workspace, RefSnapshot(head.main, head.tags))
    return head


def _list_bench_roots(selection: refs.TaskSelection) -> list[ContentRoot]:
    tasks = selection.list_tasks()
    return [
        *tasks,
        *content_roots.collect_image_roots(selection.list_images(tasks, include_bases=True)),
    ]


def fetch_and_verify(workspace: Workspace, roots: Sequence[ContentRoot]) -> None:
    workspace.fetcher.fetch_roots(roots)
    verify_batch = partial(_find_problems, workspace.content)
    root_costs = [content_roots.estimate_cost(root, reads_data=False) for root in roots]
    results = process_pool.map_batches(
        verify_batch, roots, root_costs, partial(workspace.progress, "Checking")
    )
    if problems := [problem for batch_problems in results for problem in batch_problems]:
        raise workspace.build_read_error(problems)


def _find_problems(content: ContentReader, roots: Sequence[ContentRoot]) -> list[Problem]:
    """Return a problem for each incomplete root in `roots`.

    Objects are not hashed, because each was hashed when it was fetched.
    """
    problems = []
    for root in roots:
        try:
            for digest, size in content_roots.list_verified_files(content, root):
                content.check_size(digest, size)
            for key in content_roots.collect_required_keys([content], root):
                if not content.index.find_location(key):
                    raise content.make_missing_error(key)
        except (AbsentError, DamageError) as error:
            problems += content_roots.attribute_problems(root, error)
    return problems
