"""Push to a remote in order: missing content, history, and then the head that references both."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

import msgspec

from forgestore.base.digest import format_digest, sha256
from forgestore.base.retry import call_with_retry
from forgestore.catalog import bench, content_roots
from forgestore.catalog.content_roots import ContentRoot
from forgestore.errors import ConflictError
from forgestore.fs import atomic
from forgestore.git.pack_stream import GitObject
from forgestore.operations import trust
from forgestore.operations.sync.pull import receive_history, require_no_rollback
from forgestore.operations.sync.repair_remote import repair_remote
from forgestore.operations.sync.upload import update_pack_map, upload_content
from forgestore.operations.workspace import Workspace
from forgestore.operations.workspace.configured_remotes import open_remote_content
from forgestore.remote.head import RemoteHead
from forgestore.remote.remote import Remote
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.history.repository import History, RefSnapshot


class Pushed(msgspec.Struct, frozen=True):
    """The result of `Store.push`.

    `revisions` and `benches` are those that are new to the remote. `bytes` is the size of the
    content that was sent.
    """

    remote: str
    revision: str | None
    revisions: int
    benches: list[str]
    bytes: int


def push_remote(
    workspace: Workspace, remote: Remote, *, restore: bool = False, verify: bool = False
) -> Pushed:
    """Push revisions, benches and content to `remote`.

    With `restore`, a remote that was rolled back is accepted and brought up to date. With `verify`,
    its packs and indexes are downloaded, and the corrupt files are uploaded again.
    """
    history = workspace.history
    if verify:
        target = ContentReader(remote.files, cache_directory=None)
    else:
        target = open_remote_content(workspace.path, remote)
    call_with_retry(remote.backend.prepare_for_writes)
    is_writable = atomic.is_writable(history.directory)  # a read-only store can still be pushed
    with workspace.acquire_write_lock() if is_writable else nullcontext():
        sent_bytes = repair_remote(workspace, target) if verify else 0
        initial_refs = None
        while True:  # retry until no concurrent push intervenes
            last_seen_refs = history.read_tracking_refs().get(remote.key, RefSnapshot())
            head = receive_history(
                workspace, remote, remote.history_store.read_head() or RemoteHead()
            )
            local_refs = history.read_refs()
            remote_refs = RefSnapshot(head.main, head.tags)
            if head.main and not restore:
                require_no_rollback(workspace, last_seen_refs, remote_refs)
            initial_refs = initial_refs or remote_refs
            new_refs = RefSnapshot(
                _fast_forward(history, local_refs, remote_refs),
                bench.merge_bench_tags(history, remote_refs.tags, local_refs.tags),
            )
            trust.verify_trust(workspace, new_refs)  # a push cannot be undone
            # If its packs are those that its head recorded, it has all content that the head
            # references.
            has_same_packs = _hash_pack_names(target) == head.packs
            roots = _list_new_roots(
                workspace, new_refs.main, remote_refs.main if has_same_packs else None
            )
            sent_bytes += upload_content(workspace, target, roots)
            new_head = RemoteHead(
                main=new_refs.main, tags=new_refs.tags, packs=_hash_pack_names(target)
            )
            if not has_same_packs and remote_refs.main:  # only new content needs a pack map entry
                roots = _list_new_roots(workspace, new_refs.main, remote_refs.main)
            update_pack_map(workspace, target, roots)
            if remote.kind == "hub" and new_refs != remote_refs:
                from forgestore.operations.sync import dataset_card

                dataset_card.attach_dataset_card(workspace, remote, new_refs)
            collect_objects = partial(_collect_new_objects, history, new_refs.main)
            if remote.history_store.update_head(head, new_head, collect_objects):
                break
        if is_writable:
            with history.lock_refs() as current_refs:
                history.update_refs(current_refs, current_refs, {remote.key: new_refs})
    return Pushed(
        remote=remote.url,
        revision=new_refs.main,
        revisions=len(history.list_revisions([new_refs.main], [initial_refs.main])),
        benches=sorted(new_refs.tags.keys() - initial_refs.tags.keys()),
        bytes=sent_bytes,
    )


def _list_new_roots(
    workspace: Workspace, main: str | None, base_revision: str | None
) -> list[ContentRoot]:
    return content_roots.collect_revision_roots(
        workspace.catalog, workspace.history.list_revisions([main], [base_revision])
    )


def _fast_forward(
    history: History, local_refs: RefSnapshot, remote_refs: RefSnapshot
) -> str | None:
    if history.has_ancestor(local_refs.main, remote_refs.main):
        return local_refs.main
    if history.has_ancestor(remote_refs.main, local_refs.main):
        return remote_refs.main
    hint = "run `forgestore pull` to merge the two histories, and push again"
    raise ConflictError("the remote has revisions that this store does not have", hint)


def _hash_pack_names(target: ContentReader) -> str:
    return format_digest(sha256(" ".join(sorted(target.reload_index().packs)).encode()))


def _collect_new_objects(
    history: History, main: str | None, remote_revisions: Iterable[str], tags: Iterable[str]
) -> dict[str, GitObject]:
    return history.collect_objects(history.list_revisions([main], remote_revisions), tags)
