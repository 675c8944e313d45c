"""Read the refs of a checkout from loose files, `packed-refs` or reftables.

dulwich rejects all of `packed-refs` if one name is invalid, and misreads `ref:` without a space.
"""

import re
from binascii import unhexlify

from dulwich.refs import Ref, check_ref_format

from forgestore.base.encoding import to_bytes, to_text
from forgestore.fs.protocol import FileSystem, is_directory, read_file, walk_paths
from forgestore.git import reftable
from forgestore.git.discovery import RepositoryPaths
from forgestore.git.objects import ObjectFormat

_MAX_SYMREF_DEPTH = 5  # the same limit as git's
_PACKED_REF_LINE = re.compile(rb"([0-9a-fA-F]+) (\S+)\r?|[#^].*|")


class GitRefs:
    """The refs of a checkout. `values` maps each name to its content in loose ref format."""

    def __init__(
        self,
        file_system: FileSystem,
        paths: RepositoryPaths,
        object_format: ObjectFormat,
        *,
        uses_reftables: bool,
    ) -> None:
        self._file_system = file_system
        self._id_pattern = re.compile(rb"([0-9a-fA-F]{%d})(?:\s|$)" % (2 * object_format.id_size))
        self.values: dict[bytes, bytes] = {}
        directories = dict.fromkeys([paths.common_directory, paths.git_directory])
        if uses_reftables:
            for directory in directories:
                self._read_reftables(f"{directory}/reftable", object_format)
        else:
            self._read_packed_refs(f"{paths.common_directory}/packed-refs")
            for directory in directories:
                self._read_loose_refs(f"{directory}/refs")
            self.values[b"HEAD"] = self._read_loose_ref(f"{paths.git_directory}/HEAD")

    def resolve_ref(self, name: bytes) -> tuple[bytes, bytes | None]:
        """Follow symbolic refs, and return the final name and its id (None if unborn or broken).

        As in git, a cycle makes a ref broken and does not affect other refs.
        """
        for _ in range(_MAX_SYMREF_DEPTH + 1):
            value = self.values.get(name, b"")
            if not value.startswith(b"ref:"):
                match = self._id_pattern.match(value)
                return name, unhexlify(match[1]) if match else None
            name = value[4:].strip()
        return name, None

    def resolve_refs(self, prefix: bytes = b"") -> dict[bytes, bytes]:
        names = sorted(name for name in self.values if name.startswith(prefix))
        return {name: object_id for name in names if (object_id := self.resolve_ref(name)[1])}

    def _read_packed_refs(self, path: str) -> None:
        for line in (read_file(self._file_system, path) or b"").split(b"\n"):
            match = _PACKED_REF_LINE.fullmatch(line)
            if match is None:
                raise ValueError(f"{path} has a line that is not a valid ref")
            if match[1]:
                self.values[match[2]] = match[1]

    def _read_loose_refs(self, directory: str) -> None:
        root = self._file_system.resolve_path(directory)
        for path in walk_paths(self._file_system, root) if root else ():
            name = to_bytes("refs" + path.removeprefix(root or ""))
            # Git ignores lock files and editor backups. An empty file is a broken ref.
            if check_ref_format(Ref(name)):
                value = self._read_loose_ref(path)
                if value or not is_directory(self._file_system, path):
                    self.values[name] = value

    def _read_loose_ref(self, path: str) -> bytes:
        file_stat = self._file_system.stat(path)
        # A legacy symlink ref.
        if file_stat and file_stat.target and file_stat.target.startswith("refs/"):
            return reftable.SYMREF_PREFIX + to_bytes(file_stat.target)
        return read_file(self._file_system, path) or b""

    def _read_reftables(self, directory: str, object_format: ObjectFormat) -> None:
        table_list = read_file(self._file_system, f"{directory}/tables.list") or b""
        for name in to_text(table_list).split():
            table = read_file(self._file_system, f"{directory}/{name}")
            if not table:
                raise ValueError(f"the reftable {directory}/{name} is missing")
            for ref, value in reftable.iter_ref_records(table, object_format):
                if value is None:
                    self.values.pop(ref, None)
                else:
                    self.values[ref] = value
