"""Open a TARGET: a directory, a tar, an image in an archive or engine, or a running container."""

import os
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from forgestore.base.encoding import to_bytes
from forgestore.errors import NotFoundError
from forgestore.fs import atomic
from forgestore.fs.local import LocalFileSystem
from forgestore.fs.protocol import FileSystem, is_within, read_file
from forgestore.git import discovery
from forgestore.git.repository import GitRepository, translate_git_errors

if TYPE_CHECKING:
    from forgestore.fs.layered import LayeredFileSystem
    from forgestore.image.archive import ImageArchive
    from forgestore.image.byte_range import ByteRange
    from forgestore.image.engine import DockerEngine

CONTAINER_PREFIX = "container:"
ENGINE_PREFIX = "docker:"
_MAX_MANIFEST_BYTES = 16 << 20


@dataclass
class FileSystemTarget:
    """Any TARGET other than an image. Only a container has its own `workdir`.

    `enclosing_checkout` is set if a directory is only part of a checkout, so that its history is
    outside the target.
    """

    files: FileSystem
    root: str = "/"
    workdir: str | None = None
    environment: Sequence[str] = ()
    enclosing_checkout: str | None = None


@dataclass
class TarTarget(FileSystemTarget):
    files: LayeredFileSystem


@dataclass(kw_only=True)
class ContainerTarget(FileSystemTarget):
    files: LayeredFileSystem = field(kw_only=False)
    engine: DockerEngine
    id: str


@contextmanager
def open_target(name: str, temp_directory: Path) -> Iterator[FileSystemTarget | ImageArchive]:
    if is_directory_target(name):
        root = os.path.realpath(name)
        enclosing_checkout = _find_enclosing_checkout(root)
        yield FileSystemTarget(LocalFileSystem(), root, enclosing_checkout=enclosing_checkout)
    elif name.startswith(CONTAINER_PREFIX):
        from forgestore.image.engine import DockerEngine

        with closing(DockerEngine()) as engine:
            yield _open_container(engine, name, temp_directory)
    elif not (name.startswith(ENGINE_PREFIX) or os.path.exists(name)):
        hint = "specify a directory, a tar, an image archive, docker:NAME or container:NAME"
        raise NotFoundError(f"{name} does not exist", hint)
    else:
        yield _open_tar_or_image(name, temp_directory)


def is_directory_target(name: str) -> bool:
    if name.startswith((CONTAINER_PREFIX, ENGINE_PREFIX)):
        return False
    return os.path.isdir(name) and not _is_image(LocalFileSystem(), os.path.abspath(name))


def _find_enclosing_checkout(root: str) -> str | None:
    files = LocalFileSystem()
    for work_tree in map(str, [Path(root), *Path(root).parents]):
        with suppress(OSError, ValueError), translate_git_errors():
            if paths := discovery.locate_checkout(files, work_tree, discovery.DOT_GIT):
                prefix = to_bytes(os.path.relpath(root, work_tree) + "/")
                entries = GitRepository(files, paths).index or () if work_tree != root else ()
                is_tracked = any(entry.path.startswith(prefix) for entry in entries)
                return work_tree if is_tracked or is_within(root, paths.git_directory) else None
    return None


def _open_container(engine: DockerEngine, name: str, temp_directory: Path) -> ContainerTarget:
    from forgestore.image.byte_range import ByteRange

    container = engine.inspect_container(name.removeprefix(CONTAINER_PREFIX))
    tar_path = atomic.make_temp_path(temp_directory)
    engine.copy_from_container(container.id, tar_path)
    files = _read_tar(ByteRange.from_paths(name, [str(tar_path)]))
    return ContainerTarget(
        files, "/", container.workdir, container.environment, engine=engine, id=container.id
    )


def _open_tar_or_image(name: str, temp_directory: Path) -> TarTarget | ImageArchive:
    from forgestore.image import archive_files
    from forgestore.image.archive import ImageArchive
    from forgestore.image.source import open_source

    if name.startswith(ENGINE_PREFIX) or os.path.isdir(name):
        return open_source(name, temp_directory)
    archive_range = archive_files.locate_archive_parts(name)
    tar_range = archive_files.get_uncompressed_tar(archive_range, temp_directory)
    files = _read_tar(tar_range)
    if _is_image(files, ""):
        return ImageArchive(archive_files.TarFiles(tar_range, temp_directory), None)
    return TarTarget(files)


def _read_tar(byte_range: ByteRange) -> LayeredFileSystem:
    from forgestore.fs.layered import LayeredFileSystem
    from forgestore.fs.overlay import LayerTree
    from forgestore.image.archive_files import make_truncation_error

    try:
        return LayeredFileSystem([LayerTree(byte_range.open(), is_standalone=True)])
    except ValueError as error:
        raise make_truncation_error(byte_range.name, error) from None


def _is_image(files: FileSystem, root: str) -> bool:
    """Return whether `root` is an image layout. A `manifest.json` may be an unrelated file."""
    if files.stat(f"{root}/oci-layout") and files.stat(f"{root}/index.json"):
        return True
    manifest_stat = files.stat(f"{root}/manifest.json")
    if manifest_stat is None or manifest_stat.size >= _MAX_MANIFEST_BYTES:
        return False
    text = read_file(files, f"{root}/manifest.json") or b""
    return text.lstrip().startswith(b"[") and b'"Config"' in text and b'"Layers"' in text
