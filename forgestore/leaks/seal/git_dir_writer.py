"""Write a new `.git` to a staging directory and verify it there."""

import io
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from dulwich import object_format
from dulwich.objects import RawObjectID
from dulwich.pack import Pack
from dulwich.refs import Ref, check_ref_format

from forgestore.base.encoding import to_text
from forgestore.fs.local import LocalFileSystem
from forgestore.fs.protocol import FileSystem, Stat, join_path, walk_paths
from forgestore.git import index, lfs
from forgestore.git.discovery import DOT_GIT, RepositoryPaths
from forgestore.git.objects import ObjectFormat
from forgestore.git.repository import GitRepository
from forgestore.leaks.seal import pack_writer
from forgestore.leaks.seal.reachability import PeeledTag, RetainedState, SourceRepository

_REQUIRED_DIRECTORIES = ("hooks", "info", "objects/info", "objects/pack", "refs/heads", "refs/tags")
_SAMPLE_SIZE = 64


@dataclass(frozen=True)
class StagedGitDir:
    """A new `.git` in `staging_directory` that will replace the one at `path`.

    `file_stats` has the owner, mode and mtime for each relative path in it.
    """

    path: str
    staging_directory: Path
    file_stats: dict[str, Stat]

    def is_installed(self, files: FileSystem) -> bool:
        """Return whether the `.git` at `path` is already identical to the staged `.git`."""
        old_stat = files.stat(self.path)
        names = {path.removeprefix(f"{self.path}/") for path in walk_paths(files, self.path)}
        if old_stat is None or old_stat.kind != "folder" or names != self.file_stats.keys() - {""}:
            return False
        return all(self._has_identical_entry(files, name) for name in names)

    def _has_identical_entry(self, files: FileSystem, name: str) -> bool:
        old_stat = files.stat(f"{self.path}/{name}")
        new_stat = self.file_stats[name]
        if old_stat is None or (old_stat.kind, old_stat.size) != (new_stat.kind, new_stat.size):
            return False
        if old_stat.kind == "folder":
            return True
        old_file = files.open(f"{self.path}/{name}") or io.BytesIO()
        with old_file, (self.staging_directory / name).open("rb") as new_file:
            new_chunks = iter(lambda: new_file.read(1 << 20), b"")
            return all(old_file.read(1 << 20) == chunk for chunk in new_chunks)


def write_git_dir(
    source: SourceRepository,
    retained: RetainedState,
    config_files: dict[str, bytes],
    directory: Path,
) -> StagedGitDir:
    for name in _REQUIRED_DIRECTORIES:
        (directory / name).mkdir(parents=True)
    for name, data in (config_files | dict(_encode_reference_files(source, retained))).items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    locations = source.database.locations

    def is_retained(object_id: bytes) -> bool:
        return locations.get(object_id) in retained.locations

    for name, path in lfs.find_referenced_files(source, is_retained):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with (
            source.file_system.open(path) or io.BytesIO() as old_file,
            (directory / name).open("wb") as new_file,
        ):
            shutil.copyfileobj(old_file, new_file)
    if retained.locations:
        pack_directory = directory / "objects/pack"
        pack_path, object_ids = pack_writer.write_pack(
            source.database, retained.locations, pack_directory
        )
        if retained.is_partial:
            pack_path.with_suffix(".promisor").touch()
        sample_ids = object_ids[:: len(object_ids) // _SAMPLE_SIZE + 1]
        _verify_pack(pack_path, source.object_format, [retained.head or object_ids[0], *sample_ids])
    _verify_refs_and_index(directory, source.head[0], retained)
    file_stats = dict(_derive_file_stats(source, directory))
    return StagedGitDir(join_path(source.paths.path, DOT_GIT), directory, file_stats)


def _encode_reference_files(
    source: SourceRepository, retained: RetainedState
) -> Iterator[tuple[str, bytes]]:
    """Yield the path and content of HEAD, the refs, the index and `shallow`."""
    branch = source.head[0]
    head_line = (retained.head or b"").hex().encode() + b"\n"
    if branch and not (branch.startswith(b"refs/") and check_ref_format(Ref(branch))):
        raise ValueError(f"HEAD points to {to_text(branch)!r}, which is not a valid branch name")
    yield "HEAD", b"ref: %s\n" % branch if branch else head_line
    if branch and retained.head:
        yield to_text(branch), head_line
    # Also pack the branch, so that it always exists while a `.git` is replaced file by file.
    refs = {branch: PeeledTag([], retained.head)} if branch and retained.head else {}
    refs |= retained.tags
    lines = [b"# pack-refs with: peeled fully-peeled sorted \n"]
    for name, tag in sorted(refs.items()):
        peeled_line = b"^%s\n" % tag.commit.hex().encode() if tag.objects else b""
        lines.append(b"%s %s\n%s" % (tag.id.hex().encode(), name, peeled_line))
    yield "packed-refs", b"".join(lines)
    if retained.index is not None:
        yield "index", index.encode_git_index(retained.index, source.object_format)
    if retained.shallow:
        shallow_lines = (f"{object_id.hex()}\n" for object_id in sorted(retained.shallow))
        yield "shallow", "".join(shallow_lines).encode()


def _verify_refs_and_index(directory: Path, branch: bytes | None, retained: RetainedState) -> None:
    paths = RepositoryPaths(str(directory), str(directory), f"{directory}/objects")
    repository = GitRepository(LocalFileSystem(), paths)
    repository.check_format()
    tags = {name: tag.id for name, tag in retained.tags.items()}
    if (
        repository.head != (branch, retained.head)
        or repository.index != retained.index
        or not tags.items() <= repository.refs.resolve_refs().items()
    ):
        raise ValueError("the refs or the index of the sealed `.git` differ from those written")


def _verify_pack(path: Path, pack_format: ObjectFormat, sample_ids: list[bytes]) -> None:
    """Read the objects in `sample_ids` with dulwich, resolving deltas, and verify their ids."""
    dulwich_format = object_format.get_object_format(pack_format.name)
    with Pack(str(path.with_suffix("")), object_format=dulwich_format) as pack:
        pack.check_length_and_checksum()
        for object_id in sample_ids:
            if pack_format.compute_id(*pack.get_raw(RawObjectID(object_id))) != object_id:
                raise ValueError(f"the content of object {object_id.hex()} does not match its id")


def _derive_file_stats(source: SourceRepository, directory: Path) -> Iterator[tuple[str, Stat]]:
    """Yield each relative path in `directory` with the owner, mode and mtime to assign to it.

    The owner and mode are those of the same path in the old `.git`, or else of its directory, HEAD
    or a pack. The mtime is always that of the old index: with a later mtime, git would trust stat
    data that may be stale.
    """
    files = source.file_system
    paths = source.paths
    mtime_paths = (f"{paths.git_directory}/{name}" for name in ("index", "HEAD", "."))
    mtime = next(filter(None, map(files.stat, mtime_paths))).mtime
    first_pack_paths = [pack.path for pack in source.database.packs[:1]]
    for path in [directory, *sorted(directory.rglob("*"))]:
        name = "" if path == directory else str(path.relative_to(directory))
        file_kind = "folder" if path.is_dir() else "file"
        file_size = path.stat().st_size if file_kind == "file" else 0
        template_paths = [f"{paths.git_directory}/{name}", f"{paths.common_directory}/{name}"]
        template_paths += first_pack_paths if name.startswith("objects/") else []
        template_paths += (
            paths.git_directory,
            f"{paths.git_directory}/HEAD",
            f"{paths.common_directory}/config",
        )
        old_stats = filter(None, map(files.stat, template_paths))
        matching_stats = (file_stat for file_stat in old_stats if file_stat.kind == file_kind)
        template_stat = next(matching_stats, Stat("file", 0o644, 0, 0, 0))
        yield name, template_stat._replace(mtime=mtime, size=file_size)
