"""Audit real pools against a root file system that contains none of their solutions.

python -m tests.benchmarks.pools --root DEBIAN.tar [--root MORE.tar] POOL...
"""

import argparse
import tempfile
from pathlib import Path

from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.overlay import LayerTree
from forgestore.image.byte_range import ByteRange
from forgestore.leaks import task_spec
from forgestore.leaks.audit_batch import AuditBatch
from forgestore.leaks.view_builder import AgentViewBuilder


def audit_pool(pool, root_layers):
    """Return each task's report, from a single scan."""
    directories = sorted(path.parent for path in pool.rglob("task.toml"))
    tasks = [
        task_spec.read_spec(directory)._replace(task_id=str(directory.relative_to(pool)))
        for directory in directories
    ]
    with tempfile.TemporaryDirectory() as temp_directory:
        audit_batch = AuditBatch(Path(temp_directory))
        view = AgentViewBuilder(LayeredFileSystem(root_layers), "/", "/", Path(temp_directory))
        for task in tasks:
            audit_batch.add_task(task, view)
        return {task.task_id: audit_batch.audit_task(task, view) for task in tasks}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", nargs="+", type=Path)
    parser.add_argument("--root", action="append", required=True, help="a layer, as a tar")
    options = parser.parse_args()
    rows = []
    root_layers = [LayerTree(ByteRange.from_paths(path, [path]).open()) for path in options.root]
    for pool in options.pools:
        reports_by_task = audit_pool(pool, root_layers)
        leak_reports = {
            task: report for task, report in reports_by_task.items() if report.verdict == "leak"
        }
        for task, report in leak_reports.items():
            print("flagged", task, report.findings[0].path, report.findings[0].detail)
        no_signature_count = sum(
            "solution" in (report.reason or "") for report in reports_by_task.values()
        )
        rows.append(
            f"| {pool.name} | {len(reports_by_task):,} "
            f"| {no_signature_count:,} | {len(leak_reports):,} |"
        )
    print("| Pool | Tasks | No usable signature | Flagged |\n|---|---|---|---|", *rows, sep="\n")


if __name__ == "__main__":
    main()
