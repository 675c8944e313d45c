"""Run processes, and measure their time and memory."""

import os
import shlex
import subprocess
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

CORE_COUNT = len(os.sched_getaffinity(0))
MB = 10**6


class StepError(Exception):
    """Raised when a measured process exits with a nonzero status."""


@dataclass(frozen=True)
class Step:
    """A command to run and measure. `env` is added to the benchmark's own environment."""

    argv: Sequence[str | Path]
    cwd: Path | None = None
    env: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Usage:
    """The time and peak memory of a sequence of steps, and the output of the last step."""

    seconds: float
    peak_mb: float
    output: str


def run_steps(steps: Sequence[Step]) -> Usage:
    """Run `steps` in order, and return their total time and peak memory.

    The peak memory is that of the largest process, including workers.
    """
    seconds = 0.0
    peak_kib = 0
    output = ""
    for step in steps:
        with tempfile.TemporaryFile("w+", errors="replace") as log:
            start_time = time.perf_counter()
            process = subprocess.Popen(
                step.argv,
                cwd=step.cwd,
                env={**os.environ, **step.env},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
            _, wait_status, resources = os.wait4(process.pid, 0)
            seconds += time.perf_counter() - start_time
            process.returncode = os.waitstatus_to_exitcode(wait_status)
            log.seek(0)
            output = log.read(4096)
        if process.returncode:
            command = shlex.join(map(str, step.argv))
            raise StepError(f"`{command}` exited with {process.returncode}:\n{output}")
        peak_kib = max(peak_kib, resources.ru_maxrss)
    return Usage(seconds, peak_kib * 1024 / MB, output)
