"""Agent results and gate arms that are not yet committed to the catalog."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from forgestore.base.digest import format_digest
from forgestore.base.encoding import to_bytes, to_text
from forgestore.catalog.catalog import Catalog
from forgestore.catalog.evidence import Gate
from forgestore.catalog.records import LogReference
from forgestore.catalog.results import AttemptRecord
from forgestore.errors import Problem
from forgestore.operations.workspace import Workspace
from forgestore.results.parsers import taskforge
from forgestore.results.record import Arm, ParsedAttempt
from forgestore.results.verdicts import GateVerdict
from forgestore.storage.content.writer import ContentSink
from forgestore.storage.history.revision import Revision
from forgestore.task.listing import ListingEntry
from forgestore.task.tree import TaskTree

_GATE_FILE = to_bytes(taskforge.GATE_FILENAME)
_RUNS_DIRECTORY = to_bytes(taskforge.RUNS_DIRECTORY)
_RESULT_FILE = to_bytes(taskforge.RESULT_FILENAME)
_TRACE_FILE = to_bytes(taskforge.TRACE_FILENAME)


class EmbeddedResult(NamedTuple):
    """A result record that a package contains in `file`."""

    file: ListingEntry
    record: ParsedAttempt
    reason: LogReference | None
    trace: LogReference | None


class PendingResults:
    """The result records that a transaction has collected."""

    def __init__(self) -> None:
        self._results: list[AttemptRecord] = []
        self.already_recorded: list[AttemptRecord] = []  # set by `find_new_results`
        self._arm_records: dict[tuple[str, str], list[ParsedAttempt]] = defaultdict(list)

    def add_record(
        self,
        record: ParsedAttempt,
        task_id: str,
        digest: str,
        reason: LogReference | None,
        trace: LogReference | None,
    ) -> None:
        if record.arm:
            self._arm_records[digest, task_id].append(record)
            return
        result = AttemptRecord(
            run=record.run,
            task_id=task_id,
            digest=digest,
            attempt=record.attempt,
            outcome=record.outcome,
            reward=record.reward,
            model=record.model,
            agent=record.agent,
            steps=record.steps,
            reason=reason,
            trace=trace,
        )
        self._results.append(result)

    def find_new_results(
        self, catalog: Catalog, head: Revision | None
    ) -> tuple[dict[str, AttemptRecord], int]:
        """Return the new or changed results by key, and the number of results they replace."""
        runs = {result.run for result in self._results}
        existing_results = {result.key: result for result in catalog.list_run_results(head, runs)}
        latest_results: dict[str, AttemptRecord] = {}
        for result in self._results:
            key = result.key
            keyed_result = result.disambiguate_attempt(
                latest_results.get(key) or existing_results.get(key)
            )
            latest_results[keyed_result.key] = keyed_result
        new_results = {
            key: result
            for key, result in latest_results.items()
            if existing_results.get(key) != result
        }
        self.already_recorded = [
            result for key, result in latest_results.items() if key not in new_results
        ]
        return new_results, len(new_results.keys() & existing_results.keys())

    def build_gates(self) -> dict[str, Gate]:
        """Return a gate record for each task digest, built from the collected arm records."""
        gates: dict[str, Gate] = {}
        for (digest, task_id), records in self._arm_records.items():
            gate = _build_gate(digest, task_id, records)
            gates[digest] = gates[digest].merge_record(gate) if digest in gates else gate
        return gates


def _build_gate(digest: str, task_id: str, records: Sequence[ParsedAttempt]) -> Gate:
    empty_rewards = _get_rewards(records, "empty")
    oracle_rewards = _get_rewards(records, "oracle")
    failures = [record for record in records if record.reward is None]
    verdict: GateVerdict = "partial"
    if failures and not (empty_rewards and oracle_rewards):
        verdict = "no-solution" if all(record.has_no_solution for record in failures) else "error"
    gate = Gate(digest, task_id, verdict, _encode_gate_source(records[0].agent))
    return gate.replace_rewards(empty_rewards, oracle_rewards)


def _get_rewards(records: Sequence[ParsedAttempt], arm: Arm) -> tuple[float, ...]:
    rewards = (record.reward for record in records if record.arm == arm)
    return tuple(reward for reward in rewards if reward is not None)


def _encode_gate_source(source: str | None) -> str:
    """Return the `reason` of an imported gate. It is stored and compared, so it must not change."""
    return f"as {source or 'another tool'} reports"


def find_recorded_paths(workspace: Workspace, digests: Iterable[str]) -> set[tuple[str, str]]:
    """Return a (digest, path) pair for each package file recorded as a run or gate result."""
    requested_digests = set(digests)
    gates = workspace.catalog.gates.find_rows(workspace.get_head(), requested_digests)
    all_results = workspace.read_results() if requested_digests else []
    results = (result for result in all_results if result.digest in requested_digests)
    run_paths = {
        (result.digest, f"{taskforge.RUNS_DIRECTORY}/{result.attempt}/{taskforge.RESULT_FILENAME}")
        for result in results
    }
    gate_file_source = _encode_gate_source(taskforge.GATE_FILENAME)
    gated_digests = (digest for digest, gate in gates.items() if gate.reason == gate_file_source)
    return run_paths | {(digest, taskforge.GATE_FILENAME) for digest in gated_digests}


def store_text(sink: ContentSink, text: str | None) -> LogReference | None:
    data = to_bytes(text or "")
    return LogReference(format_digest(sink.put(data)), len(data)) if data else None


def read_embedded_results(
    task_id: str, tree: TaskTree, sink: ContentSink, notes: list[Problem]
) -> Iterator[EmbeddedResult]:
    """Yield the gate and run records in a package. An unreadable file only adds to `notes`."""
    result_files = [
        entry
        for entry in tree.list_descendants(_RUNS_DIRECTORY)
        if entry.path.split(b"/")[2:] == [_RESULT_FILE]
    ]
    paths = [_GATE_FILE, *(entry.path for entry in result_files)]
    for file in filter(None, map(tree.find_file, paths)):
        source = f"{task_id}/{to_text(file.path)}"
        directory = file.path.rpartition(b"/")[0]
        try:
            data = tree.read_file(file.path) or b""
            if directory:
                attempt = to_text(directory.partition(b"/")[2])
                records = [taskforge.parse_result(data, source, task_id, attempt)]
            else:
                records = taskforge.parse_gate(data, source, task_id)
        except ValueError as error:
            notes.append(Problem(source, f"is stored, but not read as a result: {error}"))
            continue
        notes.extend(Problem(source, record.warning) for record in records if record.warning)
        trace_entry = tree.find_file(directory + b"/" + _TRACE_FILE)
        trace_log = None
        if trace_entry:
            trace_log = LogReference(format_digest(trace_entry.digest), trace_entry.size)
        yield from (
            EmbeddedResult(file, record, store_text(sink, record.reason), trace_log)
            for record in records
        )
