"""Run calls in threads, ahead of the loop that consumes their results."""

from collections import deque
from collections.abc import Callable, Generator, Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from concurrent.futures import Future


_MAX_PENDING_BYTES = 16 << 20


def map_in_threads[Item, Result](
    function: Callable[[Item], Result],
    sized_items: Iterable[tuple[Item, int]],
    thread_count: int,
    max_pending_bytes: int = _MAX_PENDING_BYTES,
    *,
    abort_calls: Callable[[], object] | None = None,
) -> Generator[tuple[Item, Result]]:
    """Call `function` on each item in threads, and yield (item, result) in input order.

    The sizes of the pending items total at most `max_pending_bytes`, unless a single item exceeds
    it. Threads speed up calls that release the GIL, such as requests and compression.

    The generator waits for running calls when it exits. It first calls `abort_calls`, which should
    make long calls fail quickly.
    """
    if thread_count < 2:
        yield from ((item, function(item)) for item, _ in sized_items)
        return
    from concurrent.futures import ThreadPoolExecutor

    executor = ThreadPoolExecutor(thread_count)
    pending_bytes = 0
    pending_calls: deque[tuple[Item, int, Future[Result]]] = deque()
    try:
        for item, item_size in sized_items:
            while pending_calls and pending_bytes + item_size > max_pending_bytes:
                oldest_item, oldest_size, future = pending_calls.popleft()
                pending_bytes -= oldest_size
                yield oldest_item, future.result()
            pending_calls.append((item, item_size, executor.submit(function, item)))
            pending_bytes += item_size
        while pending_calls:
            oldest_item, _, future = pending_calls.popleft()
            yield oldest_item, future.result()
    finally:
        if abort_calls:
            abort_calls()
        executor.shutdown(cancel_futures=True)
