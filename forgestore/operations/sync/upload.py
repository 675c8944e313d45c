"""Upload the content that a remote is missing."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import chain, starmap
from typing import NamedTuple

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import Digest, parse_digest
from forgestore.catalog import content_roots
from forgestore.catalog.content_roots import ContentRoot
from forgestore.errors import AbsentError, DamageError, ForgestoreError
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.copy import copy_objects
from forgestore.storage.content.frame import ObjectKey
from forgestore.storage.content.pack_map import PackMap
from forgestore.storage.content.reachability import ObjectWalker
from forgestore.storage.content.reader import ContentReader


class _RequiredKeys(NamedTuple):
    """The keys that some content roots need, and the roots that cannot be read completely."""

    keys: set[ObjectKey]
    errors: list[tuple[ContentRoot, ForgestoreError]]


def upload_content(
    workspace: Workspace, target: ContentReader, roots: Sequence[ContentRoot]
) -> int:
    """Upload the objects of `roots` that `target` is missing, and return the bytes sent.

    The index of `target` must already be loaded. Worker processes read only the local store, so
    that all requests and credentials remain in this process.
    """
    missing_keys = _find_missing_keys(workspace, target, roots)
    report_progress = partial(workspace.progress, "Sending")
    copy_result = copy_objects(workspace.content, missing_keys, target.backend, report_progress)
    target.backend.publish_files()
    if failures := copy_result.failures:
        problems = []
        for root in roots:
            keys = content_roots.collect_required_keys([workspace.content, target], root)
            causes = {failures[key] for key in failures.keys() & keys}
            problems += content_roots.attribute_problems(root, causes)
        raise workspace.build_read_error(problems)
    return sum(copy_result.pack_sizes.values())


def _find_missing_keys(
    workspace: Workspace, target: ContentReader, roots: Sequence[ContentRoot]
) -> set[ObjectKey]:
    """Return the keys that `roots` need and `target` is missing.

    Any of their objects that the local store is missing are fetched first.
    """
    missing_keys = set[ObjectKey]()
    find_in_target = target.index.find_location

    def add_missing_keys(required_keys: _RequiredKeys) -> list[ContentRoot]:
        """Add the keys that `target` is missing to `missing_keys`. Return the incomplete roots."""
        missing_keys.update([key for key in required_keys.keys if not find_in_target(key)])
        return [root for root, _ in required_keys.errors]

    workspace.content.reload_index()
    incomplete_roots = []
    collect_batch = partial(_collect_keys, [workspace.content])
    for required_keys in _map_roots(workspace, "Comparing", collect_batch, roots):
        incomplete_roots += add_missing_keys(required_keys)
    # A clone may be missing content. If the target is missing it too, fetch it from another remote.
    sources = [workspace.content, target]
    incomplete_roots = add_missing_keys(_collect_keys(sources, incomplete_roots))
    workspace.fetcher.fetch_roots(incomplete_roots)
    required_keys = _collect_keys(sources, incomplete_roots)
    if add_missing_keys(required_keys):
        problem_lists = starmap(content_roots.attribute_problems, required_keys.errors)
        raise workspace.build_read_error(list(chain.from_iterable(problem_lists)))
    return missing_keys


def _collect_keys(sources: Sequence[ContentReader], roots: Sequence[ContentRoot]) -> _RequiredKeys:
    required_keys = _RequiredKeys(set(), [])
    find_source = ObjectWalker(sources).find_source
    for root in roots:
        try:
            new_keys = set(content_roots.collect_required_keys(sources, root)) - required_keys.keys
            if absent_key := next((key for key in new_keys if not find_source(key)), None):
                raise sources[0].make_missing_error(absent_key)
            required_keys.keys.update(new_keys)
        except (AbsentError, DamageError) as error:
            required_keys.errors.append((root, error))
    return required_keys


def update_pack_map(
    workspace: Workspace, target: ContentReader, roots: Sequence[ContentRoot]
) -> None:
    """Record which packs of `target` contain each of `roots`, for later fetches."""
    packs_by_root = dict[Digest, set[str]]()
    list_batch = partial(_list_keys_by_root, workspace.content)
    for keys_by_root in _map_roots(workspace, "Mapping", list_batch, roots):
        for root_digest, keys in keys_by_root.items():
            locations = filter(None, map(target.index.find_location, keys))
            packs_by_root[root_digest] = {frame.pack for frame, _ in locations}
    if packs_by_root:
        PackMap(target).write_next_map(packs_by_root)


def _list_keys_by_root(
    content: ContentReader, roots: Sequence[ContentRoot]
) -> dict[Digest, list[ObjectKey]]:
    keys_by_root = {}
    for root in roots:
        with suppress(AbsentError, DamageError):
            root_digest = parse_digest(content_roots.get_root_digest(root))
            keys_by_root[root_digest] = list(content_roots.collect_required_keys([content], root))
    return keys_by_root


def _map_roots[Result](
    workspace: Workspace,
    stage: str,
    function: Callable[[Sequence[ContentRoot]], Result],
    roots: Sequence[ContentRoot],
) -> Iterator[Result]:
    root_costs = [content_roots.estimate_cost(root, reads_data=False) for root in roots]
    return process_pool.map_batches(function, roots, root_costs, partial(workspace.progress, stage))
