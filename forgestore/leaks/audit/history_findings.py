"""Report git history that is not reachable from the task's HEAD. This needs no solution."""

from collections.abc import Callable, Iterator

from forgestore.base.digest import format_digest
from forgestore.base.encoding import to_bytes
from forgestore.fs.protocol import join_path, walk_paths
from forgestore.git.objects import COMMIT, TREE
from forgestore.git.repository import GitRepository, translate_git_errors
from forgestore.leaks.audit import reachability
from forgestore.leaks.audit.agent_view import AgentView
from forgestore.leaks.audit.reachability import ReachableObjects
from forgestore.results.verdicts import Finding, FindingKind

SEAL_REMEDY = "seal it"
_OTHER_VCS_DIRECTORIES = (".jj", ".sl", ".hg", ".bzr", "_darcs", ".pijul")


def find_history_leaks(
    view: AgentView, get_reachable: Callable[[GitRepository], ReachableObjects]
) -> Iterator[Finding]:
    for repository, checkouts in reachability.find_task_repositories(view):
        try:
            with translate_git_errors():
                reachable_sets = list(map(get_reachable, checkouts))
                yield from _find_unreachable_data(repository, reachable_sets, view)
        except ValueError as error:
            git_directory = repository.paths.git_directory
            detail = f"cannot be read: {error}"
            digest = format_digest(reachability.compute_repository_digest(repository))
            yield Finding(git_directory, None, "unopened", "unknown", detail, SEAL_REMEDY, digest)
    yield from _find_other_vcs_history(view)


def _find_unreachable_data(
    repository: GitRepository, reachable_sets: list[ReachableObjects], view: AgentView
) -> Iterator[Finding]:
    database = repository.database
    git_directory = repository.paths.git_directory
    layer = view.get_layer_index(git_directory)
    unreachable_ids = {
        object_id
        for object_id, location in database.locations.items()
        if location < database.first_added_location
    }
    for reachable_objects in reachable_sets:
        unreachable_ids -= reachable_objects.blobs_and_tags
        unreachable_ids -= reachable_objects.trees
        unreachable_ids -= reachable_objects.commits
    unreachable_ids.discard(repository.object_format.compute_id(TREE, b""))
    if unreachable_ids:
        locations = sorted(map(database.locations.__getitem__, unreachable_ids))
        detail = f"contains {len(unreachable_ids):,} objects that the task's HEAD does not need"
        finding_kind: FindingKind = "remains"
        if any(database.read_at_location(location)[0] == COMMIT for location in locations):
            finding_kind = "future"
            detail = f"{detail}, including commits"
        digest = _compute_finding_digest(list(unreachable_ids))
        yield Finding(git_directory, layer, finding_kind, "strong", detail, SEAL_REMEDY, digest)
    if paths := list(reachability.find_saved_changes(repository, reachable_sets)):
        first_name = paths[0].removeprefix(f"{git_directory}/")
        detail = f"stores changes that are not in HEAD, in {first_name}"
        contents = [to_bytes(path) + (view.read_file(path) or b"") for path in paths]
        digest = _compute_finding_digest(contents)
        yield Finding(git_directory, layer, "remains", "strong", detail, SEAL_REMEDY, digest)


def _find_other_vcs_history(view: AgentView) -> Iterator[Finding]:
    """Report other version control systems' history, which is not parsed and may be a leak."""
    # Sealing deletes these directories only if they are next to a `.git`.
    remedies = {view.workdir: "delete it, or waive the finding"}
    remedies |= {checkout.paths.path: SEAL_REMEDY for checkout in view.checkouts}
    for work_tree, remedy in remedies.items():
        for directory in (join_path(work_tree, name) for name in _OTHER_VCS_DIRECTORIES):
            if not view.files.list_directory(directory):
                continue
            paths = list(walk_paths(view.files, directory))
            if paths and view.tracked_paths.isdisjoint(paths):  # tracked files are test data
                detail = "is the history of another version control system, which is not searched"
                layer = view.get_layer_index(directory)
                digest = format_digest(reachability.compute_listing_digest(view.files, paths))
                yield Finding(directory, layer, "unopened", "unknown", detail, remedy, digest)


def _compute_finding_digest(digest_inputs: list[bytes]) -> str:
    return format_digest(reachability.compute_set_digest(digest_inputs))
