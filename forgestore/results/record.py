"""The common record type for attempts that other tools report."""

from typing import Literal

import msgspec

from forgestore.errors import Problem

Outcome = Literal["solved", "failed", "stopped", "error"]
"""The outcome of an attempt.

`stopped` is unsolved at a step, time or cost limit. An `error` is not counted as an attempt.
"""

Arm = Literal["empty", "oracle"]


class ParsedAttempt(msgspec.Struct, frozen=True, gc=False):
    """One attempt at a task, as parsed from the file `source`.

    `run` is the default run name, and `trace` is a file path. A record with an `arm` is one arm
    of a gate and not an agent's attempt, so only its `reward` is used. `warning` tells the user
    that `outcome` is inferred. `has_no_solution` marks an oracle arm that had no solution to run.
    """

    source: str
    run: str
    task_id: str
    outcome: Outcome
    attempt: str = "1"
    harbor_digest: str | None = None
    reward: float | None = None
    model: str | None = None
    agent: str | None = None
    steps: int | None = None
    reason: str | None = None
    trace: str | None = None
    arm: Arm | None = None
    warning: str | None = None
    has_no_solution: bool = False


class ParsedResults(msgspec.Struct, frozen=True):
    """The records, problems and notes from parsing result files.

    A later record replaces an earlier record of the same attempt. Any problem rejects all records.
    """

    records: list[ParsedAttempt] = []
    problems: list[Problem] = []
    notes: list[Problem] = []
