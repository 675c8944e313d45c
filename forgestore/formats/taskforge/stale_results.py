"""Find the result and gate files in exported packages that belong to earlier versions."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from forgestore.operations.ingest.pending_results import find_recorded_paths
from forgestore.operations.workspace import Workspace
from forgestore.results.parsers.taskforge import GATE_FILENAME, RESULT_FILENAME, RUNS_DIRECTORY
from forgestore.task.record import Task


def find_stale_files(
    workspace: Workspace, tasks: Sequence[Task], directory: Path
) -> dict[str, list[str]]:
    """Return each package's result files that are not recorded for its current version.

    These files remain in a package after a build or an edit, and another store could not detect
    that they are stale.
    """
    recorded_files = find_recorded_paths(workspace, (task.digest for task in tasks))
    return {
        task.task_id: sorted(
            path
            for path in _iter_result_files(directory / task.task_id)
            if (task.digest, path) not in recorded_files
        )
        for task in tasks
    }


def _iter_result_files(package: Path) -> Iterator[str]:
    for pattern in (GATE_FILENAME, f"{RUNS_DIRECTORY}/*/{RESULT_FILENAME}"):
        yield from (str(path.relative_to(package)) for path in package.glob(pattern))
