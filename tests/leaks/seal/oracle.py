"""Check a sealed case against its `case.json`. Objects are read only with real git and zlib."""

import hashlib
import json
import os
import re
import zlib
from contextlib import suppress

from tests.leaks.seal.repository_builder import FSCK_COMMAND, STATE_COMMANDS, run_git, run_git_raw

_STREAM_START = re.compile(rb"\x78[\x01\x5e\x9c\xda]|\x1f\x8b\x08")


def get_seal_mode(directory):
    """Return `squash` if the solution is in HEAD or an ancestor, or else `history`.

    This is the only information about a case that the sealer is given.
    """
    return {"keep": "history", "drop": "squash"}[_read_case(directory)["history"]]


def find_leaks(directory):
    """Return each location that still contains the solution or the id of a later object."""
    case = _read_case(directory)
    search_patterns = [
        (marker_type, marker.encode()) for marker_type, marker in case["markers"].items()
    ]
    search_patterns += [
        ("id", search_pattern)
        for oid in case["future_ids"]
        for search_pattern in (oid.encode(), bytes.fromhex(oid))
    ]
    leaks = {
        f"{marker_type} in {location}"
        for location, data in _iter_readable_data(directory)
        for marker_type, search_pattern in search_patterns
        if search_pattern in data
    }
    return sorted(leaks)


def find_regressions(directory):
    """Return a description of each difference between the checkout and its original state."""
    case = _read_case(directory)
    state_checks = [
        ("repo", command, case[state_key])
        for state_key, command in STATE_COMMANDS.items()
        if case[state_key] is not None
    ]
    regressions = []
    all_checks = [*state_checks, ("repo", FSCK_COMMAND, ""), *case["probes"]]
    for repo_path, command, expected in all_checks:
        actual = run_git(directory / repo_path, command, check=False)
        if actual != expected:
            regressions.append(
                f"`git {command}` in {repo_path}: {expected[:70]!r} became {actual[:70]!r}"
            )
    changed_names = {
        name
        for name, _ in describe_work_tree(directory / "repo").items() ^ case["worktree"].items()
    }
    regressions += [f"work tree: {name} changed" for name in sorted(changed_names)]
    if "owner" in case:
        owner_uids = {path.lstat().st_uid for path in directory.glob("repo/**/*")}
        if owner_uids != {case["owner"]}:
            regressions.append(f"ownership: some files no longer belong to uid {case['owner']}")
    return regressions


def describe_work_tree(repo):
    """Return the type and content of every work tree entry, by path."""
    entries = {}
    for path in sorted(repo.rglob("*")):
        name = path.relative_to(repo)
        if ".git" in name.parts:
            continue
        if path.is_symlink():
            entries[str(name)] = f"link {os.readlink(path)}"
        elif path.is_file():
            file_type = "exec" if path.stat().st_mode & 0o100 else "file"
            entries[str(name)] = f"{file_type} {hashlib.sha256(path.read_bytes()).hexdigest()}"
    return entries


def _iter_readable_data(directory):
    """Yield a case's readable data: names, contents, compressed streams and git objects."""
    dump_command = ("cat-file", "--batch-all-objects", "--batch")
    yield "objects of repo", run_git_raw(directory / "repo", *dump_command, check=False)
    for path in sorted(directory.rglob("*")):
        name = str(path.relative_to(directory))
        yield f"the name {name}", os.fsencode(name.replace("/", ""))
        if path.is_symlink():
            yield name, os.fsencode(os.readlink(path))
        elif path.is_file() and name != "case.json":
            data = path.read_bytes()
            yield name, data
            for start in (match.start() for match in _STREAM_START.finditer(data)):
                with suppress(zlib.error):
                    stream = zlib.decompressobj(wbits=47).decompress(memoryview(data)[start:])
                    yield f"{name} (inflated)", stream
        elif (path / "HEAD").is_file() and (path / "objects").is_dir():
            yield f"objects of {name}", run_git_raw(path, "--git-dir=.", *dump_command, check=False)


def _read_case(directory):
    return json.loads((directory / "case.json").read_text())
