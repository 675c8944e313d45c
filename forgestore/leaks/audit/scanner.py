"""Scan an agent's view in parallel, reading each distinct file and git object once."""

import re
from bisect import bisect_left
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

from forgestore.base.concurrency import fork_map, process_pool
from forgestore.base.encoding import to_bytes
from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.overlay import LayerTree
from forgestore.fs.protocol import walk_paths
from forgestore.fs.random_access import FileSlice, RandomAccessFile
from forgestore.fs.tar.members import TarMember
from forgestore.git.objects import TREE
from forgestore.git.repository import GitRepository, translate_git_errors
from forgestore.image.byte_range import ByteRange
from forgestore.leaks.audit import reachability
from forgestore.leaks.audit.agent_view import AgentView
from forgestore.leaks.audit.archives import GIT_OBJECT_PREFIX
from forgestore.leaks.audit.file_scanner import CHUNK_BYTES, FileHit, FileScanner, compute_digest
from forgestore.leaks.audit.hits import Hit, HitIndex
from forgestore.leaks.audit.matcher import PatternMatcher
from forgestore.leaks.audit.reachability import ReachableObjects

_OBJECT_FILE_SUFFIX = re.compile(
    r"/(?:[0-9a-f]{2}/[0-9a-f]{38,62}|pack/[^/]+\.(?:pack|idx|rev|bitmap))$"
)
_MAX_OBJECT_SUFFIX_LENGTH = 90  # limits the search to the end of each path
_OBJECT_COST_BYTES = 24 << 10  # scanning one object takes as long as this many bytes
_MAX_WORKERS = 16
_RANGES_PER_WORKER = 32  # balances the load, since scan cost varies within a pack
_NO_HITS: list[FileHit] = []  # shared by the millions of files that have no hit


class _ScanTarget(NamedTuple):
    """A file to scan. Files with the same `key` have the same content."""

    key: Hashable
    size: int
    source: TarMember | str

    @property
    def path(self) -> str:
        return self.source if isinstance(self.source, str) else self.source.path


class ViewScanner:
    """Scans agent views, and caches the results by content for subsequent views."""

    def __init__(self, matcher: PatternMatcher) -> None:
        self._file_scanner = FileScanner(matcher)
        self._has_patterns = bool(matcher.pattern_ids)
        self._hits_by_key: dict[Hashable, list[FileHit]] = {}
        self._files_by_layer: dict[LayerTree, list[_ScanTarget]] = {}
        self._reachable_by_repository: dict[GitRepository, ReachableObjects] = {}

    def get_reachable_objects(self, repository: GitRepository) -> ReachableObjects:
        if repository not in self._reachable_by_repository:
            reachable_objects = reachability.find_reachable_objects(repository)
            self._reachable_by_repository[repository] = reachable_objects
        return self._reachable_by_repository[repository]

    def scan_view(self, view: AgentView) -> HitIndex:
        hit_index = HitIndex()
        scanned_directories = set[str]()
        for repository in view.repositories:
            try:
                with translate_git_errors():
                    repository.check_format()
                    self._scan_objects(repository, view, hit_index)
                scanned_directories.update(repository.object_directories)
            except ValueError as error:
                git_directory = repository.paths.git_directory
                digest_callback = partial(reachability.compute_repository_digest, repository)
                hit_index.add(Hit(git_directory, "", None, set(), str(error), digest_callback))
        if self._has_patterns:
            self._scan_files(view, scanned_directories, hit_index)
            self._scan_texts("the environment", view.environment, hit_index, is_hidden=False)
            self._scan_texts("the image's history", view.build_history, hit_index, is_hidden=True)
        return hit_index

    def _scan_texts(
        self, name: str, texts: Sequence[str], hit_index: HitIndex, *, is_hidden: bool
    ) -> None:
        data = to_bytes("\n".join(texts))
        digest_callback = partial(compute_digest, data)
        for inner_path, pattern_ids, error in self._file_scanner.scan_file(data):
            hit = Hit(name, inner_path, None, pattern_ids, error, digest_callback, is_hidden)
            hit_index.add(hit)

    def _scan_files(
        self, view: AgentView, scanned_directories: set[str], hit_index: HitIndex
    ) -> None:
        files = [
            file
            for file in self._list_files(view)
            if not _is_scanned_object_file(file, view, scanned_directories)
        ]
        uncached_files = {file.key: file for file in files if file.key not in self._hits_by_key}
        scan_costs = [file.size + process_pool.FILE_COST for file in uncached_files.values()]
        self._scan_in_parallel(
            list(uncached_files.values()), list(uncached_files), scan_costs, self._scan_file
        )
        for file in files:
            for inner_path, pattern_ids, error in self._hits_by_key[file.key]:
                source = file.source
                layer = None
                is_hidden = False
                if isinstance(source, TarMember) and isinstance(view.files, LayeredFileSystem):
                    layer = view.files.get_layer_index(source)
                    is_hidden = not view.files.is_visible(source)
                get_digest = partial(_compute_file_digest, file)
                hit = Hit(file.path, inner_path, layer, pattern_ids, error, get_digest, is_hidden)
                hit_index.add(hit)

    def _list_files(self, view: AgentView) -> Iterator[_ScanTarget]:
        if isinstance(view.files, LayeredFileSystem):
            for layer in view.files.layers:
                if layer not in self._files_by_layer:
                    self._files_by_layer[layer] = list(_list_layer_files(layer))
                yield from self._files_by_layer[layer]
        else:
            for path in walk_paths(view.files, view.root):
                if (file_stat := view.files.stat(path)) and file_stat.size:
                    yield _ScanTarget(path, file_stat.size, path)

    def _scan_file(self, file: _ScanTarget) -> list[FileHit]:
        inode = file.source if isinstance(file.source, str) else file.source.origin or file.source
        if isinstance(inode, TarMember) and file.size <= CHUNK_BYTES:
            return self._file_scanner.scan_file(inode.file.pread(inode.data_offset, inode.size))
        try:
            with _open_file(file) as reader:
                return self._file_scanner.scan_file(reader)
        except PermissionError as error:
            return [("", set(), error.strerror)]

    def _scan_objects(
        self, repository: GitRepository, view: AgentView, hit_index: HitIndex
    ) -> None:
        database = repository.database
        is_checkout = repository in view.checkouts
        reachable_trees = self.get_reachable_objects(repository).trees if is_checkout else ()
        if not self._has_patterns:
            return

        def scan_object(object_id: bytes) -> list[FileHit]:
            object_type, data = database.read_at_location(database.locations[object_id])
            return [] if object_type == TREE else self._file_scanner.scan_file(data)

        object_ids = [
            object_id for object_id in database.locations if object_id not in reachable_trees
        ]
        uncached_ids = sorted(
            (object_id for object_id in object_ids if object_id not in self._hits_by_key),
            key=database.locations.__getitem__,
        )
        scan_costs = [_OBJECT_COST_BYTES] * len(uncached_ids)
        self._scan_in_parallel(uncached_ids, uncached_ids, scan_costs, scan_object)
        path = repository.paths.git_directory
        layer = view.get_layer_index(repository.paths.objects_directory)
        for object_id in filter(self._hits_by_key.__getitem__, object_ids):
            object_name = f"{GIT_OBJECT_PREFIX} {object_id.hex()[:12]}"
            digest_callback = partial(compute_digest, object_id)
            for nested_path, pattern_ids, error in self._hits_by_key[object_id]:
                inner_path = f"{object_name} > {nested_path}" if nested_path else object_name
                hit_index.add(
                    Hit(
                        path,
                        inner_path,
                        layer,
                        pattern_ids,
                        error,
                        digest_callback,
                        object_id=object_id,
                    )
                )

    def _scan_in_parallel[T](
        self,
        scan_inputs: Sequence[T],
        keys: Sequence[Hashable],
        scan_costs: Sequence[int],
        scan_item: Callable[[T], list[FileHit]],
    ) -> None:
        """Scan `scan_inputs` and cache their hits under `keys`.

        Workers get contiguous ranges, because adjacent inputs share frames in the store and delta
        bases in a pack.
        """
        cumulative_costs = list(accumulate(scan_costs))
        worker_count = min(process_pool.get_core_count(), _MAX_WORKERS)
        total_cost = cumulative_costs[-1] if cumulative_costs else 0
        max_range_count = _RANGES_PER_WORKER * worker_count
        range_count = min(max(total_cost // process_pool.MIN_PARALLEL_COST, 1), max_range_count)
        inner_boundaries = (
            bisect_left(cumulative_costs, total_cost * index // range_count)
            for index in range(1, range_count)
        )
        boundaries = [0, *inner_boundaries, len(scan_inputs)]
        ranges = [
            range(boundaries[index], boundaries[index + 1])
            for index in sorted(range(range_count), key=lambda index: index % worker_count)
        ]

        def scan_ranges(assigned_ranges: Sequence[range]) -> list[tuple[int, list[FileHit]]]:
            return [
                (index, hits)
                for index_range in assigned_ranges
                for index in index_range
                if (hits := scan_item(scan_inputs[index]))
            ]

        worker_results = fork_map.map_in_forks(scan_ranges, ranges, 1, worker_count)
        self._hits_by_key |= dict.fromkeys(keys, _NO_HITS)
        self._hits_by_key |= {
            keys[index]: hits for worker_result in worker_results for index, hits in worker_result
        }


def _list_layer_files(layer: LayerTree) -> Iterator[_ScanTarget]:
    for member in layer.members:
        inode = member.origin or member
        if inode.size:
            key = inode.file.get_range_key(inode.data_offset, inode.size)
            yield _ScanTarget(key, inode.size, member)


def _is_scanned_object_file(
    file: _ScanTarget, view: AgentView, scanned_directories: set[str]
) -> bool:
    """Return whether `file` contains git objects that the repository scan already covered."""
    if not scanned_directories:
        return False
    path = file.path
    match = _OBJECT_FILE_SUFFIX.search(path, len(path) - _MAX_OBJECT_SUFFIX_LENGTH)
    if match is None or path[: match.start()] not in scanned_directories:
        return False
    return not path.endswith(".pack") or bool(view.files.stat(path[:-4] + "idx"))


def _open_file(file: _ScanTarget) -> RandomAccessFile:
    if isinstance(file.source, str):
        return ByteRange.from_paths(file.source, [file.source]).open()
    inode = file.source.origin or file.source
    return FileSlice(inode.file, inode.data_offset, inode.size)


def _compute_file_digest(file: _ScanTarget) -> bytes:
    try:
        with _open_file(file) as reader:
            return compute_digest(reader)
    except PermissionError:
        return compute_digest(b"")
