"""Find and read the result files at or below the given paths."""

import os
import re
from collections.abc import Collection, Iterable, Iterator, Sequence
from functools import partial

from forgestore.base.concurrency import process_pool
from forgestore.base.progress import Progress
from forgestore.errors import Problem
from forgestore.results.parsers import detect, swebench, swebench_join, taskforge
from forgestore.results.parsers.detect import ParsedResultFile
from forgestore.results.record import ParsedResults

_AUXILIARY_FILENAMES = {
    *("config.json", "lock.json", "registry.json", "preds.json", "all_preds.jsonl", "run.json"),
    *("MANIFEST.jsonl", "image.json", "bench.json"),
}
"""Files that accompany results but contain none. They are skipped without a note."""

_NO_RESULTS_REASON = (
    "contains no finished Harbor trial, swe-task-forge run, mini-swe-agent trajectory, "
    "SWE-bench report or plain record"
)


def read_results(paths: Iterable[str | os.PathLike[str]], progress: Progress) -> ParsedResults:
    """Read the results at or below `paths`, ordered by argument and then by file name."""
    results = ParsedResults()
    explicit_paths = set[str]()
    files_by_path = {
        os.fspath(path): _list_files(os.fspath(path), explicit_paths, results) for path in paths
    }
    unique_files = dict.fromkeys(file for files in files_by_path.values() for file in files or [])
    files = [
        file
        for file in unique_files
        if not (os.path.islink(file) and os.path.realpath(file) in unique_files)
    ]
    read_costs = [
        process_pool.FILE_COST + (os.path.getsize(file) if os.path.isfile(file) else 0)
        for file in files
    ]
    parse_results: dict[str, ParsedResultFile | Problem | None] = {}
    report_progress = partial(progress, "Reading results")
    read_batch = partial(_read_files, explicit_paths)
    for batch in process_pool.map_batches(read_batch, files, read_costs, report_progress):
        parse_results |= batch
    ordered_results = [parse_results.get(file) for file in files]
    parsed_files = [result for result in ordered_results if isinstance(result, ParsedResultFile)]
    for parsed_file in parsed_files:
        results.records.extend(parsed_file.records)
        results.problems.extend(parsed_file.problems)
        results.notes.extend(parsed_file.notes)
    results.notes.extend(result for result in ordered_results if isinstance(result, Problem))
    trajectories = (trajectory for file in parsed_files for trajectory in file.trajectories)
    grades = (grade for file in parsed_files for grade in file.grades)
    swebench_join.join_results(trajectories, grades, results)
    for path, path_files in files_by_path.items():
        path_results = (
            parse_results.get(file) or parse_results.get(os.path.realpath(file))
            for file in path_files or []
        )
        has_results = any(isinstance(result, ParsedResultFile) for result in path_results)
        if path_files is not None and not has_results:
            results.problems.append(Problem(path, _NO_RESULTS_REASON))
    return ParsedResults(
        results.records, [*dict.fromkeys(results.problems)], [*dict.fromkeys(results.notes)]
    )


def _list_files(path: str, explicit_paths: set[str], results: ParsedResults) -> list[str] | None:
    """Return the candidate files for `path`, or None if it is invalid.

    Directories are resolved, so that each file has one canonical path.
    """
    if os.path.isdir(path):
        return list(walk_result_files(os.path.realpath(path), results))
    if not os.path.isfile(path):
        reason = "is not a file or directory" if os.path.exists(path) else "does not exist"
        results.problems.append(Problem(path, reason))
        return None
    directory, name = os.path.split(path)
    file = os.path.join(os.path.realpath(directory), name)
    explicit_paths.add(file)
    return [file]


def _read_files(
    explicit_paths: set[str], files: Sequence[str]
) -> dict[str, ParsedResultFile | Problem | None]:
    return {file: _read_file(file, is_explicit=file in explicit_paths) for file in files}


def _read_file(path: str, *, is_explicit: bool) -> ParsedResultFile | Problem | None:
    """Parse one file. Unless `is_explicit`, a file without results produces at most a note."""
    name = os.path.basename(path)
    if name in _AUXILIARY_FILENAMES and not is_explicit:
        return None
    try:
        return detect.parse_result_file(path)
    except OSError as error:
        reason = f"cannot be read: {error.strerror}"
    except detect.NoResultsError as error:
        if not is_explicit:
            is_job_summary = isinstance(error, detect.JobSummaryError)
            return None if is_job_summary else Problem(path, f"was skipped: it {error}")
        reason = str(error)
    except ValueError as error:
        reason = f"cannot be read: {error}"
    return ParsedResultFile(problems=[Problem(path, reason)])


_SKIPPED_DIRECTORIES = (".git", ".forgestore")
_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_TRIAL_MARKERS = (
    ("trial.log",),
    ("result.json", "agent"),
    ("result.json", "steps"),
    ("config.json", "agent", "verifier"),
)
_UNSUPPORTED_FILENAME = re.compile(
    r"^results?.*\.(csv|tsv|parquet|xlsx)$|\.jsonl?\.(gz|zst)$|\.traj$"
)


def walk_result_files(root: str, results: ParsedResults) -> Iterator[str]:
    """Yield the candidate files below `root` by name, and note skipped files in `results`."""
    stack = [root]
    while stack:
        directory = stack.pop()
        try:
            with os.scandir(directory) as listing:
                entries = {
                    entry.name: entry for entry in listing if entry.name not in _SKIPPED_DIRECTORIES
                }
        except OSError as error:
            results.problems.append(Problem(directory, f"cannot be read: {error.strerror}"))
            continue
        subdirectories = []
        for name in _select_names(directory, entries.keys(), results):
            entry = entries[name]
            if entry.is_dir(follow_symlinks=False):
                subdirectories.append(entry.path)
            elif entry.is_symlink() and os.path.isdir(entry.path):
                reason = "is a link, and was not followed; pass its path to add its target"
                results.notes.append(Problem(entry.path, reason))
            elif entry.name.lower().endswith(_JSON_SUFFIXES) or entry.name == swebench.LOG_FILENAME:
                yield entry.path
            elif _UNSUPPORTED_FILENAME.search(entry.name):
                results.notes.append(Problem(entry.path, "was skipped: only JSON is read"))
        stack += reversed(subdirectories)


def _select_names(directory: str, names: Collection[str], results: ParsedResults) -> list[str]:
    """Return the `names` in `directory` that may contain results.

    In a package or an attempt, all other files belong to the task or the agent.
    """
    if "task.toml" in names:
        result_names = (taskforge.GATE_FILENAME, taskforge.RUNS_DIRECTORY)
        return [name for name in result_names if name in names]
    if swebench.LOG_FILENAME in names:
        has_report = swebench.REPORT_FILENAME in names
        return [swebench.REPORT_FILENAME if has_report else swebench.LOG_FILENAME]
    if not _is_attempt_directory(directory, names):
        return sorted(name for name in names if not name.startswith("._"))  # AppleDouble files
    if taskforge.RESULT_FILENAME in names:
        return [taskforge.RESULT_FILENAME]
    results.notes.append(Problem(directory, "has no result.json, so it was skipped as unfinished"))
    return []


def _is_attempt_directory(directory: str, names: Collection[str]) -> bool:
    if any(all(name in names for name in markers) for markers in _TRIAL_MARKERS):
        return True
    is_run = os.path.basename(os.path.dirname(directory)) == taskforge.RUNS_DIRECTORY
    other_json_files = (
        name for name in names if name.endswith(_JSON_SUFFIXES) and name != taskforge.TRACE_FILENAME
    )
    has_logs = taskforge.TRACE_FILENAME in names or "suite.log" in names
    return is_run and has_logs and (taskforge.RESULT_FILENAME in names or not any(other_json_files))
