"""Time commands on a large pool, before and after many small revisions.

python -m tests.benchmarks.scale [--tasks 100000] [--revisions 1000] [--work DIR]

Nine revisions in ten add 10 tasks. The tenth adds a run of 1,000 results. With --work the store is
kept, and a later run reuses it.
"""

import argparse
import json
import os
import random
import shutil
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from forgestore import Store
from tests.benchmarks.process import MB, Step, run_steps

SHAPES = ("withheld", "bugfix", "feature", "refactor")
STATUSES = ("solved", "failed", "error")
SHARED_FILES = {
    "environment/Dockerfile": "FROM python:3.12-slim\nWORKDIR /app\n",
    "tests/test.sh": "#!/bin/sh\npytest -q && echo 1 > /logs/verifier/reward.txt\n",
}
MAX_HARD_LINKS = 50_000


def make_tasks(directory, names):
    """Write a task package in `directory` for each of `names`.

    Shared files are hard links, which saves a third of the disk space.
    """
    for index, name in enumerate(names):
        rng = random.Random(name)
        task = f"{directory}/{name}"
        os.makedirs(f"{task}/environment")
        os.mkdir(f"{task}/tests")
        metadata = f'shape = "{rng.choice(SHAPES)}"\nlevel = {rng.randrange(100)}\n'
        Path(task, "task.toml").write_text(f'version = "1.0"\n[metadata]\n{metadata}')
        Path(task, "instruction.md").write_text(rng.randbytes(300).hex(" ", 3))
        link_source = f"{directory}/{names[index - index % MAX_HARD_LINKS]}"
        for path, text in SHARED_FILES.items():
            if link_source == task:
                Path(task, path).write_text(text)
            else:
                os.link(f"{link_source}/{path}", f"{task}/{path}")
    return directory


def write_results(file, task_ids, seed):
    rng = random.Random(seed)
    rows = ({"task_id": task_id, "status": rng.choice(STATUSES)} for task_id in task_ids)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return file


class ScaleBenchmark:
    def __init__(self, work_directory, task_count):
        self.work_directory = work_directory
        self.store = work_directory / "store"
        self.task_ids = [f"task-{index:07}" for index in range(task_count)]

    def make_unique_name(self):
        return f"n{time.time_ns():x}"

    def make_temp_path(self):
        return self.work_directory / "temp" / self.make_unique_name()

    def make_ten_tasks(self):
        return make_tasks(self.make_temp_path(), [self.make_unique_name() for _ in range(10)])

    def time_command(self, title, get_arguments, runs=3):
        """Time a command and print its row. A warm-up comes first if `runs` is above 1."""
        command = [Path(sys.executable).with_name("forgestore"), "--store", self.store]
        warm_up_count = 1 if runs > 1 else 0
        usages = [
            run_steps([Step([*command, *get_arguments()])]) for _ in range(warm_up_count + runs)
        ]
        del usages[:warm_up_count]
        seconds = statistics.median(usage.seconds for usage in usages)
        print(f"| {title} | {seconds:.2f} s | {usages[-1].peak_mb:.0f} MB |", flush=True)

    def measure_initial_add(self):
        if not (tasks := self.work_directory / "tasks").exists():
            make_tasks(tasks, self.task_ids)
        Store.init(self.store)
        os.sync()
        self.time_command("add all", lambda: ["add", tasks], runs=1)
        self.time_command("add with nothing changed", lambda: ["add", tasks], runs=1)
        self.time_command("`pin --sample`", lambda: ["pin", "hundred", "--sample", "100"], runs=1)

    def add_revisions(self, revision_count):
        store = Store(self.store)
        seconds = []
        for index in range(revision_count):
            if index % 10 == 9:
                task_ids = random.Random(index).sample(self.task_ids, 1000)
                store.runs_add(
                    write_results(self.work_directory / f"run-{index}.jsonl", task_ids, index)
                )
            else:
                tasks = self.make_ten_tasks()
                start_time = time.perf_counter()
                store.add(tasks)
                seconds.append(time.perf_counter() - start_time)
        median_seconds = statistics.median(seconds)
        max_seconds = max(seconds)
        print(
            f"\n`Store.add` of 10: {median_seconds:.3f} s at the median, "
            f"{max_seconds:.2f} s at worst\n",
            flush=True,
        )

    def measure_commands(self):
        where = ["--where", "metadata.level=7"]
        remote = self.make_temp_path()
        self.time_command("`ls --where`", lambda: ["ls", *where])
        self.time_command("`pin`", lambda: ["pin", self.make_unique_name()])
        self.time_command("`pin --where`", lambda: ["pin", self.make_unique_name(), *where])
        self.time_command("add 10", lambda: ["add", self.make_ten_tasks()])
        self.time_command("check out 100", lambda: ["checkout", "hundred", self.make_temp_path()])
        for arguments in ["stats"], ["status"], ["log"], ["show", self.task_ids[0]], ["benches"]:
            self.time_command(f"`{arguments[0]}`", arguments.copy)
        self.time_command(
            "`ls --where solve_rate>0.9`", lambda: ["ls", "--where", "solve_rate>0.9"]
        )
        self.time_command(
            "`report`", lambda: ["report", "-o", self.work_directory / "report.html"], runs=1
        )
        self.time_command("`verify`", lambda: ["verify"], runs=1)
        self.time_command("`gc --dry-run`", lambda: ["gc", "--dry-run"], runs=1)
        self.time_command("`push`", lambda: ["push", remote], runs=1)
        self.time_command(
            "`clone`", lambda: ["--store", self.make_temp_path(), "clone", remote], runs=1
        )
        self.print_disk_usage("history", self.store / "git")
        self.print_disk_usage("the remote's history", remote / "history")
        shutil.rmtree(self.work_directory / "temp")

    def measure_large_run(self):
        results = write_results(self.work_directory / "large.jsonl", self.task_ids[:100_000], 0)
        self.time_command("`runs add` of 100,000", lambda: ["runs", "add", results], runs=1)
        self.time_command("`stats --run` on those", lambda: ["stats", "--run", "large"])
        self.time_command("`gc`", lambda: ["gc"], runs=1)
        self.print_disk_usage("history after `gc`", self.store / "git")

    def print_disk_usage(self, title, directory):
        total_bytes = sum(file.stat().st_size for file in directory.rglob("*"))
        print(f"| {title} | | {total_bytes / MB:.0f} MB on disk |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", type=int, default=100_000)
    parser.add_argument("--revisions", type=int, default=1000)
    parser.add_argument("--work", type=Path)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temp_directory:
        benchmark = ScaleBenchmark(options.work or Path(temp_directory), options.tasks)
        if not benchmark.store.exists():
            benchmark.measure_initial_add()
        benchmark.measure_commands()
        if options.revisions:
            # A process inherits its parent's peak memory, so the parent must stay small.
            with ProcessPoolExecutor(1) as executor:
                executor.submit(benchmark.add_revisions, options.revisions).result()
            benchmark.measure_commands()
            benchmark.measure_large_run()


if __name__ == "__main__":
    main()
