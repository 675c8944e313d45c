"""Build a seal plan. The files of the target are not modified."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass
from itertools import product

from forgestore.base.encoding import to_text
from forgestore.base.seal_mode import Mode
from forgestore.errors import ForgestoreError, Problem
from forgestore.fs.local import LocalFileSystem
from forgestore.fs.protocol import FileSystem, is_within, join_path
from forgestore.git import bundle
from forgestore.git.discovery import DOT_GIT
from forgestore.git.objects import SHA1, SHA256
from forgestore.git.repository import translate_git_errors
from forgestore.leaks.seal import (
    classify,
    external_paths,
    git_config,
    git_dir_writer,
    reachability,
    recovery,
    repository_info,
    squash,
    warnings,
)
from forgestore.leaks.seal.git_dir_writer import StagedGitDir
from forgestore.leaks.seal.plan import Handled, SealPlan, StagingPathFactory
from forgestore.leaks.seal.reachability import RetainedState, SourceRepository

_SEALING_ACTIONS = ("history", "squash")
_TEMPLATE_FILES = {"branches", "description"}  # created by `git init`, and not worth reporting
_INTERRUPTED_REASON = "was left by an interrupted seal"
_REPAIR_HINT = "repair it until `git fsck` passes, or seal in `remove` mode; nothing was changed"


@dataclass
class SealPlanner:
    """Plans the seal of the files below `root`. `queried_ids` are the object ids that tasks use."""

    files: FileSystem
    root: str
    workdir: str
    mode: Mode
    create_staging_path: StagingPathFactory
    queried_ids: Collection[str] = ()

    def build_plan(self) -> SealPlan:
        self._plan = SealPlan()
        self._new_heads = dict[str, bytes]()
        problems = []
        workdir = self.files.resolve_path(self.workdir) or self.workdir
        try:
            classification = classify.classify_repositories(self.files, self.root, workdir)
        except ValueError as error:
            raise ForgestoreError(f"a repository cannot be read: {error}", _REPAIR_HINT) from None
        self._plan.notes += warnings.find_classification_warnings(
            self.files, classification, workdir, self.mode
        )
        lfs_caches = map(external_paths.find_lfs_cache, classification.unrelated)
        self._unrelated_lfs_caches = set(lfs_caches)
        self._plan.paths_to_delete += classification.stale_paths
        marked_paths = [
            path for path in classification.stale_paths if not recovery.is_temp_path(path)
        ]
        reasons_by_path = classification.bundles | dict.fromkeys(marked_paths, _INTERRUPTED_REASON)
        for path, reason in reasons_by_path.items():
            self._plan_path_deletion(path, reason)
        for path, object_format in product(classification.bundles, [SHA1, SHA256]):
            with suppress(ValueError), translate_git_errors():
                commit_ids = bundle.iter_commit_ids(self.files, path, object_format)
                self._plan.ids_before |= self._match_queried_ids(commit_ids)
        for copy, reason in classification.copies.items():
            try:
                with translate_git_errors():
                    work_files = self._find_leaking_work_files(copy, classification, workdir)
                    self._plan_repository_removal(copy, reason, work_files)
            except ValueError as error:
                problems.append(Problem(copy.paths.path, str(error)))
        for repository in classification.unrelated:
            self._preserve_repository(repository)
        ranks = {
            join_path(checkout.paths.path, DOT_GIT): _rank_by_dependency(checkout)
            for checkout in classification.checkouts
        }
        # Seal submodules first, because a squashed parent records their new HEADs.
        checkouts = classification.checkouts
        for source in sorted(checkouts, key=lambda checkout: checkout.paths.path, reverse=True):
            mode = self.mode if source in classification.in_scope else "history"
            try:
                if mode == "remove":
                    self._plan_repository_removal(source, None, [])
                else:
                    with translate_git_errors():
                        self._plan_seal(source, mode)
            except ValueError as error:
                problems.append(Problem(source.paths.path, str(error)))
            source.clear_caches()
        if problems:
            raise ForgestoreError("a repository cannot be sealed", _REPAIR_HINT, problems)
        self._plan.staged_git_dirs.sort(key=lambda git_dir: ranks[git_dir.path], reverse=True)
        return self._finalize_plan()

    def _plan_seal(self, source: SourceRepository, mode: str) -> None:
        work_tree = source.paths.path
        _check_layout(source)
        self._plan.ids_before |= self._match_queried_ids(source.database.locations)
        is_squashed = mode == "squash"
        try:
            if is_squashed:
                retained = squash.squash_history(source, self._new_heads)
            else:
                retained = reachability.collect_history(source)
            config_files = git_config.build_config_files(
                source, self.root, retained, is_squashed=is_squashed
            )
            staging_path = self.create_staging_path(work_tree)
            git_dir = git_dir_writer.write_git_dir(source, retained, config_files, staging_path)
        except Exception:
            for pack in source.database.packs:
                pack.verify_integrity()  # a corrupt pack is the root cause of any other error
            raise
        is_changed = not git_dir.is_installed(self.files)
        if is_changed:
            self._plan.staged_git_dirs.append(git_dir)
        locations = source.database.locations
        self._plan.ids_after |= self._match_queried_ids(
            object_id for object_id, location in locations.items() if location in retained.locations
        )
        self._plan.remotes |= {
            key.split(".")[1] for key in source.settings if key.startswith("remote.")
        }
        if retained.head:
            self._new_heads[work_tree] = retained.head
        external_parts = self._select_external_paths(source)
        self._plan.paths_to_delete += external_parts
        self._plan.repositories.append(
            _build_repository_report(source, mode, is_changed, retained, git_dir, external_parts)
        )

    def _plan_repository_removal(
        self, source: SourceRepository, reason: str | None, work_files: list[str]
    ) -> None:
        repository_paths = source.paths
        refs = list[str]()
        object_count = 0
        with suppress(ValueError), translate_git_errors():
            self._plan.ids_before |= self._match_queried_ids(source.database.locations)
            refs = list(map(to_text, source.refs.resolve_refs(b"refs/")))
            object_count = source.database.stored_count
        paths = list(work_files)
        if repository_paths.work_tree:
            paths.append(join_path(repository_paths.work_tree, DOT_GIT))
        paths += self._select_external_paths(source)
        names = {path.rpartition("/")[2] for path in paths}
        if work_files and names.issuperset(self.files.list_directory(repository_paths.path)):
            paths.append(repository_paths.path)
        self._plan.paths_to_delete += paths
        self._plan.repositories.append(
            Handled(
                repository_paths.path,
                "removed",
                True,
                reason,
                dropped_objects=object_count,
                dropped_refs=refs,
                deleted=external_paths.remove_nested_paths(paths),
            )
        )

    def _plan_path_deletion(self, path: str, reason: str) -> None:
        index_paths = [
            path.removesuffix("pack") + suffix
            for suffix in ("idx", "rev")
            if path.endswith(".pack")
        ]
        paths = [path, *filter(self.files.stat, index_paths)]
        self._plan.paths_to_delete += paths
        self._plan.repositories.append(Handled(path, "removed", True, reason, deleted=paths))

    def _preserve_repository(self, repository: SourceRepository) -> None:
        paths = repository.paths
        self._plan.preserved_paths += (
            paths.git_directory,
            paths.common_directory,
            self.files.resolve_path(paths.objects_directory) or paths.objects_directory,
        )
        report = Handled(paths.path, "kept", False, "is unrelated to the task")
        self._plan.repositories.append(report)
        with suppress(ValueError), translate_git_errors():
            self._plan.ids_after |= self._match_queried_ids(repository.database.locations)

    def _select_external_paths(self, source: SourceRepository) -> list[str]:
        """Return the deletable history paths outside `.git`, and add a note for the others."""
        deletable_paths = list[str]()
        preserved_paths = list[str]()
        for path in external_paths.find_history_paths(source):
            is_in_target = is_within(path, self.root) and not is_within(self.workdir, path)
            if is_in_target and path not in self._unrelated_lfs_caches:
                deletable_paths.append(path)
            else:
                preserved_paths.append(path)
        self._plan.notes += warnings.find_external_warnings(source, self.root, preserved_paths)
        return deletable_paths

    def _find_leaking_work_files(
        self,
        copy: SourceRepository,
        classification: classify.RepositoryClassification,
        workdir: str,
    ) -> list[str]:
        """Return the work tree files of `copy` that must be deleted with it.

        These files can leak the solution, unless the HEAD of `copy` is a retained commit.
        """
        head = repository_info.get_head(copy)
        checkouts = classification.checkouts
        copy_path = copy.paths.path
        protected_paths = [workdir, *(checkout.paths.path for checkout in checkouts)]
        if any(is_within(path, copy_path) for path in protected_paths):
            return []
        if any(head in repository_info.get_ancestors(checkout) for checkout in checkouts):
            return []
        paths = [
            path
            for path in repository_info.list_checked_out_paths(copy)
            if not any(repository_info.is_tracked(checkout, path) for checkout in checkouts)
        ]
        if paths and isinstance(self.files, LocalFileSystem):  # a tar or image is only copied
            uncommitted_paths = repository_info.find_uncommitted_files(
                copy, paths, classification.copies
            )
            if uncommitted_path := next(uncommitted_paths, None):
                message = f"{copy_path} is a copy with uncommitted changes: {uncommitted_path}"
                raise ForgestoreError(message, "move it away or delete it; nothing was changed")
        return paths

    def _finalize_plan(self) -> SealPlan:
        """Drop deletions of paths that overlap a sealed `.git`, and sort the report."""
        plan = self._plan
        sealed_git_dirs = [
            join_path(repository.path, DOT_GIT)
            for repository in plan.repositories
            if repository.action in _SEALING_ACTIONS
        ]
        plan.paths_to_delete = [
            path
            for path in external_paths.remove_nested_paths(plan.paths_to_delete)
            if not any(
                is_within(path, git_dir) or is_within(git_dir, path) for git_dir in sealed_git_dirs
            )
        ]
        plan.repositories.sort(key=lambda repository: repository.path)
        return plan

    def _match_queried_ids(self, object_ids: Iterable[bytes]) -> set[str]:
        """Return the `queried_ids`, which may be abbreviated, that match any of `object_ids`."""
        prefixes = {bytes.fromhex(queried_id[:6]) for queried_id in self.queried_ids}
        if not prefixes:
            return set()
        candidates = [object_id.hex() for object_id in object_ids if object_id[:3] in prefixes]
        return {
            queried_id
            for queried_id in self.queried_ids
            if any(object_id.startswith(queried_id) for object_id in candidates)
        }


def _rank_by_dependency(source: SourceRepository) -> tuple[bool, int]:
    """Return a sort key that is higher for a repository that uses another `.git` directory."""
    object_directories = repository_info.list_object_directories(source)
    own_directory = join_path(source.paths.path, f"{DOT_GIT}/objects")
    return object_directories[:1] != [own_directory], len(object_directories)


def _check_layout(source: SourceRepository) -> None:
    files = source.file_system
    paths = source.paths
    source.check_format()
    if work_tree := source.settings.get("core.worktree"):
        real_path = files.resolve_path(join_path(paths.git_directory, work_tree))
        if real_path not in (None, paths.work_tree):
            raise ValueError(f"core.worktree is set to a different directory: {work_tree}")
    if files.list_directory(f"{paths.common_directory}/annex/objects"):
        raise ValueError("git-annex stores its files inside `.git`")


def _build_repository_report(
    source: SourceRepository,
    mode: str,
    is_changed: bool,
    retained: RetainedState,
    git_dir: StagedGitDir,
    deleted_paths: list[str],
) -> Handled:
    branch = source.head[0]
    database = source.database
    added_locations = range(database.first_added_location, database.get_loose_locations().stop)
    added_count = len(retained.locations.intersection(added_locations))
    retained_refs = {branch, *retained.tags}
    old_files = {
        name
        for directory in (source.paths.git_directory, source.paths.common_directory)
        for name in source.file_system.list_directory(directory)
    }
    return Handled(
        path=source.paths.path,
        action=mode,
        changed=is_changed,
        head=retained.head.hex() if retained.head else None,
        branch=to_text(branch) if branch else None,
        commits=retained.commit_count,
        objects=len(retained.locations),
        tags=[to_text(name.removeprefix(reachability.TAG_PREFIX)) for name in retained.tags],
        dropped_objects=database.stored_count - len(retained.locations) + added_count,
        dropped_refs=[
            to_text(ref) for ref in source.refs.resolve_refs(b"refs/") if ref not in retained_refs
        ],
        dropped_files=sorted(old_files - git_dir.file_stats.keys() - _TEMPLATE_FILES),
        deleted=deleted_paths,
    )
