"""Harbor's rules for a package: the files that it publishes, their digest, and validation."""

import re
from binascii import hexlify
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from forgestore.base.digest import Digest, sha256
from forgestore.base.encoding import to_text
from forgestore.task.listing import ListingEntry
from forgestore.task.tree import TaskTree

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_PUBLISHED_FILES = (b"task.toml", b"instruction.md", b"README.md", b"trajectory.json")
_INPUT_DIRECTORIES = (b"tests", b"solution", b"steps")
_PATHSPEC_BACKEND = "simple"  # as in Harbor; the default here, Hyperscan, matches differently
_PUBLISHED_DIRECTORIES = (b"environment", *_INPUT_DIRECTORIES)
_IGNORE_FILE = b".harborignore"
_IGNORE_SCOPE = re.compile(rb"(?:steps/[^/]+/)?(?:tests|solution)/")
_MAX_DIRECTORY_VISITS = 8  # links can form cycles, or exponentially many paths
_MAX_PATTERNS = 10_000
_MAX_WILDCARDS = 5  # pathspec's running time is exponential in the wildcard count
_DEFAULT_IGNORES = ["__pycache__/", "*.pyc", ".DS_Store", "*.swp", "*.swo", "*~"]
# Equivalent to `_DEFAULT_IGNORES`, but avoids the cost of importing pathspec.
_IGNORED_BY_DEFAULT = re.compile(
    rb"/(?:__pycache__|\.DS_Store)/|/\.DS_Store$|(?:\.pyc|\.sw[po]|~)(?:/|$)"
)


def compute_harbor_digest(tree: TaskTree) -> Digest | None:
    """Return Harbor's digest, or None if it depends on files outside the package."""
    lines = []
    try:
        is_ignored = _build_gitignore_matcher(tree)
        is_excluded = _HarborIgnoreMatcher(tree)
        for path, entry in sorted(_iter_candidates(tree), key=lambda candidate: candidate[0]):
            may_be_excluded = is_excluded.has_rules and path not in _PUBLISHED_FILES
            if is_ignored(path) or (may_be_excluded and is_excluded(path)):
                continue
            if entry.target and tree.resolve_path(path) is None:
                return None
            if file := entry if entry.digest else tree.find_file(path):
                lines.append(b"%s\0%s\n" % (path, hexlify(file.digest)))
        text = b"".join(lines)
        text.decode()
    except ValueError:  # Harbor also fails on an undecodable name or an invalid pattern
        return None
    return sha256(text)


def iter_uploaded_entries(tree: TaskTree, directory: bytes) -> Iterator[tuple[bytes, ListingEntry]]:
    """Yield the entries of `directory` that Harbor uploads.

    A link to a file elsewhere in the task is replaced by that file.
    """
    resolved_path = tree.resolve_path(directory)
    is_excluded = _HarborIgnoreMatcher(tree)
    for path, entry in _iter_through_link(tree, directory, resolved_path) if resolved_path else ():
        if path != directory and not (is_excluded.has_rules and is_excluded(path)):
            link_target = (tree.resolve_path(path) or b"") if entry.target else b""
            is_internal = not entry.target or link_target.startswith(b"%s/" % resolved_path)
            yield path, entry if is_internal else tree.find_file(path) or entry


def find_escaping_links(tree: TaskTree) -> list[bytes]:
    """Return the links in `tests`, `solution` or `steps` that resolve outside the task."""
    if not tree.links:
        return []
    escaping_paths = set()
    is_excluded = _HarborIgnoreMatcher(tree)
    visit_counts = Counter[bytes]()
    stack = [(path, path) for path in _INPUT_DIRECTORIES]  # (path in Harbor, path in the listing)
    while stack:
        harbor_path, link = stack.pop()
        target = tree.resolve_path(link)
        if target is None:
            escaping_paths.add(link)
        elif visit_counts[target] < _MAX_DIRECTORY_VISITS:
            visit_counts[target] += 1
            for path, entry in _iter_through_link(tree, harbor_path, target):
                if entry.target and (_is_ignore_file(path) or not is_excluded(path)):
                    stack.append((path, entry.path))
    return sorted(escaping_paths)


def find_missing_requirements(
    tree: TaskTree, config: Mapping[str, Any], *, has_image: bool
) -> Iterator[str]:
    """Yield the missing files and settings for which Harbor silently skips a task."""
    environment, verifier, steps = (config.get(key) for key in ("environment", "verifier", "steps"))
    declares_image = isinstance(environment, dict) and environment.get("docker_image")
    if not (has_image or declares_image or tree.is_directory(b"environment")):
        yield "environment/ or a docker_image"
    if not steps and not tree.find_file(b"instruction.md"):
        yield "instruction.md"
    verifier_keys = set(verifier) if isinstance(verifier, dict) else set()
    has_separate_verifier = verifier_keys & {"environment", "environment_mode"}
    has_test_script = tree.find_file(b"tests/test.sh") or tree.find_file(b"tests/test.bat")
    if not (steps or has_separate_verifier or has_test_script):
        yield "tests/test.sh"


def _is_ignore_file(path: bytes) -> bool:
    return path.endswith(b"/" + _IGNORE_FILE) and bool(_IGNORE_SCOPE.match(path))


def _iter_through_link(
    tree: TaskTree, link: bytes, target: bytes
) -> Iterator[tuple[bytes, ListingEntry]]:
    """Yield the entries below the directory `target`, with their paths below `link`."""
    for entry in tree.list_descendants(target):
        yield link + b"/" + entry.path[len(target) :].lstrip(b"/"), entry


def _iter_candidates(tree: TaskTree) -> Iterator[tuple[bytes, ListingEntry]]:
    """Yield the files and links that Harbor considers, with the paths that it uses."""
    for entry in tree.listing:
        root_name = entry.path.partition(b"/")[0]
        is_published = root_name in _PUBLISHED_DIRECTORIES or entry.path in _PUBLISHED_FILES
        if is_published and entry.kind != "folder":
            if entry.path not in _PUBLISHED_DIRECTORIES:
                yield entry.path, entry
            elif entry.target:  # the only directory links that Harbor follows
                target = tree.resolve_path(root_name)
                if target is None:
                    yield root_name, entry
                else:
                    yield from _iter_through_link(tree, root_name, target)


def _read_patterns(tree: TaskTree, path: bytes) -> list[str] | None:
    if path in tree.entries and tree.resolve_path(path) is None:
        raise ValueError("the ignore file resolves outside the task")
    text = tree.read_file(path)
    if text is None:
        return None
    patterns = [line for line in text.decode().splitlines() if not line.startswith("#")]
    wildcard_counts = (line.count("*") - line.count("**") for line in patterns)
    if len(patterns) > _MAX_PATTERNS or max(wildcard_counts, default=0) > _MAX_WILDCARDS:
        limit_text = f"{_MAX_PATTERNS:,} lines with {_MAX_WILDCARDS} wildcards each"
        raise ValueError(f"{to_text(path)} exceeds the limit of {limit_text}")
    return patterns


def _build_gitignore_matcher(tree: TaskTree) -> Callable[[bytes], object]:
    patterns = _read_patterns(tree, b".gitignore")
    if patterns is None and b"\n" in b"".join(tree.entries):  # the regex differs on newlines
        patterns = _DEFAULT_IGNORES
    if patterns is None:
        return lambda path: _IGNORED_BY_DEFAULT.search(b"/" + path)
    from pathspec import PathSpec

    spec = PathSpec.from_lines("gitignore", patterns, backend=_PATHSPEC_BACKEND)
    return lambda path: spec.match_file(to_text(path))


class _HarborIgnoreMatcher:
    """Matches paths against `.harborignore` files, which apply only in tests and solutions."""

    def __init__(self, tree: TaskTree) -> None:
        self._tree = tree
        self._specs: dict[bytes, GitIgnoreSpec | None] = {}
        self.has_rules = _IGNORE_FILE in b"".join(tree.entries)

    def __call__(self, path: bytes) -> bool:
        target = self._tree.resolve_path(path)
        if self._matches_path(path):
            return True
        return target is not None and target != path and self._matches_path(target)

    def _matches_path(self, path: bytes) -> bool:
        names = path.split(b"/")
        if _IGNORE_FILE in names:
            return True
        directory = b""
        specs = list[tuple[bytes, "GitIgnoreSpec"]]()
        for name in names:
            if _IGNORE_SCOPE.match(directory) and (spec := self._load_spec(directory)):
                specs.append((directory, spec))
            current_path = directory + name
            if current_path != path or self._tree.is_directory(path):
                current_path += b"/"
            results = [
                spec.check_file(to_text(current_path[len(spec_directory) :])).include
                for spec_directory, spec in specs
            ]
            if next((result for result in reversed(results) if result is not None), False):
                return True
            directory = current_path
        return False

    def _load_spec(self, directory: bytes) -> GitIgnoreSpec | None:
        if directory not in self._specs:
            self._specs[directory] = None
            # An ignore file outside the task is rejected separately, as an escaping link.
            is_inside = self._tree.resolve_path(directory + _IGNORE_FILE) is not None
            if patterns := is_inside and _read_patterns(self._tree, directory + _IGNORE_FILE):
                from pathspec import GitIgnoreSpec

                spec = GitIgnoreSpec.from_lines(patterns, backend=_PATHSPEC_BACKEND)
                self._specs[directory] = spec
        return self._specs[directory]
