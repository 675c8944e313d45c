"""A progress bar on stderr, drawn only on a terminal."""

import shutil
import sys
import time

_WIDTH = 30
_REDRAW_INTERVAL_SECONDS = 0.05


class ProgressBar:
    """A progress callback that draws a bar on stderr.

    It starts no thread, because a thread would prevent forking workers.
    """

    def __init__(self) -> None:
        self._is_enabled = sys.stderr.isatty()
        self._start_time = self._last_draw_time = 0.0

    def __call__(self, stage: str, completed: int, total: int) -> None:
        now = time.monotonic()
        if not completed:
            self._start_time = now
        is_due = not completed or now - self._last_draw_time > _REDRAW_INTERVAL_SECONDS
        if self._is_enabled and total and is_due:
            filled_width = _WIDTH * completed // total
            remaining_text = ""
            if completed:
                remaining_seconds = (now - self._start_time) * (total - completed) / completed
                remaining_text = f"  {remaining_seconds:.0f} s left"
            bar = ("#" * filled_width).ljust(_WIDTH, ".")
            line = f"{stage} [{bar}] {completed / total:4.0%}{remaining_text}"
            self._draw_line(line[: shutil.get_terminal_size().columns - 1])
            self._last_draw_time = now

    def close(self) -> None:
        if self._last_draw_time:
            self._draw_line("")
            self._last_draw_time = 0.0

    def _draw_line(self, line: str) -> None:
        sys.stderr.write(f"\r\x1b[K{line}")
        sys.stderr.flush()
