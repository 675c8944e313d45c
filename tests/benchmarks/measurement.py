"""Measure one row: run a warm-up, alternate between the tools, and take each tool's median."""

import os
import statistics
import sys
from collections.abc import Mapping
from dataclasses import dataclass

from tests.benchmarks.process import StepError, run_steps
from tests.benchmarks.rows import Row, Unit
from tests.benchmarks.steps import StepFactory
from tests.benchmarks.tools import Baseline, Forgestore

# A peer that is this many times slower than the fastest peer is timed only once.
SLOW_PEER_FACTOR = 4


@dataclass(frozen=True)
class RowResult:
    """A row's measurement for each tool, by tool name. Tools in `failed_tools` have none."""

    row: Row
    measurements: Mapping[str, float]
    slow_peers: frozenset[str]
    failed_tools: frozenset[str]


def measure_once(row: Row, factory: StepFactory) -> float:
    """Run the steps of `row` once, and return the measurement in the row's unit."""
    if row.unit is Unit.STORED_MB:
        return factory.measure_stored_mb()
    steps = row.build_steps(factory)
    # Otherwise this run would include the time to flush the previous run's dirty pages.
    os.sync()
    usage = run_steps(steps)
    return usage.peak_mb if row.unit is Unit.PEAK_MB else usage.seconds


def measure_row(row: Row, factories: Mapping[str, StepFactory], run_count: int) -> RowResult:
    """Measure `row` for each tool in `factories`. A tool that fails is reported and skipped."""
    failed_tools: set[str] = set()

    def run_round(label: str, skipped_tools: frozenset[str] = frozenset()) -> dict[str, float]:
        measurements = {}
        for name, factory in factories.items():
            if name in failed_tools or name in skipped_tools:
                continue
            try:
                measurements[name] = measure_once(row, factory)
            except StepError as error:
                print(f"{row.key}: {error}", file=sys.stderr)
                factory.discard_store()
                failed_tools.add(name)
            factory.workspace.delete_large_files()
        line = ", ".join(f"{name} {measurement:.3f}" for name, measurement in measurements.items())
        print(f"{row.key} {label}: {line}", file=sys.stderr)
        return measurements

    if row.unit is not Unit.SECONDS:
        return RowResult(row, run_round("MB"), frozenset(), frozenset(failed_tools))
    peer_seconds = {
        name: seconds
        for name, seconds in run_round("warm-up").items()
        if name not in (Forgestore.name, Baseline.name)
    }
    slow_peers = frozenset(
        name
        for name, seconds in peer_seconds.items()
        if seconds > SLOW_PEER_FACTOR * min(peer_seconds.values())
    )
    rounds = [
        run_round("run 1"),
        *(run_round(f"run {run_number}", slow_peers) for run_number in range(2, run_count + 1)),
    ]
    medians = {
        name: statistics.median(
            measurements[name] for measurements in rounds if name in measurements
        )
        for name in factories
        if name not in failed_tools
    }
    return RowResult(row, medians, slow_peers, frozenset(failed_tools))
