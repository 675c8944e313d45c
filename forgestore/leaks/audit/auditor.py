"""Audit multiple tasks in a single scan and compute a verdict for each."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from forgestore.base.digest import format_digest
from forgestore.fs.protocol import is_within
from forgestore.leaks.audit import history_findings, reachability, signature
from forgestore.leaks.audit.agent_view import AgentView
from forgestore.leaks.audit.classifier import HitClassifier, LeakMatch
from forgestore.leaks.audit.history_findings import SEAL_REMEDY
from forgestore.leaks.audit.hits import Hit, HitIndex
from forgestore.leaks.audit.matcher import PatternMatcher
from forgestore.leaks.audit.scanner import ViewScanner
from forgestore.results.verdicts import STRENGTHS, Finding, Strength, Verdict, get_worst_verdict
from forgestore.task.solution.fragments import AuditInput

_SQUASH_REMEDY = "seal in `squash` mode, which applies to checkouts in the workdir"
_UNOPENED_REMEDY = "extract or delete it, or waive the finding"
_KINDS_BY_PRIORITY = ("copy", "lines", "bytecode", "strings")


class AuditReport(NamedTuple):
    """The result of auditing one task.

    `history_leaks` indicates whether HEAD or its ancestors contain the solution, or None if
    unknown.
    """

    verdict: Verdict
    reason: str | None
    findings: list[Finding]
    history_leaks: bool | None


class Auditor:
    """Audits a batch of tasks. Each input is paired with a view of its starting sources."""

    def __init__(self, inputs: Sequence[tuple[AuditInput, AgentView]]) -> None:
        self._inputs = [audit_input for audit_input, _ in inputs]
        self._signatures = [
            signature.build_signature(audit_input.fragments, view) for audit_input, view in inputs
        ]
        solution_patterns = (
            pattern
            for task_signature in self._signatures
            for file_signature in task_signature.file_signatures
            for pattern in file_signature.list_patterns()
        )
        views = dict.fromkeys(view for _, view in inputs)
        parent_lines = (line for view in views for line in reachability.build_parent_lines(view))
        self._matcher = PatternMatcher([*parent_lines, *solution_patterns])
        self._scanner = ViewScanner(self._matcher)
        self._scan_results: dict[AgentView, tuple[HitIndex, list[Finding]]] = {}

    def audit_task(self, task_index: int, view: AgentView) -> AuditReport:
        """Audit the task at `task_index` in `view`: its original view or the sealed view."""
        if view not in self._scan_results:
            hit_index = self._scanner.scan_view(view)
            history_results = [
                *history_findings.find_history_leaks(view, self._scanner.get_reachable_objects),
                *self._find_child_commits(view, hit_index),
            ]
            self._scan_results[view] = hit_index, history_results
        hit_index, history_results = self._scan_results[view]
        audit_input = self._inputs[task_index]
        classifier = HitClassifier(self._signatures[task_index], view, hit_index, self._matcher)
        is_history_allowed = audit_input.is_about_git or not view.is_built
        findings = [
            replace(finding, strength="unknown") if is_history_allowed else finding
            for finding in history_results
        ]
        findings += self._build_match_findings(classifier.matches, view)
        findings += self._build_unopened_findings(hit_index.failures, view)
        waivers = {(waiver.path, waiver.digest): waiver.reason for waiver in audit_input.waivers}
        findings = [
            replace(finding, waived=waivers.get((finding.path, finding.digest)))
            for finding in findings
        ]
        findings.sort(key=_get_sort_key)

        verdict = get_worst_verdict(finding.verdict for finding in findings)
        reason = None
        if verdict != "leak":
            reason = _get_unproven_reason(view, audit_input, classifier, verdict)
            verdict = "unproven" if reason else "clean"
        history_verdict = get_worst_verdict(
            finding.verdict for finding in findings if finding.remedy == _SQUASH_REMEDY
        )
        history_leaks = None
        if history_verdict == "leak":
            history_leaks = True
        elif history_verdict == "clean" and classifier.has_distinctive_text:
            history_leaks = False
        return AuditReport(verdict, reason, findings, history_leaks)

    def _build_match_findings(
        self, matches: Sequence[LeakMatch], view: AgentView
    ) -> Iterator[Finding]:
        """Yield one finding for all the matches in each file or repository."""
        matches_by_location = defaultdict[tuple[str, int | None, str], list[LeakMatch]](list)
        for match in matches:
            hit = match.hit
            matches_by_location[hit.path, hit.layer, self._select_remedy(hit, view)].append(match)
        for (path, layer, remedy), group in matches_by_location.items():
            hit, finding_kind, detail = min(
                group, key=lambda match: _KINDS_BY_PRIORITY.index(match.kind)
            )
            strength: Strength = "certain" if finding_kind == "copy" else "strong"
            is_agent_readable = view.is_built or hit.is_in_git or _is_uploaded(hit, view)
            if hit.is_hidden or not is_agent_readable:
                strength = "note"
            digest = _compute_finding_digest([match.hit for match in group])
            detail = f"{hit.inner_path} {detail}" if hit.inner_path else detail
            yield Finding(path, layer, finding_kind, strength, detail, remedy, digest)

    def _build_unopened_findings(
        self, failures: Sequence[Hit], view: AgentView
    ) -> Iterator[Finding]:
        failures_by_location = defaultdict[tuple[str, str], list[Hit]](list)
        for hit in failures:
            if not hit.is_hidden:
                failures_by_location[hit.path, self._select_remedy(hit, view)].append(hit)
        for (path, remedy), group in failures_by_location.items():
            first_failure = group[0]
            digest = _compute_finding_digest(group)
            detail = f"{first_failure.inner_path} cannot be opened: {first_failure.error}".lstrip()
            yield Finding(path, first_failure.layer, "unopened", "unknown", detail, remedy, digest)

    def _select_remedy(self, hit: Hit, view: AgentView) -> str:
        if hit.is_hidden:
            return "the agent cannot read it, but anyone who has the image can"
        if not view.is_built and not _is_uploaded(hit, view):
            return "`forgestore build` seals the image and shows whether the agent can read this"
        for checkout in view.checkouts:
            if is_within(hit.path, checkout.paths.git_directory):
                if hit.object_id and hit.object_id in self._scanner.get_reachable_objects(checkout):
                    return _SQUASH_REMEDY
                return _SQUASH_REMEDY if "/lfs/" in hit.path else SEAL_REMEDY
        return _UNOPENED_REMEDY if hit.error else "delete it, or waive it if it is a false positive"

    def _find_child_commits(self, view: AgentView, hit_index: HitIndex) -> Iterator[Finding]:
        """Find children of HEAD in bundles, archives and repositories that do not contain HEAD."""
        hits_by_path = defaultdict[str, list[Hit]](list)
        git_directories = {
            repository.paths.git_directory
            for repository, _ in reachability.find_task_repositories(view)
        }
        for parent_line in reachability.build_parent_lines(view):
            pattern_id = self._matcher.pattern_ids.get(parent_line)
            if pattern_id is None:
                continue
            for hit_list_index in hit_index.hit_indexes_by_pattern.get(pattern_id, ()):
                hit = hit_index.hits[hit_list_index]
                if hit.is_in_git and not hit.is_hidden and hit.path not in git_directories:
                    hits_by_path[hit.path].append(hit)
        for path, group in hits_by_path.items():
            detail = "contains a commit whose parent is HEAD"
            remedy = self._select_remedy(group[0], view)
            digest = _compute_finding_digest(group)
            yield Finding(path, group[0].layer, "future", "strong", detail, remedy, digest)


def _get_sort_key(finding: Finding) -> tuple[bool, int, str]:
    """Return a key that sorts waived findings last, then by descending strength and by path."""
    return finding.waived is not None, -STRENGTHS.index(finding.strength), finding.path


def _is_uploaded(hit: Hit, view: AgentView) -> bool:
    return hit.layer is not None and hit.layer == view.upload_layer_index


def _compute_finding_digest(hits: Sequence[Hit]) -> str:
    """Return the digest of the matching git objects' ids, or else the first hit's digest."""
    if object_ids := {hit.object_id for hit in hits if hit.object_id}:
        return format_digest(reachability.compute_set_digest(list(object_ids)))
    return format_digest(hits[0].compute_digest())


def _get_unproven_reason(
    view: AgentView, audit_input: AuditInput, classifier: HitClassifier, verdict: Verdict
) -> str | None:
    """Return why a task without a leak is `unproven`, or None if it is `clean`."""
    if not view.is_built:
        return "it is unbuilt"
    if not audit_input.fragments:
        return "no solution was provided"
    if not classifier.has_signature:
        return "its solution is too small for a usable signature"
    return "some files could not be searched" if verdict == "unproven" else None
