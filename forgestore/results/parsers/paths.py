"""Derive run names from paths, and resolve the files that a result may reference."""

import os
import re
from pathlib import PurePath

from forgestore.errors import Problem

_GENERIC_NAME = re.compile(
    r"(all[-_]|final[-_]|eval[-_])?"
    r"(result|report|record|score|grade|output|out|log|traj|eval|run)s?|trajectories",
    re.IGNORECASE,
)


def derive_run_name(directory: str, stem: str = "") -> str:
    """Return the last path component that is not a generic name like `results` or `logs`."""
    names = [name for name in (stem, *reversed(PurePath(directory).parts[1:])) if name]
    return next((name for name in names if not _GENERIC_NAME.fullmatch(name)), stem or "results")


def get_run_directory(path: str, task_id: str) -> str:
    """Return the run directory of `path`, skipping a parent that is named `task_id`."""
    directory = os.path.dirname(path)
    return os.path.dirname(directory) if os.path.basename(directory) == task_id else directory


def resolve_contained_file(directory: str, name: str, notes: list[Problem]) -> str | None:
    """Return the real path of the file `name`, if it is inside the resolved `directory`.

    An agent writes its own trace, and could replace it with a link to any of the user's files.
    """
    path = os.path.join(directory, name)
    if not os.path.lexists(path):
        return None
    real_path = os.path.realpath(path)
    if real_path.startswith(os.path.join(directory, "")) and os.path.isfile(real_path):
        return real_path
    notes.append(Problem(path, f"was not kept, as it is not a file below {directory}"))
    return None
