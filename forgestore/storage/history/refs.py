"""The store's git refs, all in `packed-refs` so that one rename updates them atomically."""

import io
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from dulwich.refs import read_packed_refs_with_peeled

from forgestore.base.digest import sha256
from forgestore.base.encoding import to_bytes, to_text
from forgestore.errors import ConflictError, make_corruption_error
from forgestore.fs import atomic
from forgestore.git.pack_stream import translate_parse_errors

MAIN_REF = "refs/heads/main"

_HEADER = b"# pack-refs with:"
_CHECKSUM_TRAIT = re.compile(rb" sha256=(\S*)")  # git ignores unknown traits
_OBJECT_ID = re.compile(rb"[0-9a-f]{40}\n?")
_LOCK_TIMEOUT_SECONDS = 3.0
"""The age after which `packed-refs.lock` is stale. Git holds that lock for milliseconds."""


class HistoryRefStore:
    def __init__(self, git_directory: Path) -> None:
        self._git_directory = git_directory
        self._packed_refs_path = git_directory / "packed-refs"

    def create_file(self) -> None:
        atomic.create_file(self._packed_refs_path, _format_packed_refs({}))

    def read_refs(self) -> dict[str, str]:
        loose_refs = self._read_loose_refs()  # read first: git packs a ref before deleting its file
        packed_refs, has_checksum = self._read_packed_refs()
        refs = packed_refs | loose_refs
        # Git drops the checksum when it rewrites the file, and a store without `main` looks empty.
        may_be_missing_main = not has_checksum and MAIN_REF not in refs
        if may_be_missing_main and (refs or any(self._git_directory.glob("objects/pack/*.idx"))):
            raise make_corruption_error(str(self._packed_refs_path), f"is missing {MAIN_REF}")
        return refs

    def update_refs(self, changes: Mapping[str, tuple[str | None, str | None]]) -> None:
        """Apply (old id, new id) `changes` as one atomic compare-and-swap.

        An id of None means that the ref does not exist.
        """
        while shadowing_refs := self._read_loose_refs().keys() & changes.keys():
            self._rewrite_packed_refs({})  # pack git's loose refs, which would shadow the change
            for name in shadowing_refs:
                path = self._git_directory / name
                atomic.remove_files(path.parent, [path.name])
        self._rewrite_packed_refs(changes)

    def _rewrite_packed_refs(self, changes: Mapping[str, tuple[str | None, str | None]]) -> None:
        with self._acquire_git_lock():
            refs: dict[str, str | None] = {**self.read_refs()}
            for name, (old_id, new_id) in changes.items():
                if refs.get(name) != old_id:
                    raise ConflictError(f"{name} was updated concurrently", "run the command again")
                refs[name] = new_id
            data = _format_packed_refs({name: target for name, target in refs.items() if target})
            atomic.write_file(self._packed_refs_path, [data])

    @contextmanager
    def _acquire_git_lock(self) -> Iterator[None]:
        """Hold `packed-refs.lock` to exclude git, which ignores forgestore's own locks."""
        lock_path = self._git_directory / "packed-refs.lock"
        deadline = time.monotonic() + _LOCK_TIMEOUT_SECONDS
        while True:
            with suppress(FileExistsError):
                lock_path.touch(exist_ok=False)
                break
            with suppress(FileNotFoundError):
                age_seconds = time.time() - lock_path.stat().st_mtime
                if age_seconds > _LOCK_TIMEOUT_SECONDS or time.monotonic() > deadline:
                    break
            time.sleep(0.01)
        try:
            yield
        finally:
            with suppress(OSError):
                lock_path.unlink()

    def _read_packed_refs(self) -> tuple[dict[str, str], bool]:
        """Return the packed refs, and whether the file had a checksum."""
        with translate_parse_errors(str(self._packed_refs_path), "the list of refs"):
            header, newline, body = self._packed_refs_path.read_bytes().partition(b"\n")
            if not (header.startswith(_HEADER) and (newline + body).endswith(b"\n")):
                raise ValueError("the file is truncated, or its header is corrupt")
            checksum_match = _CHECKSUM_TRAIT.search(header)
            if checksum_match and checksum_match[1] != sha256(body).hex().encode():
                raise ValueError("the file does not match its checksum")
            rows = read_packed_refs_with_peeled(io.BytesIO(body))
            refs = {to_text(name): target.decode() for target, name, _ in rows}
            return refs, checksum_match is not None

    def _read_loose_refs(self) -> dict[str, str]:
        refs = {}
        for directory, _, names in os.walk(self._git_directory / "refs"):
            for path in (Path(directory, name) for name in names if not name.endswith(".lock")):
                with suppress(FileNotFoundError):
                    target = path.read_bytes()
                    if _OBJECT_ID.fullmatch(target):
                        refs[str(path.relative_to(self._git_directory))] = target[:40].decode()
                    elif not target.startswith(b"ref: "):
                        raise make_corruption_error(str(path), "is not a git ref")
        return refs


def _format_packed_refs(refs: Mapping[str, str]) -> bytes:
    names = sorted(refs, key=to_bytes)
    body = b"".join(b"%s %s\n" % (refs[name].encode(), to_bytes(name)) for name in names)
    return b"%s sorted sha256=%s \n%s" % (_HEADER, sha256(body).hex().encode(), body)
