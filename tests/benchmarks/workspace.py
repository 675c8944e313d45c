"""The benchmark's work directory, which contains cached pools and temporary directories."""

import itertools
import os
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from tests.benchmarks import workloads
from tests.benchmarks.process import CORE_COUNT, MB, Step, run_steps
from tests.helpers.common import PROJECT_ROOT

# Stat caches ignore a file that changed this recently.
RACY_SECONDS = 2


def walk_files(directory: Path) -> Iterator[os.DirEntry[str]]:
    """Yield the entry of every file below `directory`, recursively."""
    for entry in os.scandir(directory):
        if entry.is_dir(follow_symlinks=False):
            yield from walk_files(Path(entry.path))
        else:
            yield entry


def measure_megabytes(directory: Path) -> float:
    """Return the total size of the files below `directory` in megabytes.

    This sums file sizes, so the result does not depend on the disk's block size.
    """
    return sum(entry.stat().st_size for entry in walk_files(directory)) / MB


@dataclass(frozen=True)
class WorkloadPool:
    """A directory of tasks or of image archives."""

    path: Path

    def list_archives(self) -> list[Path]:
        """Return the image archives, in order."""
        return sorted(self.path.glob("*.tar"))

    def list_tasks(self) -> list[str]:
        """Return the tasks' names, in order."""
        return sorted(os.listdir(self.path))


class BenchmarkWorkspace:
    """Provides cached pools and unused temporary paths."""

    def __init__(self, root: Path, wheel_directory: Path, seed: int) -> None:
        self.root = root
        self.wheel_directory = wheel_directory
        self.seed = seed
        root.mkdir(parents=True, exist_ok=True)
        self.temp_directory = Path(tempfile.mkdtemp(prefix="temp-", dir=root))
        self._path_counter = itertools.count()
        self._single_run_paths: list[Path] = []

    def get_pool(
        self, workload: str, start_index: int = 0, task_count: int | None = None
    ) -> WorkloadPool:
        """Return a pool of `task_count` tasks of `workload`, and build it on first use.

        `task_count` defaults to the workload's standard size.
        """
        task_count = task_count or workloads.TASK_COUNTS[workload]
        path = self.root / f"seed-{self.seed}" / f"{workload}-{start_index}-{task_count}"
        if not path.exists():
            print(f"building {path}", file=sys.stderr)
            temp_path = self.make_temp_path()
            options = {
                "seed": self.seed,
                "start": start_index,
                "tasks": task_count,
                "wheels": self.wheel_directory,
            }
            flags = [f"--{name}={value}" for name, value in options.items()]
            # Build in another process, because a child inherits this process's peak memory.
            command = [sys.executable, "-m", workloads.__name__, workload, temp_path, *flags]
            run_steps([Step(command, PROJECT_ROOT)])
            path.parent.mkdir(exist_ok=True)
            temp_path.rename(path)
            time.sleep(RACY_SECONDS)
        return WorkloadPool(path)

    def make_temp_path(self, *, keep: bool = False) -> Path:
        """Return an unused path. Unless `keep` is true, it lasts for one run."""
        path = self.temp_directory / str(next(self._path_counter))
        if not keep:
            self._single_run_paths.append(path)
        return path

    def build_checksum_step(self, pool: WorkloadPool, tasks: list[str], checkout: Path) -> Step:
        """Return a step that checks a checkout with `sha256sum -c`, on every core."""
        list_directory = self.make_temp_path()
        list_directory.mkdir()
        for core_index in range(CORE_COUNT):
            with (list_directory / str(core_index)).open("w") as checksum_file:
                for task in tasks[core_index::CORE_COUNT]:
                    text = (pool.path / task / "SHA256SUMS").read_text()
                    checksum_file.write(text.replace("  ", f"  {task}/"))
        script = 'find "$0" -type f -size +0 -print0 | xargs -0 -n1 -P0 sha256sum --quiet -c'
        return Step(["sh", "-c", script, list_directory], checkout)

    def delete_large_files(self, *, include_kept: bool = False) -> None:
        """Delete the large files of past runs, and with `include_kept` those of kept paths too.

        Small files remain until `close`, because ext4 creates files two to three times more slowly
        after many inodes were freed.
        """
        if include_kept:
            paths = [self.temp_directory]
        else:
            paths = [path for path in self._single_run_paths if path.exists()]
        self._single_run_paths.clear()
        if paths:
            run_steps([Step(["find", *paths, "-type", "f", "-size", "+1M", "-delete"])])

    def close(self) -> None:
        """Delete the temporary directories."""
        print(f"deleting {self.temp_directory}", file=sys.stderr)
        # There may be millions of files, and one `rm` mostly waits for the disk.
        run_steps([Step(["sh", "-c", "ls | xargs -r -n1 -P16 rm -rf"], self.temp_directory)])
        self.temp_directory.rmdir()
