"""Verify a checkout against its manifest files."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from forgestore.base import checksums
from forgestore.base.concurrency import process_pool
from forgestore.base.digest import Digest, format_digest, sha256
from forgestore.base.encoding import from_json, from_json_lines, to_bytes, to_text
from forgestore.base.progress import Progress
from forgestore.catalog.bench import compute_bench_digest
from forgestore.errors import (
    DamageError,
    NotFoundError,
    Problem,
    check_format_version,
    make_corruption_error,
)
from forgestore.operations.checkout import manifest
from forgestore.operations.checkout.manifest import (
    BENCH_FILE,
    CHECKSUMS_FILE,
    MANIFEST_FILE,
    TASKS_DIRECTORY,
    BenchManifest,
    ManifestRow,
)
from forgestore.storage.content.writer import HashingSink
from forgestore.task import listing
from forgestore.task.listing import ListingEntry
from forgestore.task.scanner import DirectoryScan

_UNLISTED_REASON = "is not in the manifest"

type _ExpectedTask = tuple[ManifestRow, dict[bytes, Digest]]


def find_differences(
    directory: Path, progress: Progress
) -> tuple[BenchManifest | None, list[Problem]]:
    """Return a checkout's bench manifest, and a problem for each changed, missing or extra path."""
    names = set(os.listdir(directory)) - manifest.IGNORED_NAMES
    if not names & {BENCH_FILE, MANIFEST_FILE}:
        hint = "pass a directory that `forgestore checkout` created"
        raise NotFoundError(f"{directory} is not a checkout: it has no {BENCH_FILE}", hint)
    problems = [
        Problem(name, _UNLISTED_REASON) for name in sorted(names.difference(manifest.ROOT_NAMES))
    ]
    try:
        bench_manifest, expected_tasks = _read_manifests(directory, problems)
        if (directory / TASKS_DIRECTORY).is_symlink() or not (directory / TASKS_DIRECTORY).is_dir():
            raise make_corruption_error(TASKS_DIRECTORY, "is missing")
    except DamageError as error:
        return None, [*problems, *error.problems]
    listed_ids = {row.task_id for row, _ in expected_tasks}
    extra_names = set(map(to_text, os.listdir(bytes(directory / TASKS_DIRECTORY)))) - listed_ids
    problems += [Problem(f"{TASKS_DIRECTORY}/{name}", _UNLISTED_REASON) for name in extra_names]
    task_costs = [row.size + row.files * process_pool.FILE_COST for row, _ in expected_tasks]
    verifier = _TaskVerifier(directory)
    report_progress = partial(progress, "Verifying")
    results = process_pool.map_batches(verifier, expected_tasks, task_costs, report_progress)
    for batch_problems in results:
        problems += batch_problems
    return bench_manifest, sorted(problems, key=lambda problem: problem.path)


def _read_manifests(
    directory: Path, problems: list[Problem]
) -> tuple[BenchManifest, list[_ExpectedTask]]:
    """Read bench.json, MANIFEST.jsonl and SHA256SUMS, and check them against each other."""
    contents = {}
    for name in (BENCH_FILE, MANIFEST_FILE, CHECKSUMS_FILE):
        if not (directory / name).is_file():
            raise make_corruption_error(name, "is missing")
        contents[name] = (directory / name).read_bytes()
    lines, _ = checksums.parse_checksums(contents[CHECKSUMS_FILE])
    digests = dict(lines)
    for name in (BENCH_FILE, MANIFEST_FILE):
        if digests.pop(name.encode(), None) != sha256(contents[name]):
            raise make_corruption_error(name, f"does not match {CHECKSUMS_FILE}")
    try:
        bench_manifest = from_json(contents[BENCH_FILE], BenchManifest)
        check_format_version("the checkout", bench_manifest.format, manifest.FORMAT_VERSION)
        rows = from_json_lines(contents[MANIFEST_FILE], list[ManifestRow])
        has_valid_ids = all(listing.is_task_id(row.task_id) for row in rows)
        if compute_bench_digest(rows) != bench_manifest.digest or not has_valid_ids:
            raise ValueError("the task ids or digests do not match the bench digest")
        if manifest.collect_image_ids(rows) != bench_manifest.images:
            raise ValueError("the tasks' images differ from the listed images")
    except ValueError as error:
        reason = f"does not agree with {BENCH_FILE}: {error}"
        raise make_corruption_error(MANIFEST_FILE, reason) from None
    digests_by_task: dict[bytes, dict[bytes, Digest]] = {to_bytes(row.task_id): {} for row in rows}
    has_extra_lines = len(lines) != len(digests) + 2
    for path, digest in digests.items():
        match = re.fullmatch(rb"tasks/([^/]+)/(.+)", path, re.DOTALL)
        if match and match[1] in digests_by_task:
            digests_by_task[match[1]][match[2]] = digest
        else:
            has_extra_lines = True
    if has_extra_lines or checksums.format_checksums(lines) != contents[CHECKSUMS_FILE]:
        problems.append(Problem(CHECKSUMS_FILE, "was changed"))
    return bench_manifest, [(row, digests_by_task[to_bytes(row.task_id)]) for row in rows]


@dataclass
class _TaskVerifier:
    directory: Path

    def __call__(self, batch: Sequence[_ExpectedTask]) -> list[Problem]:
        return [
            Problem(
                f"{TASKS_DIRECTORY}/{row.task_id}/{to_text(path)}".rstrip("/"),
                reason,
                (row.task_id,),
            )
            for row, digests in batch
            for path, reason in self._verify_task(row, digests)
        ]

    def _verify_task(
        self, row: ManifestRow, digests: dict[bytes, Digest]
    ) -> list[tuple[bytes, str]]:
        root = bytes(self.directory / TASKS_DIRECTORY) + b"/" + to_bytes(row.task_id)
        if os.path.islink(root) or not os.path.isdir(root):
            return [(b"", "is missing")]
        scan = DirectoryScan(root)
        entries = scan.read_files(HashingSink())
        reasons = {
            to_bytes(problem.path)[len(root) + 1 :]: problem.reason for problem in scan.problems
        }
        listing_digest = format_digest(sha256(listing.encode_listing(entries)))
        task_digest = format_digest(listing.compute_task_digest(entries, row.image_ids))
        file_digests = {entry.path: entry.digest for entry in entries if entry.digest}
        if listing_digest == row.listing and task_digest == row.digest and file_digests == digests:
            return list(reasons.items())
        reasons = dict(_find_mismatches(entries, row, digests)) | reasons
        return list(reasons.items()) or [(b"", f"was changed together with {CHECKSUMS_FILE}")]


def _find_mismatches(
    entries: listing.Listing, row: ManifestRow, digests: dict[bytes, Digest]
) -> Iterator[tuple[bytes, str]]:
    executable_paths = set(map(to_bytes, row.executable))
    leaves = [
        ListingEntry(path, "exec" if path in executable_paths else "file", 0, digests[path])
        for path in digests
    ]
    leaves += [
        ListingEntry(to_bytes(path), "link", target=to_bytes(target))
        for path, target in row.links.items()
    ]
    leaves += [ListingEntry(to_bytes(path), "folder") for path in row.empty_folders]
    expected_entries = {leaf.path: leaf for leaf in leaves}
    for leaf in leaves:
        for separator_match in re.finditer(b"/", leaf.path):
            parent = leaf.path[: separator_match.start()]
            expected_entries[parent] = ListingEntry(parent, "folder")
    for entry in entries:
        expected_entry = expected_entries.pop(entry.path, None)
        if expected_entry is None:
            yield entry.path, "is not in the task's listing"
        elif (entry.digest, entry.target) != (expected_entry.digest, expected_entry.target):
            yield entry.path, "was changed"
        elif entry.kind != expected_entry.kind:
            bit_state = "on" if entry.kind == "exec" else "off"
            yield entry.path, f"has a different mode: its exec bit is {bit_state}"
    for path in expected_entries:
        yield path, "is missing"
