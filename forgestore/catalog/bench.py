"""Benches, stored as annotated tags. The body lists the task ids unless all tasks are selected."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime

import msgspec
from dulwich.refs import Ref, check_ref_format

from forgestore.base.digest import format_digest, sha256
from forgestore.base.encoding import to_bytes
from forgestore.errors import ConflictError, Problem, make_corruption_error
from forgestore.git.pack_stream import translate_parse_errors
from forgestore.storage.history import message
from forgestore.storage.history.repository import History
from forgestore.storage.history.revision import Revision
from forgestore.task.record import Task

_RESERVED_NAME = re.compile(r"main|HEAD|[0-9a-f]{40}|-.*|.*//.*|/.*|@")
_MAX_NAME_BYTES = 200
_COUNT_TRAILERS = ("Tasks", "Unbuilt", "Unproven", "Leaks", "Ungated", "Failed")
_VERDICT_BY_ALLOWANCE = {"leaks": "leak", "failed": "failed"}


class Bench(msgspec.Struct, frozen=True):
    """A named, immutable selection of tasks.

    `unbuilt` counts the tasks pinned without their images. `unproven`, `leaks`, `ungated` and
    `failed` count audit and gate results at the time of pinning. `author` pinned the bench, and
    `signing_key` is the fingerprint of the key that signed it.
    """

    name: str
    revision: str
    tasks: int
    digest: str
    root: str
    time: datetime
    author: str
    signing_key: str | None
    unbuilt: int
    unproven: int
    leaks: int
    ungated: int
    failed: int


def is_bench_name(name: str) -> bool:
    if not (name and name.isprintable()) or _RESERVED_NAME.fullmatch(name):
        return False
    ref = Ref(f"refs/tags/{name}".encode())
    return len(name.encode()) <= _MAX_NAME_BYTES and check_ref_format(ref)


def compute_bench_digest(tasks: Iterable[Task]) -> str:
    """Return the digest of a selection of tasks. It is independent of revision, labels and time."""
    records = sorted(to_bytes(f"{task.task_id}\0{task.listing} {task.digest}\n") for task in tasks)
    return format_digest(sha256(b"".join(records)))


def stage_bench(
    history: History,
    name: str,
    revision: Revision,
    tasks: Sequence[Task],
    verdict_counts: Counter[str],
    *,
    selects_all: bool,
) -> str:
    """Create the pending tag of a bench, and return its id."""
    allowances = [
        flag for flag, verdict in _VERDICT_BY_ALLOWANCE.items() if verdict_counts[verdict]
    ]
    trailers = {
        "Selection": "all" if selects_all else "listed",
        "Tasks": len(tasks),
        "Unbuilt": Counter(task.state for task in tasks)["unbuilt"],
        "Unproven": verdict_counts["unproven"],
        "Leaks": verdict_counts["leak"],
        "Ungated": verdict_counts["ungated"],
        "Failed": verdict_counts["failed"],
        "Allowed": ", ".join(allowances) or None,
        "Digest": compute_bench_digest(tasks),
    }
    listed_ids = [] if selects_all else sorted(task.task_id for task in tasks)
    body = "\n".join(map(message.quote_value, listed_ids))
    return history.stage_tag(name, revision, f"bench {name}", body, trailers)


def read_bench(history: History, name: str, tag_id: str) -> tuple[Bench, frozenset[str] | None]:
    """Return a bench and its task ids, which are None if it selects its revision's entire pool."""
    if not is_bench_name(name):
        raise make_corruption_error(str(history.directory), f"{name!r} is not a valid bench name")
    tag = history.read_tag(name, tag_id)
    with translate_parse_errors(str(history.directory), f"the bench {name}"):
        trailers = tag.trailers
        bench = Bench(
            name=name,
            revision=tag.revision,
            digest=trailers["Digest"],
            root=trailers["Root"],
            time=tag.time,
            author=tag.author,
            signing_key=tag.signing_key,
            **{key.lower(): int(trailers[key]) for key in _COUNT_TRAILERS},
        )
        if trailers["Selection"] == "all":
            return bench, None
        return bench, frozenset(map(message.unquote_value, tag.body.split("\n")))


def merge_bench_tags(
    history: History, local_tags: Mapping[str, str], remote_tags: Mapping[str, str]
) -> dict[str, str]:
    """Return the union of `local_tags` and `remote_tags`, or raise `ConflictError`.

    If two tags with the same name pin the same tasks, the local tag is retained.
    """
    merged_tags = {**remote_tags, **local_tags}
    problems = []
    for name, tag_id in remote_tags.items():
        if merged_tags[name] != tag_id:
            local_bench, _ = read_bench(history, name, merged_tags[name])
            remote_bench, _ = read_bench(history, name, tag_id)
            if local_bench.digest != remote_bench.digest:
                reason = f"refers to both {local_bench.digest} and {remote_bench.digest}"
                problems.append(Problem(name, reason))
    for name in merged_tags:
        for parent in (name[: slash.start()] for slash in re.finditer("/", name)):
            if parent in merged_tags:
                problems.append(Problem(name, f"conflicts with the git ref {parent}"))
    if problems:
        hint = "benches are immutable: use another name, and unpin yours if it was never pushed"
        raise ConflictError("a bench name is already in use", hint, problems)
    return merged_tags
