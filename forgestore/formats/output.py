"""The output directory and the result type of an export."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec

from forgestore.errors import ForgestoreError, Problem
from forgestore.operations.checkout.destination import CheckoutDestination

EMPTY_FROM_LABEL = "an ARG with no default"
"""The label that notes use for a base image whose name expands to an empty string."""


class Exported(msgspec.Struct, frozen=True):
    """The result of exporting `revision`. `images` is the number of images written or pushed."""

    revision: str
    path: str
    tasks: int
    images: int
    notes: list[Problem]


@contextmanager
def stage_output_directory(output_directory: Path, last_name: str) -> Iterator[CheckoutDestination]:
    """Yield a destination whose temporary contents move to `output_directory` on success.

    `output_directory` must be missing or empty. The entry `last_name` is moved last.
    """
    destination = CheckoutDestination(Path(os.path.realpath(output_directory)))
    _require_empty_directory(destination)
    with destination.acquire_lock():
        yield destination
        _require_empty_directory(destination)
        destination.publish_files(last_name)


def _require_empty_directory(destination: CheckoutDestination) -> None:
    if destination.directory.is_file() or destination.list_entries():
        message = f"{destination.directory} is not an empty directory"
        raise ForgestoreError(message, "pass a new directory")
