"""Compute the source commits and solution digests of stored tasks, reading each file once."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import Digest, parse_digest
from forgestore.base.encoding import from_json
from forgestore.catalog import content_roots
from forgestore.errors import AbsentError, DamageError, Problem
from forgestore.operations.query.overlap import commits, solutions
from forgestore.operations.query.overlap.commits import DockerfileCheckout
from forgestore.operations.query.overlap.solutions import ParsedSolutionFile, SolutionDigests
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.reader import ContentReader
from forgestore.task import visibility
from forgestore.task.record import Task
from forgestore.task.tree import TaskTree

_MAX_FILE_BYTES = 4 << 20
_TASK_BATCH_SIZE = 20_000
_PARSE_COST_FACTOR = 8  # relative to the cost of reading the same bytes


class TaskFingerprint(NamedTuple):
    """The source commits and the solution digests by which tasks are matched."""

    commits: set[str]
    solution: SolutionDigests


class _FingerprintInput(NamedTuple):
    """A stored file to parse. An `instance` is the task's row in a dataset such as SWE-bench."""

    digest: Digest
    size: int
    role: Literal["solution", "dockerfile", "instance", "envelope"]
    name: bytes = b""


class _ParsedInput(NamedTuple):
    """The data extracted from one file, or the `problems` that prevented reading it."""

    solution_file: ParsedSolutionFile = ParsedSolutionFile()
    commits: Sequence[str] = ()
    checkouts: Sequence[DockerfileCheckout] = ()
    problems: Sequence[Problem] = ()


def compute_fingerprints(workspace: Workspace, tasks: Sequence[Task]) -> Iterator[TaskFingerprint]:
    """Yield the fingerprint of each task, in order. Raise if a required file cannot be read."""
    parsed_inputs: dict[_FingerprintInput, _ParsedInput] = {}
    head = workspace.get_head()
    envelopes = workspace.catalog.envelopes.find_rows(head, (task.task_id for task in tasks))
    for start_index in range(0, len(tasks), _TASK_BATCH_SIZE):
        batch = tasks[start_index : start_index + _TASK_BATCH_SIZE]
        trees = workspace.read_trees(batch)
        files_by_task = [list(_iter_input_files(tree)) for tree in trees]
        for task, task_files in zip(batch, files_by_task, strict=True):
            if envelope := envelopes.get(task.task_id):
                line = envelope.line
                task_files.append(
                    _FingerprintInput(parse_digest(line.digest), line.size, "envelope")
                )
        new_files = {file for files in files_by_task for file in files if file not in parsed_inputs}
        parsed_inputs |= _parse_files(workspace, new_files)
        read_problems = []
        for task, task_files in zip(batch, files_by_task, strict=True):
            causes = [problem for file in task_files for problem in parsed_inputs[file].problems]
            read_problems += content_roots.attribute_problems(task, causes)
        if read_problems:
            raise workspace.build_read_error(read_problems)
        for task, tree, metadata, task_files in zip(
            batch, trees, _load_metadata(workspace, batch), files_by_task, strict=True
        ):
            yield _build_fingerprint(
                task, tree, metadata, {file: parsed_inputs[file] for file in task_files}
            )


def _iter_input_files(tree: TaskTree) -> Iterator[_FingerprintInput]:
    for path, entry in visibility.iter_hidden_files(tree, b"solution"):
        yield _FingerprintInput(entry.digest, entry.size, "solution", path.rpartition(b"/")[2])
    if file := tree.find_file(b"environment/Dockerfile"):
        yield _FingerprintInput(file.digest, file.size, "dockerfile")
    if file := tree.find_file(b"tests/config.json"):
        yield _FingerprintInput(file.digest, file.size, "instance")


def _load_metadata(workspace: Workspace, tasks: Sequence[Task]) -> list[dict[str, Any]]:
    """Return the metadata of each task, including long values that may contain commits.

    The catalog omits long values, such as a list of commits, so those are read from the task.
    """
    incomplete_indexes = [
        index
        for index, task in enumerate(tasks)
        if any(map(commits.is_commit_field, task.long_metadata))
    ]
    documents = workspace.read_full_metadata([tasks[index] for index in incomplete_indexes])
    full_metadata = dict(zip(incomplete_indexes, documents, strict=True))
    return [full_metadata.get(index, task.metadata) for index, task in enumerate(tasks)]


def _build_fingerprint(
    task: Task,
    tree: TaskTree,
    metadata: dict[str, Any],
    parsed_inputs: dict[_FingerprintInput, _ParsedInput],
) -> TaskFingerprint:
    recorded_commits = commits.find_commits_in_fields([metadata, task.labels]).union(
        *(parsed_input.commits for parsed_input in parsed_inputs.values())
    )
    checkouts = [
        checkout for parsed_input in parsed_inputs.values() for checkout in parsed_input.checkouts
    ]
    instruction_digests = [
        entry.digest for entry in tree.listing if entry.path.endswith(b"instruction.md")
    ]
    package_solution, instance_solution = (
        solutions.compute_solution_digests(
            [
                parsed_input.solution_file
                for file, parsed_input in parsed_inputs.items()
                if file.role == role
            ],
            instruction_digests,
        )
        for role in ("solution", "instance")
    )
    solution = SolutionDigests(
        [*package_solution.full_digests, *instance_solution.full_digests],
        package_solution.change_digests or instance_solution.change_digests,
    )
    return TaskFingerprint(
        commits.select_source_commits(task.task_id, recorded_commits, checkouts), solution
    )


def _parse_files(
    workspace: Workspace, files: set[_FingerprintInput]
) -> dict[_FingerprintInput, _ParsedInput]:
    """Fetch and parse `files` in worker processes. A file over `_MAX_FILE_BYTES` is not read."""
    parsed_inputs = dict[_FingerprintInput, _ParsedInput]()
    files_by_content = defaultdict[tuple[Digest, int], list[_FingerprintInput]](list)
    for file in files:
        if file.size > _MAX_FILE_BYTES:
            is_solution = file.role == "solution"
            parsed_inputs[file] = _ParsedInput(
                solutions.describe_opaque_file(file.digest, file.size)
                if is_solution
                else ParsedSolutionFile()
            )
        else:
            files_by_content[file.digest, file.size].append(file)
    workspace.fetcher.fetch_files(digest for digest, _ in files_by_content)
    # Read in pack order, to decompress each frame once.
    find_location = workspace.content.index.find_location
    groups = sorted(
        files_by_content.values(), key=lambda group: find_location(group[0].digest) or ()
    )
    group_costs = [process_pool.FILE_COST + _PARSE_COST_FACTOR * group[0].size for group in groups]
    job = partial(_parse_batch, workspace.content)
    report_progress = partial(workspace.progress, "Comparing")
    for batch_result in process_pool.map_batches(job, groups, group_costs, report_progress):
        parsed_inputs |= batch_result
    return parsed_inputs


def _parse_batch(
    content: ContentReader, groups: Sequence[list[_FingerprintInput]]
) -> dict[_FingerprintInput, _ParsedInput]:
    """Read the content that each group of files shares, and parse it for each file's role."""
    parsed_inputs: dict[_FingerprintInput, _ParsedInput] = {}
    for group in groups:
        try:
            data = content.read_file(group[0].digest, group[0].size)
        except (AbsentError, DamageError) as error:
            parsed_inputs |= dict.fromkeys(group, _ParsedInput(problems=error.problems))
        else:
            parsed_inputs |= {file: _parse_file(file, data) for file in group}
    return parsed_inputs


def _parse_file(file: _FingerprintInput, data: bytes) -> _ParsedInput:
    if file.role == "solution":
        return _ParsedInput(solutions.parse_solution_file(file.name, data))
    if file.role == "dockerfile":
        return _ParsedInput(checkouts=commits.parse_checkouts(data))
    try:
        fields = from_json(data.removeprefix(b"\xef\xbb\xbf"), dict[str, Any])
    except ValueError:  # tests/config.json may have any content
        return _ParsedInput()
    if file.role == "envelope":
        return _ParsedInput(
            commits=list(commits.find_commits_in_fields({"provenance": fields.get("provenance")}))
        )
    patch = fields.get("patch")
    patch_bytes = patch.encode(errors="replace") if isinstance(patch, str) else b""
    return _ParsedInput(
        solutions.parse_solution_file(b"gold.patch", patch_bytes),
        list(commits.find_commits_in_fields(fields)),
    )
