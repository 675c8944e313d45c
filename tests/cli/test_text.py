"""Tests for the CLI's human-readable output."""

import json
import re
from operator import itemgetter

import pytest

from forgestore.base.formatting import format_size
from forgestore_cli import tables
from tests.helpers.common import make_task

SNAPSHOTS = {
    "ls": [
        "TASK   STATE    VERDICT   DIGEST        FILES   SIZE  CAMPAIGN  LABELS",
        "alpha  unbuilt  unproven  ############      5  132 B  spring    split=train",
        "beta   unbuilt  unproven  ############      5  124 B  spring    split=train",
    ],
    "log": [
        "REVISION      WHEN              ACTION  TASKS  CAMPAIGN  PIPELINE  NOTE",
        "############  YYYY-MM-DD hh:mm  retire      1  -         -         too easy",
        "############  YYYY-MM-DD hh:mm  add         1  -         p2        -",
        "############  YYYY-MM-DD hh:mm  add         3  spring    -         first",
    ],
    "benches": [
        "BENCH  TASKS  UNBUILT  UNPROVEN  UNGATED  DIGEST        REVISION      PINNED",
        "v1         3        3         3        3  ############  ############  YYYY-MM-DD hh:mm",
        "v2         1        1         1        1  ############  ############  YYYY-MM-DD hh:mm",
    ],
    "show beta": [
        "task           beta",
        "state          unbuilt",
        "verdict        unproven",
        "digest         sha256:################################################################",
        "harbor digest  sha256:################################################################",
        "campaign       spring",
        "pipeline       p2",
        "labels         split=train",
        "",
        "KIND  SIZE  PATH",
        "file  13 B  environment/Dockerfile",
        "file   6 B  instruction.md",
        "exec  31 B  solution/solve.sh",
        "file  29 B  task.toml",
        "exec  45 B  tests/test.sh",
        "",
        "REVISION      WHEN              ACTION  TASKS  CAMPAIGN  PIPELINE  NOTE",
        "############  YYYY-MM-DD hh:mm  add         1  -         p2        -",
        "############  YYYY-MM-DD hh:mm  add         3  spring    -         first",
    ],
    "diff v1 main": ["D gamma", "M beta", "    M instruction.md", "0 added, 1 removed, 1 changed"],
    "add pool --prefix x --dry-run": ["Dry run: 3 added, 0 replaced, 0 unchanged"],
    "retire alpha -m why": [
        "Revision ############: 1 retired",
        "The bench v1 still contains 1 retired task",
        "The bench v2 still contains 1 retired task",
    ],
    "pin v3": [
        "Pinned v3: 2 tasks of revision ############",
        "sha256:################################################################",
    ],
    "checkout v1 out": [
        "Checked out 3 tasks into out, verified",
        "sha256:################################################################",
    ],
}


def mask_volatile_values(output):
    """Replace timestamps and digests in `output` with placeholders of the same width."""
    output = re.sub(r"[0-9a-f]{12,}", lambda match: "#" * len(match[0]), output)
    return re.sub(r"\d{4}-\d\d-\d\d \d\d:\d\d", "YYYY-MM-DD hh:mm", output)


@pytest.mark.parametrize("command", SNAPSHOTS)
def test_output_matches_snapshot(cli, populated_store, command):
    assert mask_volatile_values(cli(*command.split()).stdout).splitlines() == SNAPSHOTS[command]


def test_notes_are_written_to_stderr(cli, populated_store):
    assert "still retired, until changed or restored: gamma" in cli("add", "pool").stderr
    assert "3 unbuilt tasks" in cli("checkout", "v1", "out").stderr


def test_count_of_one_uses_singular_noun(cli, populated_store, tmp_path):
    attempts = [("alpha", 1), ("alpha", 2), ("beta", 1)]
    records = [
        {"task_id": task_id, "attempt": attempt, "status": "solved"}
        for task_id, attempt in attempts
    ]
    (tmp_path / "night.json").write_text(json.dumps(records))
    cli("runs", "add", "night.json", "--at", "main")
    assert "pass@2 100.0% (of 1 task)" in cli("stats").stdout
    assert "2 of 1 task\n" in cli("pin", "v3", "alpha", "--sample", 2, status=1).stderr


def test_output_escapes_control_characters_in_user_text(cli, tmp_path):
    control_text = "x\x1b]0;title\x07\r\x9b\u202e"
    task = make_task(
        tmp_path / control_text, {control_text: control_text}, '"k\\u0007" = "v\\u0007"'
    )
    cli("init")
    options = ["-m", control_text, "--campaign", control_text, "--label", f"k={control_text}"]
    results = [cli("add", task, *options)]
    cli("pin", "v1")
    cli("add", make_task(task, {control_text: "new"}))
    cli("checkout", "v1", "out")
    (tmp_path / "out" / control_text).touch()
    results += [
        cli(*arguments)
        for arguments in (["ls"], ["log"], ["show", control_text], ["diff", "v1", "main"])
    ]
    results += [cli("verify", "out", status=3), cli("show", control_text + "?", status=1)]
    for result in results:
        assert result.output.replace("\n", "").isprintable(), result.output
    assert all("x\\x1b]0;title\\x07" in result.output for result in results[1:])


def test_table_aligns_columns_with_wide_characters():
    _, *rows = tables.format_table(
        [("任务", 1), ("e\u0301", 10)], {"A": itemgetter(0), ">N": itemgetter(1)}
    )
    assert rows == ["任务   1", "e\u0301     10"]


@pytest.mark.parametrize(
    ("byte_count", "expected"),
    [(0, "0 B"), (999, "999 B"), (1000, "1.0 kB"), (999_999, "1.0 MB"), (25 * 10**11, "2.5 TB")],
)
def test_size_is_formatted_with_at_most_three_digits(byte_count, expected):
    assert format_size(byte_count) == expected
