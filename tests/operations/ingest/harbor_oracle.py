"""Print the images that Harbor selects for each package in a directory.

This script runs in Harbor's own interpreter.
"""

import json
import sys
from pathlib import Path

from harbor.models.task.task import Task
from harbor.models.task.verifier_mode import resolve_verifier_environment_definition


def resolve_images(directory):
    """Return the agent's image, then each separate verifier's image. None denotes a built image."""
    task = Task(directory, disable_verification=True)
    steps = task.config.steps or [None]
    verifiers = [
        resolve_verifier_environment_definition(task.config, task.paths, step) for step in steps
    ]
    environments = [
        task.config.environment,
        *(verifier.config for verifier in verifiers if verifier),
    ]
    return [environment.docker_image for environment in environments]


json.dump(
    {directory.name: resolve_images(directory) for directory in Path(sys.argv[1]).iterdir()},
    sys.stdout,
)
