"""A store's `git/` directory: the revisions on `main`, the tags, and the remote-tracking refs."""

from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from graphlib import TopologicalSorter
from pathlib import Path

import msgspec

from forgestore.errors import DamageError, Problem, make_corruption_error
from forgestore.fs import atomic
from forgestore.git.objects import COMMIT, TAG
from forgestore.git.pack_stream import GitObject, translate_parse_errors
from forgestore.git.signing.key import SigningKey
from forgestore.storage.history import revision, signatures
from forgestore.storage.history.merkle import MerkleTrees
from forgestore.storage.history.objects import HistoryObjectStore
from forgestore.storage.history.refs import MAIN_REF, HistoryRefStore
from forgestore.storage.history.revision import CommitMetadata, HistoryTag, Revision

_TAG_PREFIX = "refs/tags/"
_TRACKING_PREFIX = "refs/seen/"
_INITIAL_FILES = {
    "HEAD": f"ref: {MAIN_REF}\n",
    "config": "[core]\n\trepositoryformatversion = 0\n\tbare = true\n",
    "info/attributes": "SHA256SUMS -diff\n",  # hides checksums from `git log -p`
}


class RefSnapshot(msgspec.Struct, frozen=True):
    """The refs of a history: the revision id of `main`, and the object id of each tag by name."""

    main: str | None = None
    tags: dict[str, str] = {}


class History:
    """A store's git history. Reads need no lock; ref updates must run inside `lock_refs`."""

    def __init__(self, directory: Path, author: str, signing_key: SigningKey | None = None) -> None:
        self.directory = directory
        self.objects = HistoryObjectStore(directory / "objects")
        self.trees = MerkleTrees(self.objects)
        self._ref_store = HistoryRefStore(directory)
        self._author = author
        self._signing_key = signing_key
        self._revision_cache: dict[str, Revision] = {}

    @staticmethod
    def create_repository(directory: Path) -> None:
        for name in ("objects/pack", "objects/info", "refs/heads", "refs/tags", "info"):
            atomic.make_directory(directory / name)
        for name, text in _INITIAL_FILES.items():
            atomic.write_file(directory / name, [text.encode()])
        HistoryRefStore(directory).create_file()

    def find_problems(self) -> Iterator[Problem]:
        """Yield a problem for each corrupt git pack or pack index, and for an invalid HEAD."""
        yield from self.objects.find_problems()
        if not self.has_valid_head():
            yield Problem(str(self.directory / "HEAD"), f"does not point to {MAIN_REF}")

    def has_valid_head(self) -> bool:
        head = self.directory / "HEAD"
        return head.is_file() and head.read_bytes() == _INITIAL_FILES["HEAD"].encode()

    def write_head(self) -> None:
        atomic.write_file(self.directory / "HEAD", [_INITIAL_FILES["HEAD"].encode()])

    @contextmanager
    def lock_refs(self) -> Iterator[RefSnapshot]:
        """Acquire the history lock, and yield the current refs."""
        with atomic.acquire_lock(self.directory / "forgestore-lock"):
            yield self.read_refs()

    def read_refs(self) -> RefSnapshot:
        refs = self._ref_store.read_refs()
        return RefSnapshot(refs.get(MAIN_REF), _filter_by_prefix(refs, _TAG_PREFIX))

    def read_tracking_refs(self) -> dict[str, RefSnapshot]:
        """Return each remote's refs as of the last push or pull."""
        refs = _filter_by_prefix(self._ref_store.read_refs(), _TRACKING_PREFIX)
        remote_keys = {name.partition("/")[0] for name in refs}
        return {
            key: RefSnapshot(refs.get(f"{key}/main"), _filter_by_prefix(refs, f"{key}/tags/"))
            for key in remote_keys
        }

    def update_refs(
        self,
        old_refs: RefSnapshot,
        new_refs: RefSnapshot,
        tracking_refs: Mapping[str, RefSnapshot] | None = None,
    ) -> None:
        """Write the pending objects, then atomically replace `old_refs` with `new_refs`."""
        old_targets = _expand_ref_names(old_refs, MAIN_REF, _TAG_PREFIX)
        new_targets = _expand_ref_names(new_refs, MAIN_REF, _TAG_PREFIX)
        for remote_key, refs in (tracking_refs or {}).items():
            main_ref = f"{_TRACKING_PREFIX}{remote_key}/main"
            tag_prefix = f"{_TRACKING_PREFIX}{remote_key}/tags/"
            old_tracking_refs = self.read_tracking_refs().get(remote_key, RefSnapshot())
            old_targets |= _expand_ref_names(old_tracking_refs, main_ref, tag_prefix)
            new_targets |= _expand_ref_names(refs, main_ref, tag_prefix)
        ref_updates = {
            name: (old_targets.get(name), new_targets.get(name))
            for name in old_targets.keys() | new_targets.keys()
        }
        changes = {
            name: target_ids
            for name, target_ids in ref_updates.items()
            if target_ids[0] != target_ids[1]
        }
        if changes:
            self.objects.flush_pending()
            self._ref_store.update_refs(changes)
            self.objects.finalize_packs()

    def load_signing_key(self) -> None:
        """Load the signing key, if any, so that an unusable key fails before any work is done."""
        if self._signing_key:
            self._signing_key.load_private_key()

    def stage_revision(
        self, parents: Sequence[Revision], files: Mapping[str, bytes], metadata: CommitMetadata
    ) -> str:
        """Create a pending revision of the first parent with `files` replaced; return its id."""
        root = self.trees.update_files(parents[0].root_node if parents else None, files)
        assert root is not None, "a catalog never becomes empty"
        parent_ids = [parent.revision for parent in parents]
        data = revision.encode_revision(root, parent_ids, self._author, metadata)
        return self._add_signed_object(COMMIT, data)

    def stage_tag(
        self, name: str, target: Revision, subject: str, body: str, trailers: Mapping[str, object]
    ) -> str:
        """Create a pending tag on `target`, and return its id."""
        data = revision.encode_tag(name, target, self._author, subject, body, trailers)
        return self._add_signed_object(TAG, data)

    def read_revision(self, object_id: str) -> Revision:
        if object_id not in self._revision_cache:
            data = self.objects.read_object(object_id, COMMIT)
            with translate_parse_errors(str(self.directory), f"the revision {object_id}"):
                self._revision_cache[object_id] = revision.decode_revision(object_id, data)
        return self._revision_cache[object_id]

    def read_parent(self, revision: Revision) -> Revision | None:
        return self.read_revision(revision.parents[0]) if revision.parents else None

    def read_tag(self, name: str, object_id: str) -> HistoryTag:
        try:
            data = self.objects.read_object(object_id, TAG)
            with translate_parse_errors(str(self.directory), f"the tag {name}"):
                tag = revision.decode_tag(object_id, data)
        except DamageError as error:
            hint = "if stock git made this tag, delete it with `git tag -d`; otherwise clone again"
            message = f"the tag {name} is not a valid bench"
            raise DamageError(message, hint, error.problems) from None
        if tag.name != name:
            reason = f"the ref {name} points to the tag {tag.name}"
            raise make_corruption_error(str(self.directory), reason)
        if tag.trailers.get("Root") != self.read_revision(tag.revision).root:
            reason = f"the tag {name} does not have its revision's root"
            raise make_corruption_error(str(self.directory), reason)
        return tag

    def list_revisions(
        self, heads: Iterable[str | None], excluded_heads: Iterable[str | None] = ()
    ) -> list[Revision]:
        """Return the revisions reachable from `heads` but not `excluded_heads`, children first."""
        revisions = self._collect_ancestors(heads, self._collect_ancestors(excluded_heads))
        parents = {
            child_id: [parent_id for parent_id in child.parents if parent_id in revisions]
            for child_id, child in revisions.items()
        }
        sorted_ids = list(TopologicalSorter(parents).static_order())
        return [revisions[revision_id] for revision_id in reversed(sorted_ids)]

    def has_ancestor(self, head: str | None, ancestor: str | None) -> bool:
        """Return whether `ancestor` is None, is `head`, or is reachable from `head`."""
        return ancestor in (None, head) or ancestor in self._collect_ancestors([head])

    def list_all_revisions(self) -> list[Revision]:
        """Return every revision that is reachable from `main` or from a remote's tracked `main`."""
        main = self.read_refs().main
        tracked_heads = [refs.main for refs in self.read_tracking_refs().values()]
        return self.list_revisions([main, *tracked_heads])

    def collect_objects(
        self, revisions: Iterable[Revision], tag_ids: Iterable[str]
    ) -> dict[str, GitObject]:
        """Return the git objects that `revisions` add to their parents, and the tags `tag_ids`."""
        object_types = dict.fromkeys(tag_ids, TAG)
        for child in revisions:
            parent = self.read_parent(child)
            object_types[child.revision] = COMMIT
            parent_root = parent.root_node if parent else None
            object_types |= self.trees.iter_new_objects(parent_root, child.root_node)
        return {
            object_id: GitObject(object_type, self.objects.read_object(object_id, object_type))
            for object_id, object_type in object_types.items()
        }

    def _add_signed_object(self, object_type: int, data: bytes) -> str:
        if self._signing_key:
            signature = self._signing_key.sign_payload(data)
            data = signatures.attach_signature(object_type, data, signature)
        return self.objects.add_object(object_type, data)

    def _collect_ancestors(
        self, heads: Iterable[str | None], excluded_ids: Container[str] = ()
    ) -> dict[str, Revision]:
        revisions: dict[str, Revision] = {}
        stack = [head for head in heads if head]
        while stack:
            revision_id = stack.pop()
            if revision_id not in revisions and revision_id not in excluded_ids:
                revisions[revision_id] = self.read_revision(revision_id)
                stack += revisions[revision_id].parents
        return revisions


def _filter_by_prefix(refs: Mapping[str, str], prefix: str) -> dict[str, str]:
    return {name.removeprefix(prefix): refs[name] for name in refs if name.startswith(prefix)}


def _expand_ref_names(refs: RefSnapshot, main_ref: str, tag_prefix: str) -> dict[str, str | None]:
    return {main_ref: refs.main} | {tag_prefix + name: tag_id for name, tag_id in refs.tags.items()}
