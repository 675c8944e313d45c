"""Run Python code in a new interpreter that uses worker processes for jobs of any size."""

import subprocess
import sys

PREAMBLE = """
import os
from forgestore import Store
from forgestore.base.concurrency import process_pool, start

process_pool.MIN_PARALLEL_COST = process_pool._MIN_BATCH_COST = 1
process_pool.get_core_count = lambda: 2
"""


def run_script(directory, code):
    """Run `code` as a script with no `__main__` guard, and return its output.

    Warnings are errors, so forking a multithreaded process fails.
    """
    (directory / "script.py").write_text(PREAMBLE + code)
    command = [sys.executable, "-W", "error", "script.py"]
    process = subprocess.run(command, cwd=directory, capture_output=True, text=True, timeout=120)
    assert (process.returncode, process.stderr) == (0, ""), process.stderr
    return process.stdout
