"""Print Harbor's digest and error for each package in a directory. Runs in Harbor's Python."""

import json
import sys
from pathlib import Path

from harbor.models.task.task import Task
from harbor.publisher.packager import Packager


def inspect_package(directory):
    error_message = None
    try:
        digest = "sha256:" + Packager.compute_content_hash(directory)[0]
    except OSError, RuntimeError, ValueError:
        digest = None
    try:
        Task(directory, disable_verification=True)
    except (OSError, RuntimeError, ValueError) as error:
        error_message = str(error)
    return {"digest": digest, "error": error_message}


json.dump(
    {directory.name: inspect_package(directory) for directory in Path(sys.argv[1]).iterdir()},
    sys.stdout,
)
