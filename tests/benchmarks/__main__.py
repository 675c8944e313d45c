"""Time forgestore against its peers, and print Markdown tables."""

import argparse
import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from fnmatch import fnmatch
from pathlib import Path

from tests.benchmarks import report
from tests.benchmarks.measurement import RowResult, measure_row
from tests.benchmarks.process import StepError
from tests.benchmarks.rows import ROWS, Row
from tests.benchmarks.steps import StepFactory
from tests.benchmarks.tools import TOOLS, Baseline, Forgestore, Tool
from tests.benchmarks.workspace import BenchmarkWorkspace

# Small files come last, because their temporary directories are deleted only at the end.
WORKLOAD_ORDER = ("huge", "giant", "images", "installs", "trees", "small")


def matches_pattern(row: Row, pattern: str) -> bool:
    """Return whether `pattern` is the row's section, its key, or a glob that matches its key."""
    return fnmatch(row.key, pattern) or row.key.startswith(f"{pattern}.")


def parse_arguments() -> argparse.Namespace:
    """Parse the command line, and reject arguments that would otherwise fail after the runs."""
    parser = argparse.ArgumentParser(
        prog="python -m tests.benchmarks",
        description=__doc__,
        epilog=f"rows: {', '.join(row.key for row in ROWS)}",
    )
    tool_names = [tool.name for tool in TOOLS]
    add_option = parser.add_argument
    add_option("--only", nargs="+", default=["*"], metavar="ROW", help="sections, rows or globs")
    add_option(
        "--tools",
        nargs="+",
        default=tool_names,
        choices=tool_names,
        metavar="TOOL",
        help=" ".join(tool_names),
    )
    add_option("--runs", type=int, default=5, help="timed runs after the warm-up (default: 5)")
    add_option("--seed", type=int, default=0, help="of the workloads (default: 0)")
    add_option("--work", type=Path, default=Path("build/bench"), help="default: build/bench")
    add_option("--wheels", type=Path, help="download cache (default: WORK/wheels)")
    add_option("--write", type=Path, metavar="PAGE", help="also put the report into this page")
    args = parser.parse_args()
    for pattern in args.only:
        if not any(matches_pattern(row, pattern) for row in ROWS):
            parser.error(f"no row matches {pattern!r}; --help lists them")
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    if args.write and not report.has_markers(args.write):
        parser.error(f"{args.write} needs the lines {report.START_MARKER} and {report.END_MARKER}")
    return args


def find_installed_tools(names: Sequence[str], workspace: BenchmarkWorkspace) -> Iterator[Tool]:
    """Yield the named tools that are installed, and print a warning for each missing tool."""
    for tool in (tool_class(workspace) for tool_class in TOOLS if tool_class.name in names):
        if tool.is_installed():
            yield tool
        else:
            print(f"skipping {tool.name}: {tool.program} was not found", file=sys.stderr)


def measure_workload(
    workload: str,
    rows: Sequence[Row],
    tools: Sequence[Tool],
    workspace: BenchmarkWorkspace,
    run_count: int,
) -> Iterator[RowResult]:
    """Measure the rows that use `workload` and that include at least one of `tools`."""
    factories: dict[str, StepFactory] = {}
    for row in (row for row in rows if row.section.workload == workload):
        row_factories = {
            tool.name: factories.setdefault(tool.name, StepFactory(tool, workload, workspace))
            for tool in tools
            if tool.name in (Forgestore.name, Baseline.name, *row.peers)
        }
        if row_factories:
            yield measure_row(row, row_factories, run_count)


def main() -> int:
    """Run the benchmark. The exit status is 1 if a measured command fails."""
    args = parse_arguments()
    rows = [row for row in ROWS if any(matches_pattern(row, pattern) for pattern in args.only)]
    work_directory = args.work.resolve()
    wheel_directory = (args.wheels or args.work / "wheels").resolve()
    with closing(BenchmarkWorkspace(work_directory, wheel_directory, args.seed)) as workspace:
        tools = list(find_installed_tools(args.tools, workspace))
        versions = dict.fromkeys(tool.get_version() for tool in tools)
        results: list[RowResult] = []
        for workload in WORKLOAD_ORDER:
            workspace.delete_large_files(include_kept=True)
            results += measure_workload(workload, rows, tools, workspace, args.runs)
        if not results:
            sys.exit("nothing was measured: no installed tool takes part in these rows")
        text = report.render_report(
            results, report.describe_hardware(work_directory), versions, args.runs
        )
        print(text, flush=True)
        if any(result.failed_tools for result in results):
            sys.exit("some commands failed (see above), so no page was written")
        if args.write:
            report.write_report(args.write, text)
    return 0


if __name__ == "__main__":
    try:
        sys.exit(main())
    except StepError as error:
        sys.exit(str(error))
