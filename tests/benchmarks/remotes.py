"""Time pushes and pulls through MinIO against restic and DVC, and measure partial transfers.

python -m tests.benchmarks.remotes [--runs N] [--work DIR] [--only PART...]

It needs `make servers`, restic, and DVC with dvc-s3.
"""

import argparse
import itertools
import math
import os
import shutil
import statistics
import tempfile
from contextlib import closing, contextmanager
from dataclasses import replace
from importlib import import_module
from pathlib import Path

from forgestore import Store, checkout_from
from tests.benchmarks.measurement import SLOW_PEER_FACTOR
from tests.benchmarks.process import MB, Step, StepError, run_steps
from tests.benchmarks.steps import StepFactory
from tests.benchmarks.tools import Dvc, Forgestore, Restic
from tests.benchmarks.workspace import BenchmarkWorkspace
from tests.remote import s3

BENCHMARK_NAMES = ("small", "images", "partial", "next-image")


class TransferSteps:
    """Builds the push and pull steps of each tool.

    Each method prepares one run against `prefix` in the bucket, and returns its steps.
    """

    def __init__(self, workspace, workload, endpoint):
        self.workspace = workspace
        self.endpoint = endpoint
        self.pool = workspace.get_pool(workload)
        self.forgestore = Forgestore(workspace)
        self.restic = Restic(workspace)
        self.dvc = Dvc(workspace)
        self.stores = {
            tool: StepFactory(tool, workload, workspace).get_store()
            for tool in (self.forgestore, self.restic, self.dvc)
        }

    def push_forgestore(self, prefix):
        return [
            self.forgestore.build_step(self.stores[self.forgestore], "push", f"s3://pools/{prefix}")
        ]

    def pull_forgestore(self, prefix):
        store = self.workspace.make_temp_path()
        self.forgestore.init_store(store, self.pool)
        return [self.forgestore.build_step(store, "pull", f"s3://pools/{prefix}", "--all")]

    def _get_repository_url(self, prefix):
        return f"s3:{self.endpoint}/pools/{prefix}"

    def _build_copy_steps(self, source, target):
        step = self.restic.build_step(target, "copy", "--from-repo", source)
        return [Step(step.argv, step.cwd, {**step.env, "RESTIC_FROM_PASSWORD": Restic.password})]

    def push_restic_backup(self, prefix):
        self.restic.init_store(self._get_repository_url(prefix), self.pool)
        return self.restic.add_pool(self._get_repository_url(prefix), self.pool)

    def pull_restic_backup(self, prefix):
        return self.restic.checkout_pool(
            self._get_repository_url(prefix), self.pool, self.workspace.make_temp_path()
        )

    def push_restic_copy(self, prefix):
        self.restic.init_store(self._get_repository_url(prefix), self.pool)
        return self._build_copy_steps(self.stores[self.restic], self._get_repository_url(prefix))

    def pull_restic_copy(self, prefix):
        self.restic.init_store(store := self.workspace.make_temp_path(), self.pool)
        return self._build_copy_steps(self._get_repository_url(prefix), store)

    def _build_dvc_steps(self, project, prefix, *command):
        with (project / ".dvc/config.local").open("w") as config:
            config.write(f"['remote \"s3\"']\nurl = s3://pools/{prefix}\n")
            config.write(f"endpointurl = {self.endpoint}\n")
        return [self.dvc.build_step(project, *command, "--remote", "s3", "--jobs", "16")]

    def push_dvc(self, prefix):
        return self._build_dvc_steps(self.stores[self.dvc], prefix, "push")

    def pull_dvc(self, prefix):
        project = self.workspace.make_temp_path()
        self.dvc.make_project(project, project)
        shutil.copy(self.stores[self.dvc] / "pool.dvc", project)
        return self._build_dvc_steps(project, prefix, "fetch")


def time_with_timeout(steps):
    """Return the duration of `steps` in seconds, or infinity if a step exceeds 60 seconds."""
    try:
        limited_steps = [replace(step, argv=["timeout", "60", *step.argv]) for step in steps]
        return run_steps(limited_steps).seconds
    except StepError as error:
        if "exited with 124" not in str(error):
            raise
        return math.inf


def measure_transfers(workspace, workload, run_count):
    tool_names = ["forgestore", "restic_backup", "restic_copy", "dvc"]
    prefix_numbers = itertools.count()
    seconds_by_transfer = {
        (direction, name): [] for direction in ("push", "pull") for name in tool_names
    }
    with s3.start_minio(directory := workspace.make_temp_path(keep=True)) as port:
        os.environ.update(s3.build_aws_environment(endpoint := f"http://127.0.0.1:{port}"))
        (directory / "config").touch()  # DVC rejects /dev/null as a config file
        os.environ["AWS_CONFIG_FILE"] = str(directory / "config")
        transfer_steps = TransferSteps(workspace, workload, endpoint)
        timed_names = tool_names
        for _ in range(run_count + 1):
            for name in timed_names:
                prefix = f"run-{next(prefix_numbers)}"
                for direction in ("push", "pull"):
                    steps = getattr(transfer_steps, f"{direction}_{name}")(prefix)
                    os.sync()
                    is_pushed = (
                        direction == "push" or seconds_by_transfer["push", name][-1] < math.inf
                    )
                    seconds_by_transfer[direction, name].append(
                        time_with_timeout(steps) if is_pushed else math.inf
                    )
                run_steps([Step(["find", directory / "data/pools", "-size", "+1M", "-delete"])])
                workspace.delete_large_files()
            best_peer_seconds = min(seconds_by_transfer["push", name][0] for name in tool_names[1:])
            timed_names = [
                name
                for name in tool_names
                if seconds_by_transfer["push", name][0] < SLOW_PEER_FACTOR * best_peer_seconds
            ]
    for direction in ("push", "pull"):
        seconds = [
            statistics.median(
                seconds_by_transfer[direction, name][1:] or seconds_by_transfer[direction, name]
            )
            for name in tool_names
        ]
        cells = [
            "over 60 s"
            if median == math.inf
            else f"{median:.2f} s" + " †" * (name not in timed_names)
            for name, median in zip(tool_names, seconds, strict=True)
        ]
        ratio = min(seconds[1:]) / seconds[0]
        print(f"| {workload}: {direction} | {' | '.join(cells)} | {ratio:.1f}x |", flush=True)


@contextmanager
def start_service(service_name):
    with (
        tempfile.TemporaryDirectory() as directory,
        import_module(f"tests.remote.{service_name}").start_service(Path(directory)) as service,
    ):
        os.environ.update(service.env)
        yield service


def measure_partial_pull(workspace):
    store = Store(StepFactory(Forgestore(workspace), "small", workspace).get_store())
    store.pin("sample", sample=100, seed=1)
    for service_name in ("s3", "hub", "gitea"):
        with start_service(service_name) as service:
            store.push(url := service.create_url())
            total_bytes = sum(exchange.sent_bytes for exchange in service.proxy.log)
            service.proxy.reset_state()
            checkout_from(
                url, "sample", workspace.make_temp_path(), store=workspace.make_temp_path()
            )
            fraction = sum(exchange.received_bytes for exchange in service.proxy.log) / total_bytes
            print(f"| {service_name} | {fraction:.1%} | {len(service.proxy.log)} |", flush=True)


def measure_incremental_pushes(workspace):
    store = Store.init(workspace.make_temp_path(keep=True))
    with start_service("s3") as service:
        url = service.create_url()
        for archive in workspace.get_pool("images").list_archives():
            store.image_add(archive)
            service.proxy.reset_state()
            store.push(url)
            sent_bytes = sum(exchange.sent_bytes for exchange in service.proxy.log)
            print(
                f"| {archive.stat().st_size / MB:.0f} MB | {sent_bytes / MB:.2f} MB |", flush=True
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=BENCHMARK_NAMES, default=BENCHMARK_NAMES)
    parser.add_argument("--work", type=Path, default=Path("build/bench"))
    options = parser.parse_args()
    work_directory = options.work.resolve()
    wheel_directory = work_directory / "wheels"
    with closing(BenchmarkWorkspace(work_directory, wheel_directory, seed=0)) as workspace:
        for benchmark_name in options.only:
            if benchmark_name == "partial":
                measure_partial_pull(workspace)
            elif benchmark_name == "next-image":
                measure_incremental_pushes(workspace)
            else:
                measure_transfers(workspace, benchmark_name, options.runs)


if __name__ == "__main__":
    main()
