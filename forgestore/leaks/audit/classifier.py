"""Classify pattern hits as copies of a task's solution or as unrelated code."""

import math
import posixpath
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forgestore.leaks.audit.agent_view import AgentView
from forgestore.leaks.audit.hits import Hit, HitIndex
from forgestore.leaks.audit.matcher import PatternMatcher
from forgestore.leaks.audit.signature import FileSignature, Pattern, SolutionSignature
from forgestore.results.verdicts import FindingKind

_MIN_DISTINCTIVE_LINES = 2
_MIN_MATCH_LINES = 3
_MAX_REQUIRED_LINES = 12
_MIN_RENAMED_COPY_LINES = 5


class LeakMatch(NamedTuple):
    """A hit that indicates a leak of the solution."""

    hit: Hit
    kind: FindingKind
    detail: str


class HitClassifier:
    """Selects the hits that indicate a copy of one task's solution, and stores them in `matches`.

    `has_distinctive_text` is true if the text that the solution writes can be distinguished from
    other code. `has_signature` has the same value, unless the solution writes nothing: then it is
    true if the solution's commands are distinctive.
    """

    def __init__(
        self,
        signature: SolutionSignature,
        view: AgentView,
        hit_index: HitIndex,
        matcher: PatternMatcher,
    ) -> None:
        self._signature = signature
        self._view = view
        self._hit_index = hit_index
        self._pattern_ids = matcher.pattern_ids
        self._original_paths = {
            file_signature.original_path for file_signature in signature.file_signatures
        }
        self._is_source_cache: dict[int, bool] = {}
        self.matches: list[LeakMatch] = []
        # The number of distinctive lines in each fragment of the solution.
        text_line_counts = list[int]()
        command_line_counts = list[int]()
        for file_signature in self._select_withheld_signatures():
            lines = self._exclude_source_patterns(file_signature, file_signature.lines)
            self.matches += self._find_matches(file_signature, lines)
            if not file_signature.fragment.is_test:
                is_commands = file_signature.fragment.kind == "commands"
                line_counts = command_line_counts if is_commands else text_line_counts
                line_counts.append(len(lines))
        self.has_distinctive_text = max(text_line_counts, default=0) >= _MIN_DISTINCTIVE_LINES
        if text_line_counts:
            self.has_signature = self.has_distinctive_text
        else:
            self.has_signature = max(command_line_counts, default=0) >= _MIN_MATCH_LINES

    def _select_withheld_signatures(self) -> list[FileSignature]:
        """Return the signatures of the files that are not among the starting sources.

        A solution may be a copy of the whole starting tree with a single change.
        """
        signatures = self._signature.file_signatures
        source_signatures = set(filter(self._is_starting_source, signatures))
        solution_signatures = [
            signature for signature in signatures if not signature.fragment.is_test
        ]
        complete_files = {
            signature for signature in solution_signatures if signature.fragment.kind == "file"
        }
        has_applicable_patch = any(
            signature.fragment.diff and signature.original_path for signature in solution_signatures
        )
        # A solution that would change nothing is already in the starting sources, which is a leak.
        if complete_files <= source_signatures and not has_applicable_patch:
            source_signatures -= complete_files
        return [signature for signature in signatures if signature not in source_signatures]

    def _find_matches(
        self, file_signature: FileSignature, lines: list[bytes]
    ) -> Iterator[LeakMatch]:
        fragment = file_signature.fragment
        hits = self._hit_index.hits
        origin = f"{fragment.target} of {fragment.origin}" if fragment.diff else fragment.origin
        for hit_list_index in self._find_hit_indexes(file_signature.digest_pattern):
            yield LeakMatch(hits[hit_list_index], "copy", f"is a copy of {origin}")
        for hit_list_index in self._find_hit_indexes(file_signature.bytecode_pattern):
            yield LeakMatch(hits[hit_list_index], "bytecode", f"is compiled from {origin}")
        proportional_count = math.ceil(len(lines) / (2 if fragment.is_test else 4))
        max_required_count = min(_MAX_REQUIRED_LINES, len(lines))
        required_count = min(max(_MIN_MATCH_LINES, proportional_count), max_required_count)
        if len(lines) < (_MIN_MATCH_LINES if fragment.is_test else _MIN_DISTINCTIVE_LINES):
            # A single line indicates a leak only if its context lines also match.
            context_lines = file_signature.context_lines
            lines = lines + context_lines if lines and context_lines else []
            required_count = len(set(lines))
        for hit_list_index, match_count in self._count_patterns_per_hit(lines).items():
            if match_count >= required_count:
                detail = f"contains {match_count} lines of {origin}"
                yield LeakMatch(hits[hit_list_index], "lines", detail)
        strings = self._exclude_source_patterns(file_signature, file_signature.strings)
        for hit_list_index, match_count in self._count_patterns_per_hit(strings).items():
            if match_count >= max(_MIN_MATCH_LINES, len(strings) / 2):
                detail = f"contains {match_count} strings of {origin}"
                yield LeakMatch(hits[hit_list_index], "strings", detail)

    def _is_starting_source(self, file_signature: FileSignature) -> bool:
        """Return whether the file of `file_signature` is a starting source, like a visible test."""
        fragment = file_signature.fragment
        if fragment.kind == "commands" and (not fragment.is_test or fragment.target == "test.sh"):
            return False
        identical_paths = [
            self._hit_index.hits[hit_list_index].path
            for hit_list_index in self._find_hit_indexes(file_signature.digest_pattern)
            if self._is_source_hit(hit_list_index)
        ]
        if fragment.is_test and any("/hidden/" in path for path in identical_paths):
            return "hidden/" not in fragment.target  # otherwise `hidden/` itself was copied in
        if fragment.is_test or (fragment.diff and fragment.diff.creates_file):
            return bool(identical_paths)
        return file_signature.original_path in identical_paths

    def _exclude_source_patterns(
        self, file_signature: FileSignature, patterns: Sequence[bytes]
    ) -> list[bytes]:
        """Return the `patterns` that do not occur in the starting sources.

        A file that is a copy of the solution is not treated as a starting source.
        """
        exact_copies = set(self._find_hit_indexes(file_signature.digest_pattern))
        source_hits = set()
        for hit_list_index, match_count in self._count_patterns_per_hit(patterns).items():
            if self._is_source_hit(hit_list_index) and hit_list_index not in exact_copies:
                path = self._hit_index.hits[hit_list_index].path
                if not self._is_solution_copy(file_signature, path, match_count, len(patterns)):
                    source_hits.add(hit_list_index)
        return [
            pattern
            for pattern in patterns
            if source_hits.isdisjoint(self._find_hit_indexes(pattern))
        ]

    def _is_solution_copy(
        self, file_signature: FileSignature, path: str, match_count: int, pattern_count: int
    ) -> bool:
        """Return whether the file at `path` matches enough patterns to be a solution copy."""
        fragment = file_signature.fragment
        is_tracked = path in self._view.tracked_paths
        has_same_name = posixpath.basename(path) == posixpath.basename(fragment.target)
        min_match_count = _MIN_DISTINCTIVE_LINES if has_same_name else _MIN_RENAMED_COPY_LINES
        if path in self._original_paths or match_count < min_match_count:
            return False
        if not (fragment.diff or file_signature.original_path):
            # It may be the file that the solution edits.
            return match_count == pattern_count and not is_tracked
        if is_tracked:
            has_enough_matches = match_count >= _MIN_MATCH_LINES or not file_signature.original_path
            return match_count == pattern_count and has_enough_matches and not fragment.is_test
        return match_count >= 0.8 * pattern_count

    def _is_source_hit(self, hit_list_index: int) -> bool:
        if hit_list_index not in self._is_source_cache:
            hit = self._hit_index.hits[hit_list_index]
            signature = self._signature
            if hit.inner_path or hit.is_hidden or hit.path in signature.patched_paths:
                is_source = False
            else:
                is_original = hit.path in self._original_paths
                is_source = is_original or self._view.is_source(hit.path, signature.patch_roots)
            self._is_source_cache[hit_list_index] = is_source
        return self._is_source_cache[hit_list_index]

    def _count_patterns_per_hit(self, patterns: Sequence[bytes]) -> Counter[int]:
        return Counter(
            hit_list_index
            for pattern in set(patterns)
            for hit_list_index in self._find_hit_indexes(pattern)
        )

    def _find_hit_indexes(self, pattern: Pattern | None) -> Sequence[int]:
        if not pattern:
            return ()
        return self._hit_index.hit_indexes_by_pattern.get(self._pattern_ids[pattern], ())
