"""Download files from remotes, transferring only the objects that are missing locally."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import Digest, format_digest
from forgestore.base.progress import Progress
from forgestore.base.retry import TransientError
from forgestore.errors import AbsentError, DamageError, NotFoundError, Problem
from forgestore.operations.workspace.configured_remotes import open_remote_content
from forgestore.remote.remote import Remote
from forgestore.storage import layout
from forgestore.storage.content.copy import copy_objects, read_objects
from forgestore.storage.content.frame import ObjectKey, get_recipe_key
from forgestore.storage.content.index import PACKS_DIRECTORY
from forgestore.storage.content.pack_map import PackMap
from forgestore.storage.content.packer import Packer
from forgestore.storage.content.reachability import ObjectWalker
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.content.recipe import Recipe

_MAX_PACKS_WITHOUT_MAP = 8


type FetchErrors = dict[str, Sequence[Problem]]
"""The problems that prevented each file from being fetched, by formatted digest."""


class Downloader:
    """Downloads files into a store from each of `remotes` in turn, until none is missing."""

    def __init__(
        self,
        store_path: Path,
        content: ContentReader,
        remotes: Sequence[Remote],
        progress: Progress,
    ) -> None:
        self._store_path = store_path
        self._content = content
        self._remotes = remotes
        self._progress = progress
        self._sources: dict[str, tuple[ContentReader, PackMap]] = {}
        self._requested_digests: set[Digest] = set()
        self.downloaded_bytes = 0

    def download_files(self, digests: list[Digest]) -> FetchErrors:
        errors: FetchErrors = {}
        remote_error = None
        # The pack map locates a task's files by its listing, which an earlier call requested.
        self._requested_digests.update(digests)
        for remote in self._remotes:
            if self._has_files(digests):
                return errors
            try:
                source, pack_map = self._open_source(remote)
            except (NotFoundError, DamageError, TransientError) as error:
                remote_error = error
                continue
            errors |= self._download_from_source(source, pack_map, digests)
        if remote_error and not self._has_files(digests):
            raise remote_error
        return errors

    def _has_files(self, digests: list[Digest]) -> bool:
        return ObjectWalker([self._content]).has_all_objects(digests)

    def _open_source(self, remote: Remote) -> tuple[ContentReader, PackMap]:
        if remote.key not in self._sources:
            source = open_remote_content(self._store_path, remote)
            if not source.reload_index(lazy=True).file_sizes:
                remote.read_head()  # raises for a wrong URL, but not for an emptied remote
            self._sources[remote.key] = source, PackMap(source)
        return self._sources[remote.key]

    def _download_from_source(
        self, source: ContentReader, pack_map: PackMap, digests: list[Digest]
    ) -> FetchErrors:
        """Download `digests` from `source`, and return the errors.

        The packs that `pack_map` lists are searched first, and the other packs only if that fails.
        """
        unloaded_packs = source.index.list_unloaded_packs()
        mapped_packs = unloaded_packs
        if len(unloaded_packs) > _MAX_PACKS_WITHOUT_MAP:
            mapped_packs = pack_map.find_packs(self._requested_digests, unloaded_packs)
        errors = self._download_from_packs(source, mapped_packs, digests)
        if errors and unloaded_packs != mapped_packs:
            return self._download_from_packs(source, unloaded_packs - mapped_packs, digests)
        return errors

    def _download_from_packs(
        self, source: ContentReader, packs: set[str], digests: list[Digest]
    ) -> FetchErrors:
        source.index.load_packs(packs)
        operation = _FetchOperation(self._content, source, self._progress)
        with layout.acquire_write_lock(self._store_path):
            errors = operation.fetch_files(digests)
        self.downloaded_bytes += operation.fetched_bytes
        return errors


class _FetchOperation:
    """One attempt to copy files from `source` to `local_content`."""

    def __init__(
        self, local_content: ContentReader, source: ContentReader, progress: Progress
    ) -> None:
        self._local_content = local_content
        self._source = source
        self._progress = progress
        self._failures: dict[ObjectKey, Sequence[Problem]] = {}
        self.fetched_bytes = 0

    def fetch_files(self, digests: list[Digest]) -> FetchErrors:
        """Fetch the recipes, then their segments, and then the data, each in a few requests."""
        local_content = self._local_content
        source = self._source
        local_content.reload_index()
        missing_digests = {digest for digest in digests if not local_content.has_file(digest)}
        find_location = source.index.find_location
        split_digests = {
            digest
            for digest in missing_digests
            if not find_location(digest) and find_location(get_recipe_key(digest))
        }
        corrupt_objects: dict[ObjectKey, Problem] = {}
        objects = read_objects(source, map(get_recipe_key, split_digests), corrupt_objects)
        remote_recipes = [
            stored_object for stored_object in objects if isinstance(stored_object, Recipe)
        ]
        # `get_recipe_key` is its own inverse, so this maps the keys back to file digests.
        self._failures |= {
            get_recipe_key(key): [problem] for key, problem in corrupt_objects.items()
        }
        local_recipes = [
            recipe
            for digest in digests
            if digest not in missing_digests and (recipe := local_content.read_recipe(digest))
        ]
        recipes = remote_recipes + local_recipes
        segments = {segment for recipe in recipes for segment in recipe.segments}
        volatile_blocks = {block for recipe in recipes for block in recipe.volatile_blocks}
        self._fetch_objects(segments | volatile_blocks)
        local_segments = map(
            local_content.read_segment, filter(local_content.index.find_location, segments)
        )
        part_digests = {part.digest for segment in local_segments for part in segment.parts}
        self._fetch_objects((missing_digests - split_digests) | part_digests)
        self._store_valid_recipes(remote_recipes)
        return self._format_errors()

    def _format_errors(self) -> FetchErrors:
        return {format_digest(key): problems for key, problems in self._failures.items()}

    def _fetch_objects(self, keys: Iterable[ObjectKey]) -> None:
        local_content = self._local_content
        source = self._source
        missing_keys = {key for key in set(keys) if not local_content.index.find_location(key)}
        available_keys = {key for key in missing_keys if source.index.find_location(key)}
        missing_problem = Problem(
            source.backend.get_location(PACKS_DIRECTORY),
            "is missing content that its history references",
        )
        self._failures |= dict.fromkeys(
            missing_keys - available_keys,
            [*source.index.corrupt_packs.values()] or [missing_problem],
        )
        if available_keys:
            copy_result = copy_objects(
                source,
                available_keys,
                local_content.backend,
                partial(self._progress, "Fetching"),
                allow_recipes=False,
            )
            self._failures |= {key: [problem] for key, problem in copy_result.failures.items()}
            self.fetched_bytes += sum(copy_result.pack_sizes.values())
            local_content.reload_index()

    def _store_valid_recipes(self, recipes: list[Recipe]) -> None:
        """Store the recipes that reproduce their files.

        An invalid recipe would permanently shadow the real file.
        """
        recipe_sizes = [recipe.size for recipe in recipes]
        report_progress = partial(self._progress, "Verifying")
        fetch_errors = self._format_errors()
        verify_batch = partial(_verify_recipes, self._local_content)
        results = process_pool.map_batches(verify_batch, recipes, recipe_sizes, report_progress)
        for problems in results:
            for digest, problem in problems.items():
                self._failures[digest] = fetch_errors.get(problem.path, [problem])
        packer = Packer(lambda pack: pack.write_to(self._local_content.backend))
        for recipe in recipes:
            if recipe.digest not in self._failures:
                packer.add_object(get_recipe_key(recipe.digest), recipe, is_metadata=True)
        packer.close()
        if recipes:
            self._local_content.reload_index()


def _verify_recipes(content: ContentReader, recipes: Sequence[Recipe]) -> dict[Digest, Problem]:
    problems = {}
    for recipe in recipes:
        try:
            content.verify_recipe(recipe)
        except (AbsentError, DamageError) as error:
            problems[recipe.digest] = error.problems[0]
    return problems
