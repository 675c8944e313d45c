"""Format benchmark results as Markdown."""

import os
import platform
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

from tests.benchmarks.measurement import SLOW_PEER_FACTOR, RowResult
from tests.benchmarks.process import CORE_COUNT, Step, run_steps
from tests.benchmarks.rows import SECTIONS, Unit
from tests.benchmarks.tools import TOOLS, Baseline, Forgestore

START_MARKER = "<!-- bench:start -->"
END_MARKER = "<!-- bench:end -->"
REPORT_PATTERN = re.compile(f"{START_MARKER}.*?{END_MARKER}", re.DOTALL)


def describe_hardware(work_directory: Path) -> str:
    """Describe the machine, and the file system that contains `work_directory`."""
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    memory_gib = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30
    file_system = run_steps([Step(["df", "--output=fstype", work_directory])]).output.split()[-1]
    return (
        f"{CORE_COUNT} cores of {model[1] if model else platform.machine()}, {memory_gib:.0f} GiB, "
        f"{file_system}, {platform.system()}, Python {platform.python_version()}"
    )


def format_measurement(measurement: float, unit: Unit) -> str:
    """Format `measurement` with the symbol of `unit`."""
    if unit is Unit.SECONDS:
        return f"{measurement:.{3 if measurement < 1 else 2}f} s"
    return f"{measurement:,.1f} MB"


def format_cell(result: RowResult, tool: str) -> str:
    """Format the measurement of `tool` in `result` as a table cell."""
    if tool not in result.measurements:
        return "failed" if tool in result.failed_tools else ""
    suffix = " †" if tool in result.slow_peers else ""
    return format_measurement(result.measurements[tool], result.row.unit) + suffix


def format_ratio(result: RowResult) -> str:
    """Format the best peer's measurement divided by forgestore's measurement."""
    peer_measurements = dict(result.measurements)
    peer_measurements.pop(Baseline.name, None)
    own_measurement = peer_measurements.pop(Forgestore.name, None)
    return (
        f"{min(peer_measurements.values()) / own_measurement:.2f}x"
        if own_measurement and peer_measurements
        else ""
    )


def format_table(results: Sequence[RowResult]) -> str:
    """Format results as a table, without the columns that would be empty."""
    tools = [tool.name for tool in TOOLS]
    rows = [
        {"Work": result.row.title}
        | {tool: format_cell(result, tool) for tool in tools}
        | {"Ratio": format_ratio(result)}
        for result in results
    ]
    columns = ["Work", *tools, "Ratio"]
    columns = [column for column in columns if any(row.get(column) for row in rows)]
    alignments = ["--:" if column in (*tools, "Ratio") else "---" for column in columns]
    lines = [columns, alignments, *([row.get(column, "") for column in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def render_report(
    results: Sequence[RowResult], machine: str, versions: Iterable[str], run_count: int
) -> str:
    """Return the report as Markdown, with one table for each section."""
    method = (
        f"Each time covers whole processes, and is the median of {run_count} runs after a warm-up. "
        f"† marks a peer that was over {SLOW_PEER_FACTOR} times slower than the fastest peer, "
        "and was timed once. The ratio is the best peer's figure divided by forgestore's, so "
        "forgestore is ahead when it is above 1."
    )
    blocks = [f"Measured on {machine}, with {', '.join(versions)}.", method]
    for section in SECTIONS.values():
        if section_results := [result for result in results if result.row.section is section]:
            blocks += [f"### {section.title}", format_table(section_results)]
    return "\n\n".join(blocks)


def has_markers(page: Path) -> bool:
    """Return whether `page` contains the markers that delimit the report."""
    return page.is_file() and REPORT_PATTERN.search(page.read_text()) is not None


def write_report(page: Path, report: str) -> None:
    """Replace the text between the markers in `page` with `report`."""
    section = f"{START_MARKER}\n\n{report}\n\n{END_MARKER}"
    page.write_text(REPORT_PATTERN.sub(lambda _: section, page.read_text()))
