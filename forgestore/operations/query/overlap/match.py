"""Match the tasks of one selection against the tasks of another selection."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Literal, NamedTuple, get_args

import msgspec

from forgestore.errors import UsageError
from forgestore.operations.query.overlap import fingerprints
from forgestore.operations.query.overlap.fingerprints import TaskFingerprint
from forgestore.operations.query.overlap.solutions import SolutionDigests
from forgestore.operations.workspace import Workspace
from forgestore.task.record import Task

OverlapKind = Literal["id", "digest", "solution", "patch", "commit"]
OVERLAP_KINDS: tuple[OverlapKind, ...] = get_args(OverlapKind)

_MAX_LISTED_TASKS = 5
_BASE_IMAGE_SUFFIX = re.compile(r"@[0-9a-f]{12}$")  # the suffix of a swe-task-forge task id

type _MatchKey = str | bytes


class Match(msgspec.Struct, frozen=True, gc=False):
    """One kind of overlap, `by`, between a task and the second selection.

    `others` lists up to five matching task ids, and `more` is true if there are more. A `patch`
    match means that the largest change of one solution also occurs in another solution that differs
    elsewhere.
    """

    by: OverlapKind
    others: list[str]
    more: bool
    commit: str | None


class Shared(msgspec.Struct, frozen=True, gc=False):
    """A task of the first selection, with one match for each kind of overlap that it has."""

    task_id: str
    matches: list[Match]


class _MatchKeys(NamedTuple):
    """The keys by which a task is matched for one kind of overlap.

    Two tasks match if an `identifying` key of either task is a `contained` key of the other task.
    """

    identifying: Sequence[_MatchKey]
    contained: Sequence[_MatchKey]


def find_overlap(
    workspace: Workspace,
    first_tasks: Sequence[Task],
    second_tasks: Sequence[Task],
    ignore: Collection[str] = (),
) -> list[Shared]:
    """Return the tasks of `first_tasks` that match any of `second_tasks`.

    Matching is symmetric, and depends only on the two tasks that are compared.
    """
    if unknown_kinds := set(ignore).difference(OVERLAP_KINDS):
        raise UsageError(
            f"unknown overlap kind {min(unknown_kinds)!r}", f"use {', '.join(OVERLAP_KINDS)}"
        )
    if not (first_tasks and second_tasks):
        return []
    kinds = [kind for kind in OVERLAP_KINDS if kind not in ignore]
    fingerprints_by_version = {}
    tasks = {_get_version_key(task): task for task in (*first_tasks, *second_tasks)}
    if set(kinds) - {"id", "digest"}:
        task_fingerprints = fingerprints.compute_fingerprints(workspace, list(tasks.values()))
        fingerprints_by_version = dict(zip(tasks, task_fingerprints, strict=True))
    commit_lengths = {
        len(commit)
        for fingerprint in fingerprints_by_version.values()
        for commit in fingerprint.commits
    }
    empty_fingerprint = TaskFingerprint(set(), SolutionDigests())

    def get_match_keys(kind: OverlapKind, task: Task) -> _MatchKeys:
        fingerprint = fingerprints_by_version.get(_get_version_key(task), empty_fingerprint)
        return _build_match_keys(kind, task, fingerprint, commit_lengths)

    indexes = {
        kind: _OverlapIndex(
            kind, ((task.task_id, get_match_keys(kind, task)) for task in second_tasks)
        )
        for kind in kinds
    }
    overlaps = []
    for task in first_tasks:
        matches = {
            kind: match
            for kind in kinds
            if (match := indexes[kind].find_match(get_match_keys(kind, task)))
        }
        solution_match = matches.get("solution")
        patch_match = matches.get("patch")
        if solution_match and patch_match and patch_match.others == solution_match.others:
            del matches["patch"]
        if matches:
            overlaps.append(Shared(task.task_id, list(matches.values())))
    return overlaps


def _get_version_key(task: Task) -> tuple[object, ...]:
    return task.task_id, task.listing, *task.labels.items()


def _build_match_keys(
    kind: OverlapKind, task: Task, fingerprint: TaskFingerprint, commit_lengths: set[int]
) -> _MatchKeys:
    if kind == "commit":  # a commit id also matches its abbreviations
        commits = sorted(fingerprint.commits)
        lengths = sorted(commit_lengths)
        prefixes = [
            commit[:length] for commit in commits for length in lengths if length <= len(commit)
        ]
        return _MatchKeys(commits, prefixes)
    if kind == "patch":
        return _MatchKeys(
            fingerprint.solution.change_digests[:1], fingerprint.solution.change_digests
        )
    keys: Sequence[_MatchKey] = fingerprint.solution.full_digests
    if kind == "id":
        keys = [_BASE_IMAGE_SUFFIX.sub("", task.task_id)]
    elif kind == "digest":
        keys = [
            digest for digest in (task.digest, task.source_digest, task.harbor_digest) if digest
        ]
    return _MatchKeys(keys, keys)


class _OverlapIndex:
    """An index from match keys to task ids, for one kind of overlap.

    It stores at most `_MAX_LISTED_TASKS` + 1 ids for each key, which bounds the cost of a key that
    many tasks share.
    """

    def __init__(self, kind: OverlapKind, task_keys: Iterable[tuple[str, _MatchKeys]]) -> None:
        self._kind = kind
        self._by_identifying_key = defaultdict[_MatchKey, list[str]](list)
        self._by_contained_key = defaultdict[_MatchKey, list[str]](list)
        for task_id, match_keys in task_keys:
            for table, keys in (
                (self._by_identifying_key, match_keys.identifying),
                (self._by_contained_key, match_keys.contained),
            ):
                for key in keys:
                    if len(task_ids := table[key]) <= _MAX_LISTED_TASKS and task_id not in task_ids:
                        task_ids.append(task_id)

    def find_match(self, match_keys: _MatchKeys) -> Match | None:
        hits = [
            (key, self._by_contained_key[key])
            for key in match_keys.identifying
            if key in self._by_contained_key
        ]
        hits += [
            (key, self._by_identifying_key[key])
            for key in match_keys.contained
            if key in self._by_identifying_key
        ]
        if not hits:
            return None
        matching_ids = sorted({task_id for _, task_ids in hits for task_id in task_ids})
        commit = str(hits[0][0]) if self._kind == "commit" else None
        return Match(
            self._kind,
            matching_ids[:_MAX_LISTED_TASKS],
            len(matching_ids) > _MAX_LISTED_TASKS,
            commit,
        )
