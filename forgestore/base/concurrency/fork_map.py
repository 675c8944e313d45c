"""Split a short computation between this process and forked children.

The children inherit everything that this process has read and mapped. Use this for work whose
state is too large to pickle, or that ends before a new interpreter would have started.
"""

import marshal
import os
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from itertools import pairwise
from typing import IO, Any

from forgestore.base.concurrency import process_pool, start


def map_in_forks[Item, Result](
    function: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    min_items: int,
    max_processes: int = 4,
) -> list[Result]:
    """Call `function` on slices of at least `min_items` items, and return the results in order.

    Results must consist of built-in types. If forking is unsafe or a child fails, this process
    calls `function` on the slice itself, and so raises the child's error.
    """
    process_count = min(process_pool.get_core_count(), max_processes, len(items) // min_items)
    if process_count < 2 or not start.can_fork():
        return [function(items)]
    slice_bounds = [len(items) * index // process_count for index in range(process_count + 1)]
    own_slice, *child_slices = (
        items[start_index:end_index] for start_index, end_index in pairwise(slice_bounds)
    )
    with ExitStack() as exit_stack:
        pipes = [_start_child(function, child_slice, exit_stack) for child_slice in child_slices]
        results = [function(own_slice)]
        for child_slice, pipe in zip(child_slices, pipes, strict=True):
            try:
                results.append(marshal.loads(pipe.read()))
            except EOFError, ValueError:
                results.append(function(child_slice))
    return results


def _start_child[Item](
    function: Callable[[Item], Any], argument: Item, exit_stack: ExitStack
) -> IO[bytes]:
    """Fork a child that calls `function(argument)`, and return the pipe with its result.

    The pipe is empty if the fork failed.
    """
    read_descriptor, write_descriptor = os.pipe()
    reader = exit_stack.enter_context(open(read_descriptor, "rb"))  # noqa: SIM115

    def write_result() -> None:
        reader.close()
        writer.write(marshal.dumps(function(argument)))
        writer.flush()

    with open(write_descriptor, "wb") as writer, suppress(OSError):
        start.fork_child(write_result, exit_stack)
    return reader
