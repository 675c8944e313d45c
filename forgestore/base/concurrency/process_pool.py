"""Run a function on many items in worker processes.

Processing small files is CPU-bound in the interpreter, so threads would not speed it up.
"""

import os
import sys
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from itertools import islice
from typing import Any

FILE_COST = 16 << 10
"""The cost of opening one file, as the number of bytes that can be read in the same time."""

MIN_PARALLEL_COST = 32 << 20
_MIN_BATCH_COST = 16 << 20
_MAX_BATCH_COST = 512 << 20
_POLL_INTERVAL_SECONDS = 1.0
_is_limited_to_one_core = False


@contextmanager
def limit_to_one_core() -> Iterator[None]:
    """Make `get_core_count` return 1, for a process to which a scheduler assigned one core."""
    global _is_limited_to_one_core
    _is_limited_to_one_core = True
    try:
        yield
    finally:
        _is_limited_to_one_core = False


def get_core_count() -> int:
    return 1 if _is_limited_to_one_core else os.process_cpu_count() or 1


def map_batches[Item, Result](
    function: Callable[[Sequence[Item]], Result],
    items: Sequence[Item],
    item_costs: Sequence[int],
    report_progress: Callable[[int, int], None],
) -> Iterator[Result]:
    """Call `function` on batches of adjacent items, and yield the results as they complete.

    Each process gets one copy of `function`, which may keep state from one batch to the next.
    """
    slices = list(_split_into_batches(item_costs))
    completed_cost = 0
    total_cost = sum(item_costs)
    if slices:
        report_progress(completed_cost, total_cost)
    batches = [items[batch_slice] for batch_slice in slices]
    with closing(map_in_processes(function, batches, get_core_count())) as results:
        for index, result in filter(None, results):
            completed_cost += sum(item_costs[slices[index]])
            report_progress(completed_cost, total_cost)
            yield result


def _split_into_batches(item_costs: Sequence[int]) -> Iterator[slice]:
    """Yield slices of `item_costs` of decreasing cost, so that workers finish together."""
    remaining_cost = sum(item_costs)
    divisor = 3 * get_core_count()
    min_cost = _MIN_BATCH_COST if remaining_cost >= MIN_PARALLEL_COST else MIN_PARALLEL_COST
    start_index = 0
    batch_cost = 0
    for end_index, item_cost in enumerate(item_costs, 1):
        batch_cost += item_cost
        target_cost = min(max(remaining_cost // divisor, min_cost), _MAX_BATCH_COST)
        if batch_cost >= target_cost or end_index == len(item_costs):
            yield slice(start_index, end_index)
            start_index = end_index
            remaining_cost -= batch_cost
            batch_cost = 0


def map_in_processes[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    max_workers: int,
    *,
    isolate: bool = False,
    handle_call: Callable[[Any], object] | None = None,
) -> Generator[tuple[int, Result] | None]:
    """Yield each item's index and result, and None for each second without a result.

    Work for a single worker runs in this process, unless `isolate` is true. `handle_call` runs in
    this process whenever a worker calls `worker.call_parent`.
    """
    worker_count = min(max_workers, len(items))
    if worker_count >= (1 if isolate else 2) and _can_start_workers():
        yield from _run_workers(function, items, worker_count, handle_call)
    else:
        yield from enumerate(map(function, items))


def _can_start_workers() -> bool:
    """Return whether this process may start workers.

    A worker of forgestore or of a `multiprocessing` pool may not, because all cores are in use.
    """
    from forgestore.base.concurrency.worker import is_worker

    multiprocessing = sys.modules.get("multiprocessing")
    return not is_worker() and not (multiprocessing and multiprocessing.current_process().daemon)


def _run_workers[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    worker_count: int,
    handle_call: Callable[[Any], object] | None,
) -> Iterator[tuple[int, Result] | None]:
    import selectors

    from forgestore.base.concurrency.worker import Message, WorkerProcess

    queue = enumerate(items)

    def assign_next_item(worker: WorkerProcess) -> None:
        for index, item in islice(queue, 1):
            worker.send(Message("value", item))
            selector.register(worker.output, selectors.EVENT_READ, (worker, index))

    with ExitStack() as exit_stack:
        workers = [WorkerProcess(function, exit_stack) for _ in range(worker_count)]
        selector = exit_stack.enter_context(selectors.DefaultSelector())
        for worker in workers:
            assign_next_item(worker)
        while selector.get_map():
            events = selector.select(_POLL_INTERVAL_SECONDS)
            if not events:
                yield None
            for key, _ in events:
                worker, index = key.data
                message = worker.receive()
                if message.message_type == "call":
                    assert handle_call is not None
                    worker.send(Message.from_call(handle_call, message.value))
                    continue
                selector.unregister(worker.output)
                result = message.get_value()
                assign_next_item(worker)
                yield index, result
