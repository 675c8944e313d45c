"""The state and behavior that all commands share: the store, `--json` and error reporting."""

import functools
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import IO, Any

import click

import forgestore
from forgestore.base.formatting import escape_controls, format_count
from forgestore_cli.progress_bar import ProgressBar

EXIT_FAILURE = 1
EXIT_USAGE_ERROR = 2
EXIT_CORRUPTION = 3
EXIT_CHECK_FAILED = 4  # a leak, a failed gate or a regression
_MAX_NOTES = 20


class App:
    """The store and the output of one command."""

    def __init__(self, context: click.Context, as_json: bool = False) -> None:
        self.as_json = as_json
        self.store_path: Path | None = context.find_root().params.get("store")
        self.progress = ProgressBar()

    @functools.cached_property
    def store(self) -> forgestore.Store:
        if self.store_path:
            return forgestore.Store(self.store_path, progress=self.progress)
        return forgestore.Store.find(progress=self.progress)

    def print_result(self, result: object, lines: Iterable[str]) -> None:
        """Print `result` as JSON with `--json`, and otherwise print `lines`, which may be lazy."""
        from forgestore.base.encoding import to_json

        self.progress.close()
        if self.as_json:
            click.echo(to_json(result))
        elif text := "\n".join(lines):
            click.echo(text)

    def print_file(self, file: IO[bytes]) -> None:
        """Copy a file's bytes to standard output."""
        self.progress.close()
        shutil.copyfileobj(file, sys.stdout.buffer)
        sys.stdout.buffer.flush()  # flush while a failure can still be reported

    def print_hint(self, message: str) -> None:
        self.print_note(message, "hint", "cyan")

    def print_note(self, message: object, label: str = "note", color: str = "yellow") -> None:
        self.progress.close()
        click.echo(
            f"{click.style(label, fg=color, bold=True)}: {escape_controls(message)}", err=True
        )

    def print_notes(self, notes: Sequence[object]) -> None:
        for note in notes[:_MAX_NOTES]:
            self.print_note(note)
        if len(notes) > _MAX_NOTES:
            self.print_note(
                f"{format_count(len(notes) - _MAX_NOTES, 'more note')}, which --json lists"
            )

    def report_error(self, error: forgestore.ForgestoreError) -> int:
        """Print an error, and return its exit status."""
        self.print_note(error.message, "error", "red")
        for problem in error.problems:
            click.echo(f"  {escape_controls(problem)}", err=True)
        if error.hint:
            self.print_hint(error.hint)
        self.print_result(
            {"ok": False, "error": error.message, "hint": error.hint, "problems": error.problems},
            [],
        )
        if isinstance(error, forgestore.DamageError):
            return EXIT_CORRUPTION
        if isinstance(error, forgestore.LeakError | forgestore.GateError):
            return EXIT_CHECK_FAILED
        return EXIT_USAGE_ERROR if isinstance(error, forgestore.UsageError) else EXIT_FAILURE


def command(name: str) -> Callable[[Callable[..., int | None]], click.Command]:
    """Return a decorator that creates the click command `name` from a function.

    The function accepts an `App`, and may return an exit status.
    """
    return functools.partial(_build_command, name)


def _build_command(name: str, function: Callable[..., int | None]) -> click.Command:
    @functools.wraps(function)
    def run_command(as_json: bool, **arguments: Any) -> None:
        context = click.get_current_context()
        app = App(context, as_json)
        try:
            exit_status = function(app, **arguments)
        except forgestore.ForgestoreError as error:
            exit_status = app.report_error(error)
        except BrokenPipeError:
            raise  # the reader has closed the pipe, and click exits silently
        except OSError as error:
            app.print_note(f"the output cannot be written: {error.strerror}", "error", "red")
            # Otherwise the interpreter would retry the flush when it exits.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            exit_status = EXIT_FAILURE
        finally:
            app.progress.close()
        context.exit(exit_status or 0)

    click_command = click.command(name)(run_command)
    click_command.params.append(
        click.Option(["--json", "as_json"], is_flag=True, help="Print one JSON document.")
    )
    return click_command
