"""Extract a task's source commits from its metadata, its id and its Dockerfile."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from forgestore.base.encoding import to_text

_COMMIT_ID = r"(?!0{7})[0-9a-f]{7,64}"
_WORD = re.compile(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|[0-9]+")
_COMMIT_WORDS = {"commit", "commits", "sha", "shas"}
_AMBIGUOUS_WORDS = {"rev", "revision", "ref", "base", "head", "parent"}
_LOCATION_WORDS = {"source", "repo", "repository", "url", "origin", "upstream", "provenance"}
# All tasks of a pool share the commit of their generator or setup, so ignore those fields.
_NON_SOURCE_KEY = re.compile(
    r"\b(?:adapter|builder|dataset|env|environment|forge|generator|harbor|harness|image|judge"
    r"|pipeline|pool|setup|template|tool|verifier|sha 256)\b"
)
_COMMIT_IN_URL = re.compile(rf"(?:/commits?/|/tree/|\w@)({_COMMIT_ID})/?$")
# The task id formats of SWE-bench Pro and SWE-smith.
_COMMIT_IN_TASK_ID = re.compile(r"(?<![^\W_])([0-9a-f]{40})(?![^\W_])|__[\w.-]+?\.([0-9a-f]{8})\.")
_COMMIT_ASSIGNMENT = re.compile(rf"""\b(\w++)(?:=|[ \t]++)["']?({_COMMIT_ID})\b""")
_VARIABLE = re.compile(r"\$\{?(\w+)\}?")
_REPOSITORY_URL = re.compile(r"(?:://|git@)[^\s/:]{1,200}+[/:][\w.-]++/([\w.-]++)")
_CHECKOUT_SUBCOMMAND = re.compile(r"\b(?:checkout|reset|fetch|switch)\s")
_COMMIT_ARGUMENT = re.compile(rf"""(?<=[\s"'])({_COMMIT_ID})(?![^\s"'^~)])""")


class DockerfileCheckout(NamedTuple):
    """A commit that a Dockerfile checks out.

    `repository` is the name of the last repository whose URL precedes the command.
    """

    repository: str
    commit: str


def is_commit_field(key: str) -> bool:
    """Return whether a field with the dotted name `key` may contain a source commit."""
    return not _split_key_words(key).isdisjoint(_COMMIT_WORDS | _AMBIGUOUS_WORDS | _LOCATION_WORDS)


def find_commits_in_fields(document: object) -> set[str]:
    """Return the source commits in metadata or other JSON, identified by their field names."""
    commit_ids = set()
    for key, text in _iter_string_fields(document):
        if re.fullmatch(_COMMIT_ID, text):
            words = _split_key_words(key)
            if words & _COMMIT_WORDS or (words & _AMBIGUOUS_WORDS and not text.isdigit()):
                commit_ids.add(text)
        elif (match := _COMMIT_IN_URL.search(text)) and is_commit_field(key):
            commit_ids.add(match[1])
    return commit_ids


def find_commits_in_task_id(task_id: str) -> set[str]:
    return {full_id or short_id for full_id, short_id in _COMMIT_IN_TASK_ID.findall(task_id)}


def parse_checkouts(dockerfile: bytes) -> list[DockerfileCheckout]:
    """Return the commits that `dockerfile` checks out, resets to or fetches, in any repository."""
    text = re.sub(r"(?m)^[ \t]*+#.*\n?", "", to_text(dockerfile))
    text = re.sub(r"\\\r?\n", " ", text)
    checkouts = []
    repository = ""
    variables = dict(_COMMIT_ASSIGNMENT.findall(text))
    expanded_text = _VARIABLE.sub(lambda match: variables.get(match[1], ""), text)
    for command in re.split(r"[\n;&|]", expanded_text):
        if url_match := _REPOSITORY_URL.search(command):
            repository = url_match[1].removesuffix(".git").lower()
        if subcommand_match := _CHECKOUT_SUBCOMMAND.search(command.partition("git ")[2]):
            commit_ids = _COMMIT_ARGUMENT.findall(subcommand_match.string, subcommand_match.start())
            checkouts += [
                DockerfileCheckout(repository, commit_id)
                for commit_id in commit_ids
                if not commit_id.isdigit()
            ]
    return checkouts


def select_source_commits(
    task_id: str, recorded_commits: set[str], checkouts: Sequence[DockerfileCheckout]
) -> set[str]:
    """Return the recorded commits, those in `task_id`, and at most one from `checkouts`.

    A Dockerfile also pins dependencies. The task's source repository is the one named in `task_id`.
    If none is named and no commit is recorded, the first checkout is used.
    """
    source_checkouts = [
        checkout
        for checkout in checkouts
        if checkout.repository and checkout.repository in task_id.lower()
    ]
    recorded_commits = recorded_commits | find_commits_in_task_id(task_id)
    candidates = source_checkouts or ([] if recorded_commits else checkouts)
    return recorded_commits | {checkout.commit for checkout in candidates[:1]}


def _split_key_words(key: str) -> set[str]:
    """Return the lowercase words of `key`, or an empty set if they match `_NON_SOURCE_KEY`."""
    words = [word.lower() for word in _WORD.findall(key)]
    return set() if _NON_SOURCE_KEY.search(" ".join(words)) else set(words)


def _iter_string_fields(document: object) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the normalized value of each string in a JSON document."""
    stack = [("", document)]
    while stack:
        key, value = stack.pop()
        if isinstance(value, dict):
            stack += [(f"{key}.{name}"[-200:], child) for name, child in value.items()]
        elif isinstance(value, list):
            stack += [(key, child) for child in value]
        elif isinstance(value, str):
            yield key, value.strip().lower()
