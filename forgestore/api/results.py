"""The `Store` methods for agent results."""

from collections.abc import Iterable
from pathlib import Path
from typing import IO, TYPE_CHECKING

from forgestore.api.base import StoreBase, Strings, StrPath, to_path_list, to_string_list

if TYPE_CHECKING:
    from forgestore.operations.ingest.results import Recorded
    from forgestore.operations.query.attempts import Compared
    from forgestore.operations.query.stats import Rates, Stats
    from forgestore.operations.report.page import Reported


class ResultMethods(StoreBase):
    def runs_add(
        self,
        paths: StrPath | Iterable[StrPath],
        *,
        name: str | None = None,
        at: str | None = None,
        note: str | None = None,
    ) -> Recorded:
        """Record results under the run `name`.

        `at` is the REF that was run. It is required if a task id matches several versions.
        """
        from forgestore.operations.ingest import results

        with self._open_workspace(will_commit=True) as workspace:
            return results.add_results(workspace, to_path_list(paths), name, at, note)

    def runs(self) -> list[Rates]:
        """Return the solve rates of each run. `value` is the run's name."""
        from forgestore.operations.query.stats import compute_run_rates

        with self._open_workspace() as workspace:
            return compute_run_rates(workspace)

    def trace(self, run: str, task_id: str, *, attempt: str | None = None) -> IO[bytes]:
        """Open a verified copy of an attempt's trace for reading."""
        from forgestore.operations.query.show import open_trace

        with self._open_workspace() as workspace:
            return open_trace(workspace, run, task_id, attempt)

    def stats(
        self, ref: str = "main", *, by: str | None = None, runs: Strings = (), where: Strings = ()
    ) -> Stats:
        """Return the solve rates of a REF's tasks.

        `by` groups them by `run`, `model`, `agent` or a task field.
        """
        from forgestore.operations.query.stats import compute_stats

        with self._open_workspace() as workspace:
            return compute_stats(workspace, ref, by, to_string_list(runs), to_string_list(where))

    def compare(self, before: str, after: str) -> Compared:
        """Return the tasks whose status or reason differs between two runs."""
        from forgestore.operations.query.attempts import compare_runs

        with self._open_workspace() as workspace:
            return compare_runs(workspace, before, after)

    def report(self, file: StrPath, ref: str = "main") -> Reported:
        """Write a self-contained HTML report on a REF to `file`. It contains no solutions."""
        from forgestore.operations.report.page import write_report

        with self._open_workspace() as workspace:
            return write_report(workspace, ref, Path(file))
