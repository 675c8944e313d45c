"""History stored natively on a git host: the branch `main`, and a tag for each bench."""

import re
from collections.abc import Callable, Collection
from functools import partial

from msgspec.structs import replace

from forgestore.base.retry import TransientError, call_with_retry
from forgestore.errors import ConflictError, ForgestoreError, Problem
from forgestore.git.pack_stream import GitObject
from forgestore.remote.backends.git.client import MAIN_REF, RefUpdate, RemoteRefs
from forgestore.remote.backends.git.content_branch import CONTENT_REF, ContentBranch
from forgestore.remote.head import RemoteHead
from forgestore.remote.history_store import ObjectCollector

_TAG_PREFIX = "refs/tags/"
_PEELED_SUFFIX = "^{}"
_NO_MAIN_MARKER = "nothing"
_has_root_trailer = re.compile(rb"\nRoot: sha256:[0-9a-f]{64}\n").search  # commits and tags have it


class GitHistoryStore:
    """A history store on a git host. Tags created by other tools are ignored and never replaced."""

    def __init__(self, branch: ContentBranch) -> None:
        self._branch = branch
        self._host = branch.host
        self._foreign_tag_ids: set[str] = set()  # annotated tags that are not benches

    def read_head(self) -> RemoteHead | None:
        return call_with_retry(self._read_head_once)

    def fetch_objects(
        self, head: RemoteHead, has_object: Callable[[str], bool], revisions: Collection[str]
    ) -> tuple[RemoteHead, dict[str, GitObject]]:
        assert head.main is not None
        ids_by_ref = {MAIN_REF: head.main}
        ids_by_ref |= {_TAG_PREFIX + name: tag for name, tag in head.tags.items()}
        missing_refs = {
            ref: object_id for ref, object_id in ids_by_ref.items() if not has_object(object_id)
        }
        if not missing_refs:
            return head, {}
        local_commits = [*revisions] if MAIN_REF in missing_refs else [*revisions, head.main]
        objects = call_with_retry(self._host.fetch_objects, missing_refs, local_commits)
        if not objects.keys() >= set(missing_refs.values()):
            raise TransientError(f"{self._host.url} did not send the history that it advertised")
        if MAIN_REF in missing_refs and not _has_root_trailer(objects[head.main].data):
            raise ForgestoreError(
                f"the branch main of {self._host.url} is not a forgestore history",
                "use a new repository, created empty, with no README or license; if someone has "
                "committed to the remote with git, remove that commit from main",
            )
        self._foreign_tag_ids |= {
            tag_id
            for tag_id in head.tags.values()
            if tag_id in objects and not _has_root_trailer(objects[tag_id].data)
        }
        tags = {name: tag for name, tag in head.tags.items() if tag not in self._foreign_tag_ids}
        return replace(head, tags=tags), objects

    def update_head(
        self, old_head: RemoteHead, new_head: RemoteHead, collect_objects: ObjectCollector
    ) -> bool:
        call_with_retry(self._branch.publish_files)
        plan_updates = partial(self._plan_updates, old_head, new_head, collect_objects)
        return call_with_retry(self._host.update_refs, plan_updates)

    def _read_head_once(self) -> RemoteHead | None:
        refs = self._host.list_refs()
        main_id, packs_digest = self._branch.fetch_snapshot(refs).read_completion_marker()
        is_current = main_id == refs.get(MAIN_REF, _NO_MAIN_MARKER)
        if MAIN_REF not in refs and not is_current:
            return None
        return RemoteHead(
            main=refs.get(MAIN_REF),
            tags=self._get_candidate_tags(refs),
            packs=packs_digest if is_current else "",
        )

    def _get_candidate_tags(self, refs: RemoteRefs) -> dict[str, str]:
        """Return the id of each annotated tag in `refs` that may be a bench, by name."""
        return {
            ref.removeprefix(_TAG_PREFIX): tag
            for ref, tag in refs.items()
            if ref.startswith(_TAG_PREFIX) and ref + _PEELED_SUFFIX in refs
            if MAIN_REF in refs and tag not in self._foreign_tag_ids
        }

    def _plan_updates(
        self,
        old_head: RemoteHead,
        new_head: RemoteHead,
        collect_objects: ObjectCollector,
        refs: RemoteRefs,
    ) -> list[RefUpdate] | None:
        """Return the ref updates from `old_head` to `new_head`, or None if the remote moved.

        `main` is updated first: a bench must be reachable from it, and a host makes the first
        branch the default.
        """
        if (refs.get(MAIN_REF), self._get_candidate_tags(refs)) != (old_head.main, old_head.tags):
            return None
        tags = {
            name: tag for name, tag in new_head.tags.items() if refs.get(_TAG_PREFIX + name) != tag
        }
        if conflicting_names := [name for name in tags if _TAG_PREFIX + name in refs]:
            reason = "is a tag on the host that is not a bench"
            problems = [Problem(name, reason) for name in conflicting_names]
            hint = "delete that tag on the host, or unpin yours and pin it under another name"
            raise ConflictError("a bench name is already in use", hint, problems)
        objects = dict(collect_objects([old_head.main] if old_head.main else [], tags.values()))
        tag_updates = [
            RefUpdate(_TAG_PREFIX + name, None, tag, {tag: objects.pop(tag)})
            for name, tag in tags.items()
        ]
        updates = []
        if new_head.main != old_head.main:
            updates.append(RefUpdate(MAIN_REF, old_head.main, str(new_head.main), objects))
        old_snapshot = new_snapshot = self._branch.fetch_snapshot(refs)
        completion = (new_head.main or _NO_MAIN_MARKER, new_head.packs)
        if old_snapshot.read_completion_marker() != completion:
            new_snapshot = old_snapshot.commit_completion_marker(*completion)
        if new_snapshot is not old_snapshot or (new_head.main and CONTENT_REF not in refs):
            has_main = bool(new_head.main)
            update = self._branch.build_ref_update(
                refs, old_snapshot, new_snapshot, has_main=has_main
            )
            updates.append(update)
        return updates + tag_updates
