"""The progress callback of long-running operations."""

from collections.abc import Callable

type Progress = Callable[[str, int, int], None]
"""A callback that receives the stage's name, the work completed and the stage's total work."""


def ignore_progress(stage: str, completed: int, total: int) -> None:
    """Discard a progress update. This is the default callback."""
