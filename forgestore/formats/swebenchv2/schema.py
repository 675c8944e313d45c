"""The schema of SWEBenchV2's output, and the task id of each pull request."""

import codecs
import re
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec

from forgestore.base.digest import sha256
from forgestore.base.encoding import from_json, to_json
from forgestore.errors import ForgestoreError

_MAX_FILE_BYTES = 1 << 30
_NUMBER_PREFIX = re.compile(r"\s*PR ?#([0-9]{1,18})\b")

FileStatus = Literal[
    "added", "copied", "modified", "changed", "unchanged", "renamed", "removed", "deleted"
]
"""GitHub's file statuses, plus Gitea's `deleted`."""


class PullRequestFile(msgspec.Struct, frozen=True):
    """A changed file. An empty text may also mean that the extractor could not fetch it."""

    filename: str
    status: FileStatus
    before_edit: str | None = None
    after_edit: str | None = None
    patch: str | None = None
    additions: int | None = None
    deletions: int | None = None
    previous_filename: str | None = None


class PullRequestInfo(msgspec.Struct, frozen=True):
    number: Annotated[int, msgspec.Meta(ge=0, lt=10**18)] | None = None


class PullRequest(msgspec.Struct, frozen=True):
    question: str
    files: list[PullRequestFile] = []
    pr_info: PullRequestInfo | None = None

    def __post_init__(self) -> None:
        if not self.question.strip():
            raise ValueError("has an empty `question`")

    @property
    def number(self) -> int | None:
        """The pull request's number. Version 0.3 omits `pr_info` and prefixes it to `question`."""
        if self.pr_info and self.pr_info.number is not None:
            return self.pr_info.number
        match = _NUMBER_PREFIX.match(self.question)
        return int(match[1]) if match else None


class Extraction(msgspec.Struct, frozen=True):
    """A SWEBenchV2 output file. `prs` are validated individually, so that each can be skipped."""

    repository: Annotated[str, msgspec.Meta(pattern=r"\A[!-~]{1,150}\Z")]
    prs: list[Any] = []

    def derive_task_id(self, request: PullRequest) -> str:
        """Return `owner__name-NUMBER`, as in SWE-bench. A hash replaces a missing number."""
        repository = re.sub(r"[^\w.-]", "-", self.repository.strip("/").replace("/", "__"))
        if request.number is not None:
            return f"{repository}-{request.number}"
        names = sorted(file.filename for file in request.files)
        return f"{repository}-{sha256(to_json([request.question, names])).hex()[:12]}"


def read_extraction(path: Path) -> Extraction:
    with path.open("rb") as file:
        is_too_large = path.stat().st_size > _MAX_FILE_BYTES
        data = b"" if is_too_large else file.read(_MAX_FILE_BYTES + 1)  # a pipe has no size
    if is_too_large or len(data) > _MAX_FILE_BYTES:
        hint = "split its `prs` over several files"
        raise ForgestoreError(f"{path} exceeds the limit of {_MAX_FILE_BYTES >> 30} GiB", hint)
    try:
        return from_json(data.removeprefix(codecs.BOM_UTF8), Extraction)
    except ValueError as error:
        hint = "give the JSON that `swebenchv2` writes, in UTF-8, with `repository` and `prs`"
        raise ForgestoreError(f"{path} is not SWEBenchV2 output: {error}", hint) from None


def encode_remaining_fields(record: dict[str, Any]) -> bytes:
    """Encode a valid `record` as JSON, without the texts that its package stores elsewhere."""
    text_keys = ("before_edit", "after_edit", "patch")
    files = [
        {key: value for key, value in file.items() if key not in text_keys}
        for file in record.get("files", [])
    ]
    remaining_fields = {key: value for key, value in record.items() if key != "question"}
    remaining_fields["files"] = files
    return msgspec.json.format(msgspec.json.encode(remaining_fields, order="sorted")) + b"\n"
