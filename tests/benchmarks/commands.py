"""Time every command on tasks, through the CLI and the API, on pools of any size.

python -m tests.benchmarks.commands POOL...

A POOL is a directory of packages, or a number of tasks to generate. The commands run in order, once
through each interface. A command's time covers its whole process, and a method's covers the call.
"""

import argparse
import os
import shutil
import sys
import tempfile
import time
from contextlib import chdir
from pathlib import Path

import forgestore
from forgestore import Store
from tests.benchmarks.process import Step, run_steps
from tests.benchmarks.scale import make_tasks, write_results


def build_commands(task_id):
    """Map each command line to the equivalent API call."""
    return {
        "check pool": lambda _: forgestore.check("pool"),
        "add pool": lambda store: store.add("pool"),
        "add pool -m again": lambda store: store.add("pool", note="again"),
        "audit": lambda store: store.audit(),
        "ls": lambda store: store.ls(),
        "ls --where files>5": lambda store: store.ls(where="files>5"),
        "show ID": lambda store: store.show(task_id),
        "cat ID task.toml": lambda store: store.cat(task_id, "task.toml"),
        "pin all --allow-leaks": lambda store: store.pin("all", allow_leaks=True),
        "pin ten --sample 10 --allow-leaks": lambda store: store.pin(
            "ten", sample=10, allow_leaks=True
        ),
        "overlap all ten": lambda store: store.overlap("all", "ten"),
        "checkout all out": lambda store: store.checkout("all", "out"),
        "verify out": lambda _: forgestore.verify_folder("out"),
        "runs add old.jsonl": lambda store: store.runs_add("old.jsonl"),
        "runs add new.jsonl": lambda store: store.runs_add("new.jsonl"),
        "stats --by run": lambda store: store.stats(by="run"),
        "compare old new": lambda store: store.compare("old", "new"),
        "report -o report.html": lambda store: store.report("report.html"),
        "retire ID -m why": lambda store: store.retire(task_id, note="why"),
        "diff all main": lambda store: store.diff("all", "main"),
        "restore ID": lambda store: store.restore(task_id),
        "log": lambda store: store.log(),
        "status": lambda store: store.status(),
        "export harbor all harbor": lambda store: store.export_harbor("all", "harbor"),
        "export task-forge forge": lambda store: store.export_task_forge("forge"),
        "import task-forge forge/tasks": lambda store: store.import_task_forge("forge/tasks"),
        "verify": lambda store: store.verify(),
        "gc": lambda store: store.gc(),
        "push ./remote": lambda store: store.push("./remote"),
        "--store clone clone remote": lambda _: Store.clone("remote", "clone"),
        "--store clone pull --all": lambda _: Store("clone").pull(everything=True),
    }


def time_cli(command_line, task_id):
    arguments = [task_id if argument == "ID" else argument for argument in command_line.split()]
    command = [Path(sys.executable).with_name("forgestore"), *arguments]
    return run_steps([Step(["sh", "-c", '"$@" || [ $? = 4 ]', "-", *command])]).seconds


def time_api(call):
    start_time = time.perf_counter()
    call(Store.find())
    return time.perf_counter() - start_time


def measure_pool(pool, directory):
    """Return the duration of each command in seconds, through the CLI and through the API."""
    task_ids = sorted(path.parent.name for path in pool.rglob("task.toml"))
    seconds_by_command = {command_line: [] for command_line in build_commands(task_ids[0])}
    for interface in ("cli", "api"):
        (directory / interface).mkdir()
        with chdir(directory / interface):
            Store.init()
            os.symlink(pool, "pool")
            for name in ("old", "new"):
                write_results(Path(f"{name}.jsonl"), task_ids, name)
            for command_line, call in build_commands(task_ids[0]).items():
                os.sync()
                seconds_by_command[command_line].append(
                    time_cli(command_line, task_ids[0]) if interface == "cli" else time_api(call)
                )
    return seconds_by_command


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pools", nargs="+")
    names = parser.parse_args().pools
    columns = []
    for name in names:
        directory = Path(tempfile.mkdtemp())
        try:
            task_count = int(name) if name.isdigit() else 0
            task_names = [f"task-{index}" for index in range(task_count)]
            if task_names:
                pool = make_tasks(directory / "pool", task_names)
            else:
                pool = Path(name).resolve()
            columns.append(measure_pool(pool, directory))
        finally:
            shutil.rmtree(directory)
    print(f"| Command | {' | '.join(Path(name).name for name in names)} |")
    print(f"|---|{'--:|' * len(names)}")
    for command_line in columns[0]:
        cells = (
            f"{column[command_line][0]:.2f} / {column[command_line][1]:.2f}" for column in columns
        )
        print(f"| `{command_line}` | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
