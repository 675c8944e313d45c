"""Parse and evaluate `--where` conditions on catalog fields, labels and metadata."""

import math
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from fnmatch import fnmatchcase
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

from forgestore.catalog.task_summary import UNAUDITED, UNGATED, Assessed
from forgestore.errors import ForgestoreError, UsageError, format_suggestion
from forgestore.task.record import Task

_COLLECTION_FIELDS = ("labels", "metadata", "long_metadata", "images", "lapsed", "bases")
_UNFILTERABLE_FIELDS = (*_COLLECTION_FIELDS, "source_digest", "may_leak")
_VERDICT_FIELDS = ("verdict", "stale_verdict")
_SUMMARY_FIELDS = Assessed.__struct_fields__[len(Task.__struct_fields__) :]
FILTER_FIELDS = tuple(
    name for name in Assessed.__struct_fields__ if name not in _UNFILTERABLE_FIELDS
)

_CONDITION_PATTERN = re.compile(r"([^=!<>~]+)(!=|<=|>=|==|=|<|>|~)(?![=<>~])(.*)", re.DOTALL)
_ORDERING_OPERATORS: dict[str, Callable[[Any, Any], bool]] = {
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}

type MetadataLoader = Callable[[Sequence[Task]], Iterable[dict[str, Any]]]
"""A function that reads the complete metadata of tasks from their packages."""


class FilterCondition(NamedTuple):
    """One `--where` condition. `number` is `operand` as a number, or None if it is not numeric."""

    key: str
    operator: str
    operand: str
    number: float | None

    @classmethod
    def from_text(cls, text: str) -> FilterCondition:
        match = _CONDITION_PATTERN.fullmatch(text)
        if match is None or not match[1].strip():
            hint = "write key=value, with one of = != < > <= >=, or key~glob"
            raise UsageError(f"{text!r} is not a condition", hint)
        # Spaces around the operator are ignored, but in `key= value` the operand keeps its space.
        operand = match[3].strip() if match[1].endswith(" ") else match[3]
        if len(operand) > 1 and operand[0] == operand[-1] in "'\"":
            operand = operand[1:-1]
        key = match[1].strip()
        number = _parse_number(operand)
        if key == "solve_rate":
            percent = _parse_number(operand.removesuffix("%")) if operand.endswith("%") else None
            number = percent / 100 if percent is not None and 0 <= percent <= 100 else number
            if number is None or not 0 <= number <= 1:
                raise UsageError(f"invalid solve_rate {operand!r}", "write it like 0.2 or 20%")
        return cls(key, match[2], operand, number)

    def check_comparable(self, field_values: Sequence[object]) -> None:
        """Raise `UsageError` if this is a numeric comparison and no field value is a number."""
        if self.operator in _ORDERING_OPERATORS and self.number is not None:
            scalar_values = [
                scalar_value
                for value in field_values
                for scalar_value in (value if isinstance(value, list) else [value])
            ]
            has_number = any(_parse_number(str(value)) is not None for value in scalar_values)
            if any(scalar_values) and not has_number:
                hint = "write a date in full, like 2025-01-31, and match text with = or ~"
                raise UsageError(f"{self.key} is not a number in any task", hint)

    def evaluate_values(self, field_values: Sequence[object]) -> list[bool]:
        """Return whether each of `field_values` satisfies this condition."""
        cached_matches = lru_cache(maxsize=None, typed=True)(self.matches_value)
        return [
            self.matches_value(value) if type(value) in (list, dict) else cached_matches(value)
            for value in field_values
        ]

    def matches_value(self, value: object) -> bool:
        """Return whether `value` satisfies this condition.

        A list matches if any item does; None matches only `!=`.
        """
        has_match = any(map(self._matches_scalar, value if isinstance(value, list) else [value]))
        return not has_match if self.operator == "!=" else has_match

    def _matches_scalar(self, value: object) -> bool:
        if value is None or isinstance(value, dict | list):
            return False
        text = str(value).lower() if isinstance(value, bool) else str(value)
        if self.operator == "~":
            return fnmatchcase(text, self.operand)
        if compare := _ORDERING_OPERATORS.get(self.operator):
            if self.number is not None:
                number = _parse_number(text)
                return number is not None and compare(number, self.number)
            if not isinstance(value, str):
                hint = "compare it with a number, written like 1500 or 0.5"
                message = f"{self.key} is not text, and {self.operand!r} is not a number"
                raise UsageError(message, hint)
            return compare(text, self.operand)
        if isinstance(value, bool):
            return text == self.operand.lower()
        return text == self.operand if isinstance(value, str) else value == self.number


class TaskFilter(NamedTuple):
    """Reads the field values of tasks, and filters tasks by `--where` conditions."""

    load_metadata: MetadataLoader
    summarize_tasks: Callable[[Sequence[Task]], Sequence[Assessed]]

    def get_values(self, tasks: Sequence[Task], key: str) -> list[object]:
        """Return each task's value for `key`. Raise `ForgestoreError` if no task has that key."""
        records = self.summarize_tasks(tasks) if key in _SUMMARY_FIELDS else tasks
        return self._get_checked_values(records, key)

    def filter_tasks(self, tasks: Sequence[Task], expressions: Iterable[str]) -> list[Task]:
        """Return the tasks that match every condition."""
        candidates, summary_conditions = self._prefilter_tasks(tasks, expressions)
        if not summary_conditions:
            return candidates
        mask = self._evaluate_conditions(self.summarize_tasks(candidates), summary_conditions)
        return list(compress(candidates, mask))

    def filter_summaries(self, tasks: Sequence[Task], expressions: Iterable[str]) -> list[Assessed]:
        """Return the summaries of the `tasks` that match every condition in `expressions`."""
        candidates, summary_conditions = self._prefilter_tasks(tasks, expressions)
        summaries = self.summarize_tasks(candidates)
        return list(compress(summaries, self._evaluate_conditions(summaries, summary_conditions)))

    def _prefilter_tasks(
        self, tasks: Sequence[Task], expressions: Iterable[str]
    ) -> tuple[list[Task], list[FilterCondition]]:
        """Apply the conditions that need no audit, gate or result records.

        Return the matching tasks and the remaining conditions.
        """
        conditions = [FilterCondition.from_text(text) for text in expressions]
        task_conditions = [
            condition for condition in conditions if condition.key not in _SUMMARY_FIELDS
        ]
        summary_conditions = [
            condition for condition in conditions if condition.key in _SUMMARY_FIELDS
        ]
        mask = self._evaluate_conditions(tasks, task_conditions)
        return list(compress(tasks, mask)), summary_conditions

    def _evaluate_conditions(
        self, tasks: Sequence[Task], conditions: Sequence[FilterCondition]
    ) -> list[bool]:
        mask = [True] * len(tasks)
        for condition in conditions:
            field_values = self._get_checked_values(tasks, condition.key)
            condition.check_comparable(field_values)
            condition_mask = condition.evaluate_values(field_values)
            mask = list(map(operator.and_, mask, condition_mask, strict=True))
        return mask

    def _get_checked_values(self, tasks: Sequence[Task], key: str) -> list[object]:
        """Return each task's value for `key`, or raise `ForgestoreError` if no task has that key.

        If `key` is one of `_SUMMARY_FIELDS`, `tasks` must be `Assessed` instances.
        """
        field_values = _extract_values(tasks, key, self.load_metadata)
        may_be_unset = key in _SUMMARY_FIELDS or (key in FILTER_FIELDS and not tasks)
        if not may_be_unset and all(value is None for value in field_values):
            raise ForgestoreError(
                f"no task has the key {key}{_suggest_key(tasks, key)}",
                f"a key is a label, metadata.NAME, or one of {', '.join(FILTER_FIELDS)}",
            )
        return field_values


def drop_verdict_conditions(expressions: Iterable[str]) -> list[str]:
    """Return the conditions that do not depend on an audit verdict."""
    return [
        text for text in expressions if FilterCondition.from_text(text).key not in _VERDICT_FIELDS
    ]


def validate_label_name(key: str) -> None:
    """Raise `UsageError` if a condition could not refer to a label named `key`."""
    if not re.fullmatch(r"\w[\w./:-]*", key) or key.partition(".")[0] in Assessed.__struct_fields__:
        hint = "use letters, digits and . _ - / : and avoid the names of catalog fields"
        raise UsageError(f"{key!r} is not a valid label name", hint)


def _extract_values(tasks: Sequence[Task], key: str, load_metadata: MetadataLoader) -> list[object]:
    if default_value := {"verdict": UNAUDITED, "gate": UNGATED}.get(key):
        return [getattr(task, key) or default_value for task in tasks]
    if key in FILTER_FIELDS or key == "shape":
        return list(map(operator.attrgetter(key), tasks))
    if not key.startswith("metadata."):
        label = key.removeprefix("labels.")
        return [task.labels.get(label) for task in tasks]
    path = key.removeprefix("metadata.")
    truncated_tasks = [task for task in tasks if path in task.long_metadata]
    loaded_values = {
        task.task_id: _get_nested_value(metadata, path)
        for task, metadata in zip(truncated_tasks, load_metadata(truncated_tasks), strict=True)
    }
    return [
        (loaded_values and loaded_values.get(task.task_id))
        or _get_nested_value(task.metadata, path)
        for task in tasks
    ]


def _get_nested_value(table: Mapping[str, Any], path: str) -> object:
    """Return the value at a dotted `path`, or None. Keys may themselves contain dots."""
    if path in table:
        return table[path]
    for key, value in table.items():
        if isinstance(value, dict) and path.startswith(f"{key}."):
            return _get_nested_value(value, path[len(key) + 1 :])
    return None


def _parse_number(text: str) -> float | None:
    try:
        return int(text)
    except ValueError:
        try:
            return None if math.isnan(float(text)) else float(text)
        except ValueError:
            return None


def _suggest_key(tasks: Sequence[Task], key: str) -> str:
    def iter_paths(table: Mapping[str, Any], prefix: str) -> Iterator[str]:
        for name, value in table.items():
            if isinstance(value, dict):
                yield from iter_paths(value, f"{prefix}{name}.")
            else:
                yield prefix + name

    candidate_keys = {*FILTER_FIELDS}
    for task in tasks:
        candidate_keys.update(task.labels, iter_paths(task.metadata, "metadata."))
        candidate_keys.update(f"metadata.{path}" for path in task.long_metadata)
    intended_key = f"metadata.{key}" if f"metadata.{key}" in candidate_keys else key
    return format_suggestion(intended_key, candidate_keys - {key})
