"""The `gate` and `logs` commands."""

import os
import sys
from collections import Counter
from collections.abc import Sequence

import click

from forgestore.base.formatting import format_counts
from forgestore_cli import options, tables
from forgestore_cli.app import EXIT_CHECK_FAILED, EXIT_FAILURE, App, command
from forgestore_cli.signals import handle_stop_signals


def _parse_variables(
    context: click.Context, option: click.Parameter, assignments: Sequence[str]
) -> dict[str, str]:
    variables = {}
    for name, separator, value in (assignment.partition("=") for assignment in assignments):
        if not separator and name not in os.environ:
            raise click.BadParameter(f"{name} is not set")
        variables[name] = value if separator else os.environ[name]
    return variables


@command("gate")
@options.task_ids
@options.at_ref
@options.where
@click.option(
    "--repeat", type=click.IntRange(min=1), default=1, metavar="N", help="Run each arm N times."
)
@click.option("--again", is_flag=True, help="Also run tasks that have a result.")
@click.option(
    "--env",
    multiple=True,
    metavar="NAME[=VALUE]",
    callback=_parse_variables,
    help="A value for ${NAME} in task.toml.",
)
@options.jobs
@options.ray
@options.remote
def gate_tasks(
    app: App,
    ids: Sequence[str],
    at: str,
    where: Sequence[str],
    repeat: int,
    again: bool,
    env: dict[str, str],
    jobs: int | None,
    ray: str | None,
    remote: str | None,
) -> int:
    """Check that each task's tests fail before its solution runs, and pass afterwards.

    Both arms run as Harbor runs them, with no network. The exit status is 4 for a failed gate, and
    1 for an error.
    """
    with handle_stop_signals():
        result = app.store.gate(
            ids or None,
            at=at,
            where=where,
            repeat=repeat,
            again=again,
            env=env,
            jobs=jobs,
            ray=ray,
            remote=remote,
        )
    lines = tables.format_table(
        result.results,
        {
            "TASK": lambda gate: gate.task_id,
            "VERDICT": lambda gate: gate.verdict,
            "EMPTY": lambda gate: _format_rewards(gate.empty),
            "ORACLE": lambda gate: _format_rewards(gate.oracle),
            "NOTE": lambda gate: gate.reason,
        },
    )
    verdict_counts = Counter[str](gate.verdict for gate in result.results)
    summary = format_counts(verdict_counts)
    if result.skipped:
        summary += f"; {len(result.skipped):,} from earlier runs"
    app.print_result(result, [*lines, summary])
    if any(gate.has_failed for gate in result.results):
        return EXIT_CHECK_FAILED
    return EXIT_FAILURE if verdict_counts["error"] else 0


@command("logs")
@options.task_id
@options.at_ref
def print_logs(app: App, task_id: str, at: str) -> None:
    """Print the output of a task's build and of its gate."""
    logs = app.store.logs(task_id, at=at)
    lines = [line for name, log in logs.items() for line in [f"# {name}", *log.splitlines()]]
    app.print_result(logs, map(tables.escape_line, lines) if sys.stdout.isatty() else lines)


def _format_rewards(rewards: Sequence[float]) -> str | None:
    return " ".join(f"{reward:g}" for reward in rewards) or None
