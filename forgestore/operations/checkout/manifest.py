"""The manifest files of a checkout, against which it can be verified without a store."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec

from forgestore.base import checksums
from forgestore.base.digest import sha256
from forgestore.base.encoding import to_bytes, to_json, to_text
from forgestore.catalog.refs import TaskSelection
from forgestore.task.listing import Listing
from forgestore.task.record import Task

FORMAT_VERSION = 1
TASKS_DIRECTORY = "tasks"
MANIFEST_FILE = "MANIFEST.jsonl"
CHECKSUMS_FILE = to_text(checksums.CHECKSUMS_FILENAME)
BENCH_FILE = "bench.json"
ROOT_NAMES = (TASKS_DIRECTORY, MANIFEST_FILE, CHECKSUMS_FILE, BENCH_FILE)
TEMP_NAME = ".forgestore-partial"
IGNORED_NAMES = {TEMP_NAME, "lost+found"}  # may be present at the root of a file system


class BenchManifest(msgspec.Struct, frozen=True):
    """The contents of bench.json. `name` is None unless the checkout is a complete bench."""

    format: int
    name: str | None
    revision: str
    root: str
    digest: str
    tasks: int
    images: list[str]


class ManifestRow(Task, frozen=True, gc=False):
    """A catalog row, plus the file attributes that SHA256SUMS cannot express."""

    executable: list[str]
    links: dict[str, str]
    empty_folders: list[str]


class TaskManifestLines(NamedTuple):
    """One task's lines in MANIFEST.jsonl and in SHA256SUMS."""

    task_id: str
    manifest: bytes
    checksums: bytes


def encode_bench_manifest(selection: TaskSelection, tasks: Sequence[Task], digest: str) -> bytes:
    assert selection.revision is not None
    bench = selection.bench
    revision = selection.revision
    name = bench.name if bench and bench.tasks == len(tasks) else None
    bench_manifest = BenchManifest(
        FORMAT_VERSION,
        name,
        revision.revision,
        revision.root,
        digest,
        len(tasks),
        collect_image_ids(tasks),
    )
    return msgspec.json.format(to_json(bench_manifest)) + b"\n"


def collect_image_ids(tasks: Sequence[Task]) -> list[str]:
    return sorted({binding.image for task in tasks for binding in task.images})


def encode_task_lines(task: Task, listing: Listing) -> TaskManifestLines:
    parents = {entry.path.rpartition(b"/")[0] for entry in listing}
    row = ManifestRow(
        **msgspec.structs.asdict(task),
        executable=[to_text(entry.path) for entry in listing if entry.kind == "exec"],
        links={to_text(entry.path): to_text(entry.target) for entry in listing if entry.target},
        empty_folders=[
            to_text(entry.path)
            for entry in listing
            if entry.kind == "folder" and entry.path not in parents
        ],
    )
    prefix = to_bytes(f"{TASKS_DIRECTORY}/{task.task_id}/")
    checksum_lines = checksums.format_checksums(
        [(prefix + entry.path, entry.digest) for entry in listing if entry.digest]
    )
    return TaskManifestLines(task.task_id, to_json(row) + b"\n", checksum_lines)


def render_root_files(
    bench_manifest: bytes, task_lines: Sequence[TaskManifestLines]
) -> dict[str, bytes]:
    """Return the contents of MANIFEST.jsonl, bench.json and SHA256SUMS, by file name."""
    sorted_lines = sorted(task_lines)
    files = {
        MANIFEST_FILE: b"".join([lines.manifest for lines in sorted_lines]),
        BENCH_FILE: bench_manifest,
    }
    root_checksums = checksums.format_checksums(
        (name.encode(), sha256(data)) for name, data in files.items()
    )
    task_checksums = (lines.checksums for lines in sorted_lines)
    return files | {CHECKSUMS_FILE: b"".join([root_checksums, *task_checksums])}
