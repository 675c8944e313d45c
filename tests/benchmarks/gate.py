"""Time the gate against Harbor's `nop` and `oracle` jobs at their best settings.

python -m tests.benchmarks.gate [--runs N] [--tasks N...]

It needs root, `make harbor containers`, and an engine at FORGESTORE_TEST_DOCKER_HOST, which it
empties. The tasks' run time is negligible, so the measurements are each tool's overhead.
"""

import argparse
import os
import shutil
import statistics
import tempfile
from pathlib import Path

from forgestore import Store
from tests.benchmarks.process import CORE_COUNT, Step, run_steps
from tests.helpers import harbor
from tests.helpers.common import build_command_line
from tests.helpers.container_tools import DockerCli
from tests.operations.gate.support import SOLVE_COMMAND, add_image, write_task

REWARDS = {"nop": 0, "oracle": 1}


def time_harbor_jobs(directory, task_count, concurrency):
    home = directory / "harbor"
    jobs = [
        harbor.prepare_job_command(home, directory / "out/tasks", agent, concurrency)
        for agent in REWARDS
    ]
    seconds = run_steps([Step(["unshare", "-n", *job]) for job in jobs]).seconds
    for agent, reward in REWARDS.items():
        assert list(harbor.read_outcomes(home, agent).values()) == [{"reward": reward}] * task_count
        shutil.rmtree(home / agent)
    return seconds


def measure_row(directory, task_count, run_count):
    store = Store.init(directory / "store")
    add_image(store)
    tasks = [
        write_task(directory / f"task-{index}", f"{SOLVE_COMMAND} # {index}")
        for index in range(task_count)
    ]
    store.add(tasks)
    store.checkout("main", directory / "out", load=True)
    gate_steps = [Step(build_command_line("--store", store.path, "gate", "--again"))]

    run_steps(gate_steps)  # warm up both tools, then try each concurrency level
    time_harbor_jobs(directory, task_count, task_count)
    concurrency_levels = {min(task_count, CORE_COUNT * factor) for factor in (1, 2, 4)}
    concurrency_levels.add(task_count)
    best_concurrency = min(
        concurrency_levels,
        key=lambda concurrency: time_harbor_jobs(directory, task_count, concurrency),
    )
    rounds = [
        (run_steps(gate_steps).seconds, time_harbor_jobs(directory, task_count, best_concurrency))
        for _ in range(run_count)
    ]
    assert [task.gate for task in store.ls()] == ["pass"] * task_count
    gate_seconds, harbor_seconds = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"| {task_count} | {gate_seconds:.2f} s | {harbor_seconds:.2f} s "
        f"| {best_concurrency} | {harbor_seconds / gate_seconds:.1f}x |",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--tasks", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    os.environ["DOCKER_HOST"] = os.environ["FORGESTORE_TEST_DOCKER_HOST"]
    print("| Tasks | forgestore | Harbor | Harbor's concurrency | Ratio |\n|--:|--:|--:|--:|--:|")
    for task_count in options.tasks:
        DockerCli().remove_all()
        with tempfile.TemporaryDirectory() as temp_directory:
            measure_row(Path(temp_directory), task_count, options.runs)


if __name__ == "__main__":
    main()
