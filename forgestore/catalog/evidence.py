"""Audit, build and gate records, which are keyed by task digest."""

from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec
from msgspec.structs import replace

from forgestore.catalog.records import LogReference
from forgestore.results.verdicts import VERDICTS, Finding, GateVerdict, Verdict, find_gate_failure
from forgestore.task.record import Task

_MAX_FINDINGS = 20


class Audit(msgspec.Struct, frozen=True, gc=False, omit_defaults=True):
    """The audit verdict for one version of a task. `seal` is the seal mode requested at ingest.

    `findings` contains the 20 most severe findings and all waived findings; none quotes the
    solution. `task_ids` are the ids that were audited, for which the verdict is shown as stale
    after they change. `from_build` is true if `build` rejected an unbuilt task's image because of
    this leak.
    """

    digest: str
    task_ids: tuple[str, ...]
    verdict: Verdict
    reason: str | None = None
    findings: tuple[Finding, ...] = ()
    seal: str | None = None
    from_build: bool = False

    @classmethod
    def from_findings(
        cls,
        task: Task,
        verdict: Verdict,
        reason: str | None,
        findings: Sequence[Finding],
        seal: str | None = None,
    ) -> Audit:
        if verdict == "clean" and task.state == "unbuilt":
            verdict = "unproven"
            reason = "it is unbuilt"
        retained_findings = (
            finding
            for index, finding in enumerate(findings)
            if index < _MAX_FINDINGS or finding.waived is not None
        )
        return cls(task.digest, (task.task_id,), verdict, reason, tuple(retained_findings), seal)

    def supersede_record(self, previous: Audit | None) -> Audit:
        """Return the record that replaces `previous`. A different `seal` alone is not a change."""
        if previous is None:
            return self
        merged_audit = replace(self, task_ids=tuple(sorted({*self.task_ids, *previous.task_ids})))
        # A later audit cannot read the rejected image.
        if previous.from_build and not self.from_build:
            return replace(previous, task_ids=merged_audit.task_ids)
        if replace(merged_audit, seal=previous.seal) == previous:
            return previous
        return replace(merged_audit, seal=self.seal or previous.seal)


class BuildRecord(msgspec.Struct, frozen=True, gc=False):
    """The record of a successful or failed build of the task with `digest`."""

    digest: str
    task_id: str
    ok: bool
    log: LogReference | None
    failed_rebuild: LogReference | None = None

    def supersede_record(self, previous: BuildRecord | None) -> BuildRecord:
        """Return the record that replaces `previous`.

        A failed rebuild keeps the successful build's log.
        """
        if previous and previous.ok and not self.ok:
            return replace(previous, failed_rebuild=self.log)
        return self


class Gate(msgspec.Struct, frozen=True, gc=False):
    """A task's gate result. `empty` and `oracle` list the reward of each run of that arm.

    `env` lists the names of the user-supplied variables that those runs used.
    """

    digest: str
    task_id: str
    verdict: GateVerdict
    reason: str | None = None
    empty: tuple[float, ...] = ()
    oracle: tuple[float, ...] = ()
    log: LogReference | None = None
    env: tuple[str, ...] = ()

    @property
    def has_failed(self) -> bool:
        return self.verdict in ("empty-passes", "oracle-fails", "flaky")

    def get_rank(self) -> tuple[bool, bool, bool]:
        """Return a sort key that ranks failures highest, then complete gates, and errors lowest."""
        return self.has_failed, self.verdict != "error", self.verdict != "partial"

    def supersede_record(self, previous: Gate | None) -> Gate:
        """Return the record that replaces `previous`, with the runs of both if `env` is equal.

        A record with the verdict `error` never replaces a record with another verdict.
        """
        if previous is None or previous.verdict == "error":
            return self
        if self.verdict == "error":
            return previous
        if self.env != previous.env:
            return self
        higher_ranked_gate = max(self, previous, key=Gate.get_rank)
        empty_rewards = previous.empty + self.empty
        oracle_rewards = previous.oracle + self.oracle
        return higher_ranked_gate.replace_rewards(empty_rewards, oracle_rewards)

    def merge_record(self, other_gate: Gate) -> Gate:
        """Merge this record with `other_gate` from another store, counting duplicate runs once."""
        higher_ranked_gate = max(self, other_gate, key=Gate.get_rank)
        if self.env != other_gate.env or "error" in (self.verdict, other_gate.verdict):
            return higher_ranked_gate
        empty_rewards = Counter(self.empty) | Counter(other_gate.empty)
        oracle_rewards = Counter(self.oracle) | Counter(other_gate.oracle)
        return higher_ranked_gate.replace_rewards(
            tuple(empty_rewards.elements()), tuple(oracle_rewards.elements())
        )

    def replace_rewards(
        self, empty_rewards: tuple[float, ...], oracle_rewards: tuple[float, ...]
    ) -> Gate:
        """Return a copy with `empty_rewards`, `oracle_rewards` and a recomputed verdict.

        A `partial` verdict becomes `pass` only after both arms have run.
        """
        is_complete = self.verdict == "partial" and empty_rewards and oracle_rewards
        failure_verdict = find_gate_failure(empty_rewards, oracle_rewards)
        verdict = failure_verdict or ("pass" if is_complete else self.verdict)
        return replace(self, verdict=verdict, empty=empty_rewards, oracle=oracle_rewards)


def index_audits_by_digest(audits: Iterable[Audit]) -> dict[str, Audit]:
    rows: dict[str, Audit] = {}
    for audit in audits:
        rows[audit.digest] = audit.supersede_record(rows.get(audit.digest))
    return rows


def merge_audits(ours: Audit, theirs: Audit) -> Audit:
    """Merge two audits of one digest, keeping the more severe verdict."""
    less_severe, more_severe = sorted((theirs, ours), key=get_severity)
    return more_severe.supersede_record(less_severe)


def get_severity(audit: Audit) -> int:
    return VERDICTS.index(audit.verdict)
