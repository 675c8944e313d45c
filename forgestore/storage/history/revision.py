"""Revisions and tags, and their encoding as git commit and tag objects."""

import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import NamedTuple

import msgspec
from dulwich.objects import Commit, ObjectID, Tag

from forgestore.base.digest import format_digest, parse_digest
from forgestore.base.encoding import from_json, to_json
from forgestore.git.objects import COMMIT, TAG
from forgestore.storage.history import message, signatures
from forgestore.storage.history.merkle import MerkleNode

_VERB_BY_ACTION = {"image add": "add", "runs add": "record results of"}


class CommitMetadata(NamedTuple):
    """The action, counts and annotations of a revision. Each field is stored as a trailer."""

    action: str
    tasks: int
    note: str | None = None
    campaign: str | None = None
    pipeline: str | None = None
    images: int = 0
    allowed: str | None = None
    shapes: Mapping[str, int] = {}
    solved: int = 0
    attempted: int = 0


class Revision(msgspec.Struct, frozen=True):
    """One revision in the history.

    `tasks` and `images` count the tasks and images that it changed or referenced. `allowed` is
    `leaks` if it accepted tasks with leaks. `signing_key` is the key fingerprint in its signature,
    which is verified only in a store with trusted signers. `solved` and `attempted` count the
    results that it recorded, or the results of the tasks that it retired or restored.
    """

    revision: str
    parents: tuple[str, ...]
    tree: str
    root: str
    time: datetime
    author: str
    action: str
    tasks: int
    note: str | None
    campaign: str | None
    pipeline: str | None
    images: int
    allowed: str | None
    shapes: dict[str, int]
    solved: int
    attempted: int
    signing_key: str | None

    @property
    def root_node(self) -> MerkleNode:
        return MerkleNode(self.tree, parse_digest(self.root))


class HistoryTag(NamedTuple):
    id: str
    name: str
    revision: str
    time: datetime
    author: str
    signing_key: str | None
    body: str
    trailers: dict[str, str]


def encode_revision(
    root: MerkleNode, parents: Sequence[str], author: str, metadata: CommitMetadata
) -> bytes:
    item_count = metadata.tasks
    noun = "task"
    if metadata.images and not metadata.tasks:
        item_count = metadata.images
        noun = "image"
    verb = _VERB_BY_ACTION.get(metadata.action, metadata.action)
    subject = f"{verb} {item_count} {noun}{'' if item_count == 1 else 's'}"
    trailers = {key.title(): value for key, value in metadata._asdict().items()}
    trailers["Shapes"] = to_json(metadata.shapes).decode() if metadata.shapes else None
    if not metadata.attempted:
        trailers["Solved"] = trailers["Attempted"] = None
    commit = Commit()
    commit.tree = ObjectID(root.id.encode())
    commit.parents = [ObjectID(parent.encode()) for parent in parents]
    commit.author = commit.committer = author.encode()
    commit.author_time = commit.commit_time = int(time.time())
    commit.author_timezone = commit.commit_timezone = 0
    if metadata.note:
        subject += f": {metadata.note}"
    trailers |= {"Images": metadata.images or None, "Root": format_digest(root.digest)}
    commit.message = message.format_message(subject, "", trailers)
    return commit.as_raw_string()


def decode_revision(object_id: str, data: bytes) -> Revision:
    commit = Commit.from_string(data)
    commit.check()
    _, trailers = message.parse_message(commit.message)
    return Revision(
        revision=object_id,
        parents=tuple(parent.decode() for parent in commit.parents),
        tree=commit.tree.decode(),
        root=trailers["Root"],
        time=datetime.fromtimestamp(commit.commit_time, UTC),
        author=commit.committer.decode(),
        action=trailers["Action"],
        tasks=int(trailers["Tasks"]),
        note=trailers.get("Note"),
        campaign=trailers.get("Campaign"),
        pipeline=trailers.get("Pipeline"),
        images=int(trailers.get("Images", 0)),
        allowed=trailers.get("Allowed"),
        shapes=from_json(trailers.get("Shapes", "{}").encode(), dict[str, int]),
        solved=int(trailers.get("Solved", 0)),
        attempted=int(trailers.get("Attempted", 0)),
        signing_key=signatures.get_key_fingerprint(COMMIT, data),
    )


def encode_tag(
    name: str,
    target: Revision,
    author: str,
    subject: str,
    body: str,
    trailers: Mapping[str, object],
) -> bytes:
    tag = Tag()
    tag.name = name.encode()
    tag.object = (Commit, ObjectID(target.revision.encode()))
    tag.tagger = author.encode()
    tag.tag_time = int(time.time())
    tag.tag_timezone = 0
    tag.message = message.format_message(subject, body, {**trailers, "Root": target.root})
    return tag.as_raw_string()


def decode_tag(object_id: str, data: bytes) -> HistoryTag:
    tag = Tag.from_string(data)
    tag.check()
    target_class, target = tag.object
    if target_class is not Commit:
        raise ValueError("the tag does not point to a commit")
    body, trailers = message.parse_message(tag.message)
    return HistoryTag(
        id=object_id,
        name=tag.name.decode(),
        revision=target.decode(),
        time=datetime.fromtimestamp(tag.tag_time, UTC),
        author=tag.tagger.decode(),
        signing_key=signatures.get_key_fingerprint(TAG, data),
        body=body,
        trailers=trailers,
    )
