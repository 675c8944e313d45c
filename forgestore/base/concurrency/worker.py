"""A worker process, and the messages that it exchanges with its parent.

A worker calls one function on each item that it is sent. It must not read the terminal or use
credentials, so it delegates such work to its parent with `call_parent`.
"""

import gc
import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from queue import SimpleQueue
from typing import Any, Literal, NamedTuple

from forgestore.base.concurrency import start
from forgestore.errors import ForgestoreError


class Message(NamedTuple):
    """A message between a worker and its parent.

    `value` is an item or a result, an exception to raise, or the argument of `call_parent`.
    """

    message_type: Literal["value", "error", "call"]
    value: Any

    @classmethod
    def from_call(cls, function: Callable[[Any], object], argument: object) -> Message:
        try:
            return cls("value", function(argument))
        except Exception as error:  # noqa: BLE001 (the receiver raises it)
            return cls("error", error)

    def get_value(self) -> Any:
        """Return `value`, or raise it if this is an error message."""
        if self.message_type == "error":
            raise self.value
        return self.value


class WorkerProcess:
    """The parent's handle on a worker, which runs until `exit_stack` closes or the parent dies.

    Each worker has its own pipes, because the standard library's pools hang when a worker dies
    while it writes a result to their shared queue.
    """

    def __init__(self, function: Callable[[Any], object], exit_stack: ExitStack) -> None:
        input_descriptor, self._input = os.pipe()
        parent_descriptor, output_descriptor = os.pipe()
        exit_stack.callback(os.close, self._input)
        self.output = exit_stack.enter_context(open(parent_descriptor, "rb"))  # noqa: SIM115
        self._pending_function = None

        def run_forked() -> None:
            os.close(self._input)
            gc.freeze()  # a collection would copy every page that is shared with the parent
            _run_worker(input_descriptor, output_descriptor, function)

        try:
            if start.can_fork():
                start.fork_child(run_forked, exit_stack)
            else:
                start.spawn_child(_run_worker, [input_descriptor, output_descriptor], exit_stack)
                self._pending_function = function  # sent later, so that workers start in parallel
        finally:
            os.close(input_descriptor)
            os.close(output_descriptor)

    def send(self, message: Message) -> None:
        if self._pending_function is not None:
            function = self._pending_function
            self._pending_function = None
            self.send(Message("value", function))
        with _translate_pipe_errors():
            _write_message(self._input, message)

    def receive(self) -> Message:
        with _translate_pipe_errors():
            message: Message = pickle.load(self.output)
        return message


class _ParentConnection:
    """A worker's connection to its parent. A reader thread detects when the parent exits."""

    def __init__(self, input_descriptor: int, output_descriptor: int) -> None:
        self._output = output_descriptor
        self._messages = SimpleQueue[Message]()
        threading.Thread(target=self._read_messages, args=[input_descriptor], daemon=True).start()

    def send(self, message: Message) -> None:
        _write_message(self._output, message)

    def receive(self) -> Any:
        return self._messages.get().get_value()

    def _read_messages(self, descriptor: int) -> None:
        try:
            with open(descriptor, "rb") as pipe:
                while True:
                    self._messages.put(pickle.load(pipe))
        except EOFError, pickle.UnpicklingError:
            pass  # the parent has exited, possibly in the middle of a message
        except Exception:  # noqa: BLE001 (the parent reports only that this worker died)
            sys.excepthook(*sys.exc_info())
        finally:
            os._exit(1)


_parent: _ParentConnection | None = None


def is_worker() -> bool:
    return _parent is not None


def call_parent(argument: object) -> Any:
    """Call the `handle_call` function that the parent passed to `map_in_processes`."""
    assert _parent is not None
    _parent.send(Message("call", argument))
    return _parent.receive()


def _run_worker(
    input_descriptor: int, output_descriptor: int, function: Callable[[Any], object] | None = None
) -> None:
    """Run the worker's message loop until the parent kills this process.

    If `function` is None, as in a spawned worker, it is received as the first message.
    """
    global _parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    # A subprocess that inherited the output pipe would hide this worker's death from the parent.
    os.set_inheritable(output_descriptor, False)
    os.set_inheritable(input_descriptor, False)
    if input_descriptor != 0:  # the pipe takes descriptor 0 if the parent has no standard input
        with open(os.devnull, "rb") as null_device:
            os.dup2(null_device.fileno(), 0)
    _parent = _ParentConnection(input_descriptor, output_descriptor)
    if function is None:
        function = _parent.receive()
    with suppress(BrokenPipeError):
        while True:
            reply = Message.from_call(function, _parent.receive())
            try:
                _parent.send(reply)
            except Exception as error:  # noqa: BLE001 (such as a reply that cannot be pickled)
                _parent.send(Message("error", error))


def _write_message(descriptor: int, message: Message) -> None:
    data = pickle.dumps(message)  # in full first, so that a failure leaves the pipe usable
    with open(descriptor, "wb", closefd=False) as pipe:
        pipe.write(data)


@contextmanager
def _translate_pipe_errors() -> Iterator[None]:
    try:
        yield
    except EOFError, OSError, pickle.UnpicklingError:
        hint = "it may have run out of memory; nothing was lost, so run the command again"
        raise ForgestoreError("a worker process died", hint) from None
