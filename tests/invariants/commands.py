"""CLI commands grouped by their effect on a store, with arguments valid after `populate_store`."""

import json

from click.testing import CliRunner

from forgestore_cli.main import forgestore
from tests.helpers.common import make_tar, make_task
from tests.helpers.images import make_image
from tests.invariants.task_factory import make_edge_case_pool

READ_COMMANDS = {
    "check": "varied",
    "benches": "",
    "verify": "",
    "image ls": "",
    "logs": "small",
    "ls": "--where metadata.level=1",
    "show": "tarred",
    "cat": "small instruction.md",
    "log": "",
    "diff": "v1 main --patch",
    "status": "",
    "runs ls": "",
    "runs trace": "night small",
    "stats": "",
    "compare": "night night",
    "overlap": "v1 main",
    "remote ls": "",
    "completion": "bash",
}
"""Commands that write nothing."""

OUTPUT_COMMANDS = {
    "checkout": "v1 output/checkout",
    "image save": "app:1 -o output/app.tar",
    "report": "-o output/report.html",
    "export task-forge": "output/forge",
    "export harbor": "v1 output/harbor",
    "seal": "app.tar -o output/sealed.tar",
    "gc": "--dry-run",
    "config": "user.name",
    "init": "",
}
"""Commands that, with these arguments, write nothing inside the store."""

WRITE_COMMANDS = {
    "add": "more",
    "retire": "small -m flaky",
    "restore": "old",
    "pin": "v3",
    "unpin": "v2",
    "image add": "other.tar",
    "audit": "",
    "runs add": "night.json --name day",
    "remote add": "backup output/backup",
    "pull": "",
    "gc": "",
    "config": "user.name nightly",
}

SERVICE_COMMANDS = {"build", "gate", "image load", "image push"}
"""Commands that need an engine or a registry, which tests/operations and tests/image cover."""


def run_command(command, arguments=""):
    """Run a command in this process, on the store in the working directory."""
    argv = ["--store", "store", *command.split(), *arguments.split()]
    return CliRunner().invoke(forgestore, argv, catch_exceptions=False)


def assert_command_succeeds(command, arguments=""):
    result = run_command(command, arguments)
    assert result.exit_code == 0, (command, result.output)


def populate_store(directory):
    """Create a store with every record type in `directory`, which must be the working directory."""
    make_edge_case_pool(directory / "varied")
    make_task(directory / "old", metadata="level = 1")
    make_task(directory / "framed", metadata="level = 1")
    make_task(directory / "more")
    for name in ("app", "other"):
        make_image(directory / f"{name}.tar", [make_tar({name: b"one"})], [f"{name}:1"])
    (directory / "night.json").write_text(json.dumps([{"task_id": "small", "status": "passed"}]))
    (directory / "output").mkdir()
    steps = "init; add varied old; pin v1; remote add origin remote; push; retire old -m easy"
    for step in f"{steps}; add framed --image app.tar; runs add night.json; pin v2".split("; "):
        assert_command_succeeds(step)
