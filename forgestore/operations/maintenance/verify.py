"""Verify every byte of a store or of a checkout."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

import msgspec

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import Digest
from forgestore.base.progress import Progress
from forgestore.catalog import content_roots, refs
from forgestore.catalog.content_roots import ContentRoot, FileRoot
from forgestore.errors import AbsentError, DamageError, Problem, group_problems
from forgestore.operations.checkout import verify
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.index import ContentIndex, get_pack_path
from forgestore.storage.content.quarantine import Quarantine, QuarantinedKeys
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.history import signature_check
from forgestore.storage.history.repository import RefSnapshot


class Verified(msgspec.Struct, frozen=True):
    """The result of verifying a store or a checkout.

    `absent` counts the tasks and images that are only on a remote. `digest` is set for a valid
    checkout. `notes` describes each repair that was made.
    """

    ok: bool
    tasks: int
    images: int
    absent: int
    problems: list[Problem]
    digest: str | None = None
    notes: list[Problem] = []


def verify_checkout(directory: Path, progress: Progress, *, images: bool) -> Verified:
    bench_manifest, problems = verify.find_differences(directory, progress)
    if bench_manifest is None:
        return Verified(ok=False, tasks=0, images=0, absent=0, problems=problems)
    image_ids = bench_manifest.images if images else []
    problems += _find_engine_problems(image_ids, progress, must_be_loaded=True)
    return Verified(
        ok=not problems,
        tasks=bench_manifest.tasks,
        images=len(image_ids),
        absent=0,
        problems=problems,
        digest=None if problems else bench_manifest.digest,
    )


def verify_store(workspace: Workspace, *, images: bool) -> tuple[Verified, list[ContentRoot]]:
    """Verify a store. Return the result, and the content roots that are corrupt or missing."""
    problems = list(workspace.history.find_problems())
    try:
        roots = _verify_history(workspace)
        pushed_roots = workspace.find_pushed_roots()
        if workspace.signers:
            problems += signature_check.find_signature_problems(
                workspace.history, workspace.signers, RefSnapshot(), cache_path=None
            )
    except DamageError as error:
        roots = []
        pushed_roots = set()
        problems += error.problems
    # Bypass the cache, which would hide corruption in the index files that it was built from.
    index = ContentIndex(workspace.content.backend, cache_directory=None)
    problems += find_corrupt_packs(workspace, index).values()
    quarantined_keys = QuarantinedKeys(Quarantine(workspace.path))

    absent_roots = list[ContentRoot]()
    incomplete_roots = list[ContentRoot]()
    content_problems = list[Problem]()
    root_costs = [content_roots.estimate_cost(root, reads_data=True) for root in roots]
    report_progress = partial(workspace.progress, "Verifying")
    workspace.content.reload_index()
    verifier = _ContentVerifier(workspace.content)
    for failures in process_pool.map_batches(verifier, roots, root_costs, report_progress):
        for root, root_problems in failures:
            is_absent = all(problem.code == "absent" for problem in root_problems)
            is_unfetched = is_absent and not index.corrupt_packs
            is_on_remote = is_unfetched and content_roots.get_root_digest(root) in pushed_roots
            if is_on_remote and not has_quarantined_keys(workspace.content, root, quarantined_keys):
                absent_roots.append(root)
            else:
                incomplete_roots.append(root)
                content_problems += root_problems
    problems += workspace.trace_problems(content_problems)
    task_count, image_ids = _summarize_roots(roots)
    absent_task_count, absent_ids = _summarize_roots(absent_roots)
    if images:
        problems += _find_engine_problems(
            sorted(image_ids), workspace.progress, must_be_loaded=False
        )
    result = Verified(
        ok=not problems,
        tasks=task_count - absent_task_count,
        images=len(image_ids - absent_ids),
        absent=absent_task_count + len(absent_ids),
        problems=list(group_problems(problems)),
    )
    return result, incomplete_roots


def has_quarantined_keys(
    content: ContentReader, root: ContentRoot, quarantined_keys: QuarantinedKeys
) -> bool:
    """Return whether `root` is missing an object that was quarantined with a corrupt pack."""
    try:
        keys = content_roots.collect_required_keys([content], root) if quarantined_keys else []
    except DamageError:
        return True
    return any(key in quarantined_keys and not content.index.find_location(key) for key in keys)


def _summarize_roots(roots: Sequence[ContentRoot]) -> tuple[int, set[str]]:
    """Return the number of roots that are tasks, and the image ids of the other roots."""
    files = [root for root in roots if isinstance(root, FileRoot)]
    return len(roots) - len(files), {image.id for file in files for image in file.images}


def _verify_history(workspace: Workspace) -> list[ContentRoot]:
    """Verify every revision and bench, and return the content roots that they reference."""
    history = workspace.history
    catalog = workspace.catalog
    revisions = history.list_all_revisions()
    for revision in revisions:
        catalog.validate_revision(revision)
    for bench in refs.list_benches(catalog, history.read_refs()):
        bench.list_tasks()
    return content_roots.collect_revision_roots(catalog, revisions)


def _find_engine_problems(
    image_ids: Sequence[str], progress: Progress, *, must_be_loaded: bool
) -> list[Problem]:
    if not image_ids:
        return []
    from forgestore.image import engine_check

    return engine_check.find_engine_problems(image_ids, progress, must_be_loaded=must_be_loaded)


def find_corrupt_packs(workspace: Workspace, index: ContentIndex) -> dict[str, Problem]:
    """Hash every pack, and return the problem of each corrupt pack, by pack name."""
    problems = dict(index.corrupt_packs)
    paths = [workspace.path / get_pack_path(pack) for pack in index.packs]
    report_progress = partial(workspace.progress, "Verifying packs")
    pack_sizes = [sizes.pack_bytes for sizes in index.packs.values()]
    results = process_pool.map_batches(_find_hash_mismatches, paths, pack_sizes, report_progress)
    for corrupt_paths in results:
        for path in corrupt_paths:
            problems[path.stem] = Problem(str(path), "does not match the SHA-256 in its name")
    return problems


def _find_hash_mismatches(paths: Sequence[Path]) -> list[Path]:
    corrupt_paths = []
    for path in paths:
        try:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != path.stem:
                    corrupt_paths.append(path)
        except FileNotFoundError:
            continue  # gc deleted it, after verifying the objects that it moved
    return corrupt_paths


@dataclass
class _ContentVerifier:
    content: ContentReader
    verified_files: set[tuple[Digest, int]] = field(default_factory=set)

    def __call__(self, roots: Sequence[ContentRoot]) -> list[tuple[ContentRoot, list[Problem]]]:
        self.verified_files.clear()
        return [(root, problems) for root in roots if (problems := list(self._find_problems(root)))]

    def _find_problems(self, root: ContentRoot) -> Iterator[Problem]:
        try:
            files = content_roots.list_verified_files(self.content, root)
        except (AbsentError, DamageError) as error:
            files = []
            yield from content_roots.attribute_problems(root, error)
        for file in set(files) - self.verified_files:
            try:
                for _ in self.content.stream_file(*file):
                    pass
                self.verified_files.add(file)
            except (AbsentError, DamageError) as error:
                yield from content_roots.attribute_problems(root, error)
