"""A read-only git repository or checkout, whose config, refs and objects are loaded lazily."""

import re
import struct
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property

from dulwich.errors import ApplyDeltaError

from forgestore.base.encoding import to_text
from forgestore.fs.protocol import FileSystem, read_file
from forgestore.git import config, index, objects
from forgestore.git.discovery import RepositoryPaths
from forgestore.git.index import GitIndexEntry
from forgestore.git.object_database import ObjectDatabase
from forgestore.git.object_files import resolve_alternates
from forgestore.git.objects import COMMIT, SHA1, SHA256, ObjectFormat
from forgestore.git.refs import GitRefs

_BRANCH_PREFIX = "refs/heads/"
_is_remote_url_key = re.compile(r"remote\..+\.url").fullmatch
_SUPPORTED_EXTENSIONS: dict[str, tuple[str, ...] | None] = {
    "objectformat": ("sha1", "sha256"),
    "refstorage": ("files", "reftable"),
    **dict.fromkeys(["noop", "noop-v1", "partialclone", "preciousobjects", "worktreeconfig"]),
    **dict.fromkeys(["compatobjectformat", "relativeworktrees", "submodulepathconfig"]),
}


@contextmanager
def translate_git_errors() -> Iterator[None]:
    """Convert every exception caused by malformed repository data to ValueError."""
    try:
        yield
    except (ApplyDeltaError, zlib.error, struct.error, LookupError) as error:
        raise ValueError(f"the repository is corrupt ({type(error).__name__}: {error})") from error


class GitRepository:
    """A git repository or checkout, which must be accessed inside `translate_git_errors`."""

    def __init__(self, file_system: FileSystem, paths: RepositoryPaths) -> None:
        self.file_system = file_system
        self.paths = paths

    @cached_property
    def _local_settings(self) -> config.GitSettings:
        """The config without includes, which is git's only source for the repository format."""
        path = f"{self.paths.common_directory}/config"
        return dict(config.read_config_entries(self.file_system, path))

    @cached_property
    def settings(self) -> config.GitSettings:
        paths = self.paths
        branch = to_text(self.refs.resolve_ref(b"HEAD")[0])
        is_on_branch = branch.startswith(_BRANCH_PREFIX)
        remote_urls = [url for key, url in self._local_settings.items() if _is_remote_url_key(key)]
        include_context = {
            "gitdir": [paths.git_directory],
            "worktree": [paths.work_tree] if paths.work_tree else [],
            "onbranch": [branch.removeprefix(_BRANCH_PREFIX)] if is_on_branch else [],
            "hasconfig:remote.*.url": remote_urls,
        }
        path = f"{paths.common_directory}/config"
        settings = config.load_git_config(self.file_system, path, include_context)
        # These keys apply only to the main work tree.
        if paths.git_directory != paths.common_directory:
            settings.pop("core.bare", None)
            settings.pop("core.worktree", None)
        if config.is_true(self._local_settings.get("extensions.worktreeconfig", "")):
            work_tree_config = f"{paths.git_directory}/config.worktree"
            settings |= config.load_git_config(self.file_system, work_tree_config, include_context)
        return settings

    def get_boolean_setting(self, key: str, default: bool = False) -> bool:
        return config.is_true(self.settings[key]) if key in self.settings else default

    def check_format(self) -> None:
        """Raise ValueError if the format version or a required extension is unsupported."""
        version = self._local_settings.get("core.repositoryformatversion", "0")
        if version not in ("0", "1"):
            raise ValueError(f"unsupported repository format version {version}, expected 0 or 1")
        for key, value in self._local_settings.items():
            section, _, name = key.partition(".")
            if section == "extensions" and version == "1":
                supported_values = _SUPPORTED_EXTENSIONS.get(name, ())
                if supported_values is not None and value not in supported_values:
                    raise ValueError(f"unsupported repository extension {key} = {value}")

    @cached_property
    def object_format(self) -> ObjectFormat:
        return SHA256 if self._local_settings.get("extensions.objectformat") == "sha256" else SHA1

    @cached_property
    def object_directories(self) -> list[str]:
        return resolve_alternates(self.file_system, self.paths.objects_directory)

    @cached_property
    def database(self) -> ObjectDatabase:
        return ObjectDatabase(self.file_system, self.object_directories, self.object_format)

    @cached_property
    def refs(self) -> GitRefs:
        uses_reftables = self._local_settings.get("extensions.refstorage") == "reftable"
        return GitRefs(
            self.file_system, self.paths, self.object_format, uses_reftables=uses_reftables
        )

    @cached_property
    def head(self) -> tuple[bytes | None, bytes | None]:
        """HEAD's branch (None if detached) and its commit id (None if unborn)."""
        name, object_id = self.refs.resolve_ref(b"HEAD")
        if object_id is None and (name == b"HEAD" or name in self.refs.values):
            raise ValueError(f"{to_text(name)} is missing, or does not point to a commit")
        return None if name == b"HEAD" else name, object_id

    def read_head_tree_id(self) -> bytes | None:
        commit = self.head[1]
        if not commit:
            return None
        return objects.parse_commit_links(self.database.read_object(commit, COMMIT))[0]

    @cached_property
    def index(self) -> list[GitIndexEntry] | None:
        def read_shared_index(object_id: bytes) -> bytes:
            name = f"sharedindex.{object_id.hex()}"
            if data := read_file(self.file_system, f"{self.paths.git_directory}/{name}"):
                return data
            raise ValueError(f"{name} is missing")

        data = read_file(self.file_system, f"{self.paths.git_directory}/index")
        if data is None:
            return None
        return index.decode_git_index(data, self.object_format, read_shared_index)

    @cached_property
    def shallow_commits(self) -> set[bytes]:
        try:
            return set(map(bytes.fromhex, to_text(self.read_common_file("shallow") or b"").split()))
        except ValueError:
            raise ValueError("the file `shallow` has a line that is not an object id") from None

    @cached_property
    def is_partial(self) -> bool:
        """Whether this is a partial clone, in which a promisor remote supplies missing objects."""
        promisor_keys = [key for key in self.settings if key.endswith(".promisor")]
        # After `git remote remove`, or with alternates, only `.promisor` files show this.
        pack_names = (
            name
            for directory in self.object_directories
            for name in self.file_system.list_directory(f"{directory}/pack")
        )
        return (
            "extensions.partialclone" in self._local_settings
            or any(map(self.get_boolean_setting, promisor_keys))
            or any(name.endswith(".promisor") for name in pack_names)
        )

    def read_common_file(self, name: str) -> bytes | None:
        return read_file(self.file_system, f"{self.paths.common_directory}/{name}")
