"""Match the patterns of multiple tasks in a single pass over a buffer, using Hyperscan."""

import json
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import hyperscan

from forgestore.base.digest import Digest
from forgestore.base.encoding import to_bytes, to_text
from forgestore.leaks.audit.signature import BytecodePattern, DigestPattern, Pattern

CHUNK_OVERLAP_BYTES = 1024
"""The overlap between consecutive chunks of a file. It exceeds the length of any pattern."""

_SOURCE_SIZE_FIELD = slice(12, 16)
_MIN_WORDS = 3


class PatternMatcher:
    """Searches for patterns, each identified by its id in `pattern_ids`.

    A pattern that several tasks share is searched for only once.
    """

    def __init__(self, patterns: Iterable[Pattern]) -> None:
        self.pattern_ids = {
            pattern: pattern_id for pattern_id, pattern in enumerate(dict.fromkeys(patterns))
        }
        self.digest_patterns_by_size: dict[int, dict[Digest, int]] = defaultdict(dict)
        self._bytecode_patterns: dict[int, BytecodePattern] = {}
        literals: list[tuple[bytes, int]] = []
        for pattern, pattern_id in self.pattern_ids.items():
            if isinstance(pattern, DigestPattern):
                self.digest_patterns_by_size[pattern.size][pattern.digest] = pattern_id
            elif isinstance(pattern, BytecodePattern):
                self._bytecode_patterns[pattern_id] = pattern
            else:  # also match the JSON-escaped form in source maps, notebooks and datasets
                escaped_forms = (
                    json.dumps(to_text(pattern), ensure_ascii=ensure_ascii)[1:-1]
                    for ensure_ascii in (True, False)
                )
                literals += [
                    (literal, pattern_id) for literal in {pattern, *map(to_bytes, escaped_forms)}
                ]
        self._line_database = _compile_database(literals)
        file_names = [
            (pattern.file_name, pattern_id)
            for pattern_id, pattern in self._bytecode_patterns.items()
        ]
        self._file_name_database = _compile_database(file_names)

    def match_lines(self, data: bytes) -> set[int]:
        return _scan_buffer(self._line_database, data)

    def match_bytecode(self, data: bytes) -> set[int]:
        """Return the ids of the bytecode patterns that match `data`, if it is a `.pyc` file."""
        if data[2:4] != b"\r\n":
            return set()
        return {
            pattern_id
            for pattern_id in _scan_buffer(self._file_name_database, data)
            if _matches_bytecode(self._bytecode_patterns[pattern_id], data)
        }


def _matches_bytecode(pattern: BytecodePattern, data: bytes) -> bool:
    """Return whether `data` was compiled from the source that `pattern` describes.

    Not every word has to match, since those in annotations and assertions may be omitted.
    """

    def contains_most_words(words: frozenset[bytes]) -> bool:
        return _meets_match_threshold(sum(word in data for word in words), len(words))

    def contains_name(name: bytes) -> bool:
        """Return whether `data` contains `name` after a 1-byte or 4-byte length prefix."""
        return any(bytes([len(name) % 256]) + padding + name in data for padding in (b"", bytes(3)))

    names = pattern.defined_names
    if not names or not _meets_match_threshold(sum(map(contains_name, names)), len(names)):
        return False
    if int.from_bytes(data[_SOURCE_SIZE_FIELD], "little") == pattern.source_size:
        return len(names) > 1 or contains_most_words(pattern.added_words)
    is_distinctive = bool(pattern.added_words) and len(names | pattern.added_words) >= _MIN_WORDS
    return is_distinctive and contains_most_words(pattern.added_words)


def _meets_match_threshold(match_count: int, total_count: int) -> bool:
    return 5 * match_count >= 4 * total_count


def _compile_database(literals: list[tuple[bytes, int]]) -> Any:
    literals = [literal for literal in literals if 0 not in literal[0]]  # Hyperscan needs C strings
    if not literals:
        return None
    database: Any = hyperscan.Database()
    expressions, ids = zip(*literals, strict=True)
    database.compile(
        list(expressions), list(ids), flags=hyperscan.HS_FLAG_SINGLEMATCH, literal=True
    )
    return database


def _scan_buffer(database: Any, data: bytes) -> set[int]:
    matched_ids: set[int] = set()
    if database and data:
        database.scan(data, _record_match, context=matched_ids)
    return matched_ids


def _record_match(pattern_id: int, start: int, end: int, flags: int, matched_ids: set[int]) -> None:
    matched_ids.add(pattern_id)
