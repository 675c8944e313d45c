"""The exceptions that forgestore raises, and the problems that they list."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Literal

import msgspec

REPAIR_HINT = (
    "`forgestore verify --repair` repairs a store, and lists the sources to add again; "
    "`forgestore push --verify` repairs a remote"
)


type ProblemCode = Literal["absent", "checksum"]


class Problem(msgspec.Struct, frozen=True):
    """A problem at `path`, with its `reason` and the `tasks` and `images` that it affects.

    `code` is `absent` for content that is not in the store, `checksum` for a package that does not
    match a SHA256SUMS file, and otherwise None. Test the code, not the reason's text.
    """

    path: str
    reason: str
    tasks: tuple[str, ...] = ()
    images: tuple[str, ...] = ()
    code: ProblemCode | None = None

    def with_affected(self, tasks: Iterable[str] = (), images: Iterable[str] = ()) -> Problem:
        """Return a problem with the same cause that affects `tasks` and `images`."""
        return Problem(self.path, self.reason, tuple(tasks), tuple(images), self.code)

    def __str__(self) -> str:
        names = [*self.tasks, *(f"the image {image[:19]}" for image in self.images)]
        affected_suffix = f" (affects {', '.join(names)})" if names else ""
        return f"{self.path}: {self.reason}{affected_suffix}"


class ForgestoreError(Exception):
    """The base error for a rejected or failed request. `hint` suggests the next step."""

    def __init__(self, message: str, hint: str = "", problems: Iterable[Problem] = ()) -> None:
        super().__init__(message)
        self.message = message
        self.hint = hint
        self.problems = tuple(problems)

    def __str__(self) -> str:
        return "\n  ".join([self.message, *map(str, self.problems)])


class UsageError(ForgestoreError):
    """Raised when an argument is malformed, regardless of the store's contents."""


class NotFoundError(ForgestoreError):
    """Raised when no store, task, file, bench, revision or remote has the given name."""


class ConflictError(ForgestoreError):
    """Raised when two histories, or two benches with the same name, conflict."""


class AbsentError(ForgestoreError):
    """Raised when referenced content is missing locally, and may be on a remote."""


class LeakError(ForgestoreError):
    """Raised when a task's solution is readable by its agent."""


class GateError(ForgestoreError):
    """Raised when a task has failed its gate."""


class DamageError(ForgestoreError):
    """Raised when data fails an integrity check."""


def make_absent_problem(path: str) -> Problem:
    """Return the problem for missing content. `path` is its digest, or its expected location."""
    return Problem(path, "is missing content", code="absent")


def make_corruption_error(path: str, reason: str) -> DamageError:
    """Return a `DamageError` for the corrupt file or object at `path`."""
    return DamageError("found corrupt data", REPAIR_HINT, [Problem(path, reason)])


def check_format_version(subject: str, version: int, max_version: int) -> None:
    """Raise `ForgestoreError` if `version` is newer than `max_version`."""
    if version > max_version:
        raise ForgestoreError(
            f"{subject} has format {version}, and this forgestore reads up to format {max_version}",
            "upgrade forgestore",
        )


def group_problems(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    """Merge problems that have the same cause, combining their tasks and images."""
    affected_by_cause: dict[Problem, tuple[set[str], set[str]]] = {}
    for problem in problems:
        tasks, images = affected_by_cause.setdefault(problem.with_affected(), (set(), set()))
        tasks.update(problem.tasks)
        images.update(problem.images)
    merged_problems = (
        cause.with_affected(sorted(tasks), sorted(images))
        for cause, (tasks, images) in affected_by_cause.items()
    )
    return tuple(sorted(merged_problems, key=lambda problem: (problem.path, problem.reason)))


def format_suggestion(name: str, candidates: Iterable[str]) -> str:
    """Return a "did you mean" clause for the candidate closest to `name`, or an empty string."""
    import difflib

    matches = difflib.get_close_matches(name, list(candidates), n=1)
    return f"; did you mean {matches[0]}?" if matches else ""


@contextmanager
def translate_system_errors() -> Iterator[None]:
    """Convert `OSError` and `MemoryError` to `ForgestoreError`."""
    try:
        yield
    except OSError as error:
        name = error.filename2 or error.filename
        path = name.decode(errors="surrogateescape") if isinstance(name, bytes) else name
        message = f"{path}: {error.strerror}" if path else error.strerror or str(error)
        hint = "no data was lost; fix the cause and run the command again"
        raise ForgestoreError(message, hint) from error
    except MemoryError:
        hint = "no data was lost; run the command with more memory, or on a smaller batch"
        raise ForgestoreError("there is not enough memory", hint) from None
