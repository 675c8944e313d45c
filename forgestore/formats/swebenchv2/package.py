"""Generate the package files for one pull request.

The repository's files are stored in tars, so that their names are not subject to the host's
file system or to Harbor's ignore rules.
"""

import difflib
import io
import tarfile
from collections.abc import Iterator, Mapping
from importlib import resources

import tomlkit

from forgestore.formats.swebenchv2.changes import ChangeSet, FileChange, list_parent_directories
from forgestore.formats.swebenchv2.schema import PullRequest

_FIXED_MTIME = 946_684_800  # any fixed value works, but tar warns about 0
_MAX_DIFFLIB_LINES = 5000  # difflib takes quadratic time

# USER comes last, since BuildKit runs nothing after it in an image that has no /etc/group.
_DOCKERFILE = """\
FROM {base}
RUN rm -rf /workspace
ADD workspace.tar /
WORKDIR /workspace
USER 0
"""
_INSTRUCTION = """\
{question}

---

Make this change to {repository} in /workspace. It holds only the existing files that the change
concerns. Your work is scored by its likeness to the change that was merged, so leave no other
files there.
"""


def generate_package_files(
    repository: str, request: PullRequest, changes: ChangeSet, base: str
) -> dict[str, bytes]:
    before = changes.get_files_before()
    after = changes.get_files_after()
    metadata = {"source": "swebenchv2", "repository": repository, "pull_request": request.number}
    settings = {
        "version": "1.0",
        "metadata": {key: value for key, value in metadata.items() if value is not None},
        "environment": {"workdir": "/workspace"},
    }
    question = request.question.replace("\r\n", "\n").strip()
    scripts = resources.files(__package__)
    patch_lines = [line for change in changes.files for line in _generate_patch(change)]
    return {
        "task.toml": tomlkit.dumps(settings).encode(),
        "instruction.md": _INSTRUCTION.format(question=question, repository=repository).encode(),
        "environment/Dockerfile": _DOCKERFILE.format(base=base).encode(),
        "environment/workspace.tar": _build_tar({"workspace": before}),
        "solution/solve.sh": (scripts / "solve.sh").read_bytes(),
        "solution/merged.tar": _build_tar({"workspace": after}),
        "solution/gold.patch": b"".join(patch_lines),
        "tests/test.sh": (scripts / "test.sh").read_bytes(),
        "tests/score.awk": (scripts / "score.awk").read_bytes(),
        "tests/change.tar": _build_tar({"before": before, "after": after}),
    }


def _build_tar(trees: Mapping[str, Mapping[str, bytes]]) -> bytes:
    members = {
        f"{root}/{path}": data for root, tree in trees.items() for path, data in tree.items()
    }
    buffer = io.BytesIO()
    parents = set(trees).union(*map(list_parent_directories, members))
    with tarfile.open(fileobj=buffer, mode="w", format=tarfile.GNU_FORMAT, encoding="utf-8") as tar:
        for name in sorted(parents.union(members)):
            member = tarfile.TarInfo(name)
            data = members.get(name, b"")
            member.size = len(data)
            member.mtime = _FIXED_MTIME
            if name in parents:
                member.type = tarfile.DIRTYPE
                member.mode = 0o755
            tar.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def _generate_patch(change: FileChange) -> Iterator[bytes]:
    """Yield a unified diff. It is for human readers, and shows the audit which lines are new."""
    old_lines = io.BytesIO(change.before or b"").readlines()
    new_lines = io.BytesIO(change.after or b"").readlines()
    if old_lines == new_lines:
        return
    old_name = b"/dev/null" if change.before is None else b"a/" + change.old_path.encode()
    new_name = b"/dev/null" if change.after is None else b"b/" + change.path.encode()
    yield b"--- %s\t\n+++ %s\t\n" % (old_name, new_name)
    if len(old_lines) + len(new_lines) <= _MAX_DIFFLIB_LINES:
        lines = list(difflib.diff_bytes(difflib.unified_diff, old_lines, new_lines))[2:]
    else:
        old_range = b"%d,%d" % (bool(old_lines), len(old_lines))
        new_range = b"%d,%d" % (bool(new_lines), len(new_lines))
        lines = [
            b"@@ -%s +%s @@\n" % (old_range, new_range),
            *(b"-" + line for line in old_lines),
            *(b"+" + line for line in new_lines),
        ]
    for line in lines:
        yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
