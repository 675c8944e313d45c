"""Build an agent's view from its task's image and the files that the package adds."""

import tarfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from forgestore.base.encoding import to_text
from forgestore.errors import ForgestoreError
from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.overlay import LayerTree
from forgestore.fs.protocol import FileSystem
from forgestore.fs.tar.splitter import BLOCK_SIZE
from forgestore.image import archive_files
from forgestore.image.byte_range import ByteRange
from forgestore.image.open_image import OpenImage
from forgestore.leaks.audit.agent_view import AgentView
from forgestore.leaks.target import FileSystemTarget
from forgestore.leaks.task_spec import BuildContext, TaskSpec

_CONTEXT_PATH = "/environment"
_TAR_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.zst")


@dataclass
class AgentViewBuilder:
    """Builds the agent views of one file system. Tasks that add no files to it share a view.

    `workdir` is None if tasks cannot override it, because the target is a directory and is itself
    the workdir.
    """

    files: FileSystem
    root: str
    workdir: str | None
    temp_directory: Path
    environment: Sequence[str] = ()
    build_history: Sequence[str] = ()
    _views: dict[object, AgentView] = field(default_factory=dict)

    @classmethod
    def from_image(cls, image: OpenImage | None, temp_directory: Path) -> AgentViewBuilder:
        if image is None:
            return cls(LayeredFileSystem([]), "/", "/", temp_directory)
        config = image.config
        return cls(
            image.file_system,
            "/",
            config.workdir,
            temp_directory,
            config.environment,
            config.commands,
        )

    @classmethod
    def from_target(cls, target: FileSystemTarget, temp_directory: Path) -> AgentViewBuilder:
        return cls(target.files, target.root, target.workdir, temp_directory, target.environment)

    def get_view(self, spec: TaskSpec, *, is_built: bool = True) -> AgentView:
        """Return the view of the task's agent.

        For an unbuilt task, it has the base image and the build context, with each tar extracted.
        """
        workdir = spec.resolve_workdir(self.root, self.workdir)
        files = self.files
        context = spec.context
        adds_context = bool(context and (context.is_uploaded or not is_built) and self.workdir)
        cache_key = workdir, spec.environment, is_built, adds_context and spec.task_id
        if cache_key not in self._views:
            source_roots = list[str]()
            upload_layer_index = None
            if context and adds_context and isinstance(files, LayeredFileSystem):
                directory = _CONTEXT_PATH
                if context.is_uploaded:
                    directory = files.resolve_path(workdir) or workdir
                    upload_layer_index = len(files.layers)
                layers = self._build_context_layers(context, directory)
                source_roots = [directory, *(layer.base_directory for layer in layers[1:])]
                files = LayeredFileSystem([*files.layers, *layers])
            environment = [*self.environment, *spec.environment]
            self._views[cache_key] = AgentView(
                files,
                self.root,
                workdir,
                environment,
                self.build_history,
                is_built,
                upload_layer_index,
                source_roots,
            )
        return self._views[cache_key]

    def _build_context_layers(self, context: BuildContext, directory: str) -> list[LayerTree]:
        chunks = _encode_context_tar(context)
        byte_range = ByteRange.from_chunks("environment/", chunks, self.temp_directory)
        context_layer = LayerTree(byte_range.open(), is_standalone=True, base_directory=directory)
        layers = [context_layer]
        if context.is_uploaded:
            return layers
        for member in context_layer.members:
            if member.name.endswith(_TAR_SUFFIXES):
                subrange = byte_range.get_subrange(member.name, member.data_offset, member.size)
                with suppress(ForgestoreError, ValueError):  # on failure, scan it as a file
                    tar = archive_files.get_uncompressed_tar(subrange, self.temp_directory)
                    layers.append(
                        LayerTree(tar.open(), is_standalone=True, base_directory=member.path)
                    )
                    member.size = 0  # avoids scanning it twice
        return layers


def _encode_context_tar(context: BuildContext) -> Iterator[bytes | memoryview]:
    for entry in context.entries:
        info = tarfile.TarInfo(to_text(entry.path.partition(b"/")[2]))
        info.size = entry.size
        yield info.tobuf(tarfile.PAX_FORMAT, "utf-8")
        yield from context.read_entry(entry)
        yield bytes(-entry.size % BLOCK_SIZE)
    yield bytes(2 * BLOCK_SIZE)
