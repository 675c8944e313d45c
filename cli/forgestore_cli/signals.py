"""Signal handling for long commands."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager

import forgestore


@contextmanager
def handle_stop_signals() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP like Ctrl-C, so that the command cleans up and keeps its results."""

    def raise_interrupt(signal_number: int, frame: object) -> None:
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # the shell and the kernel each send one
        raise KeyboardInterrupt

    signal.signal(signal.SIGTERM, raise_interrupt)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup ignores it
        signal.signal(signal.SIGHUP, raise_interrupt)
    try:
        yield
    except KeyboardInterrupt:
        hint = "completed work is kept; run the same command again to resume"
        raise forgestore.ForgestoreError("interrupted", hint) from None
