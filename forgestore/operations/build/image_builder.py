"""Build or pull a requested image in the engine, and export it as an archive."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from forgestore.errors import ForgestoreError
from forgestore.fs import atomic
from forgestore.image.archive import ArchivedImage
from forgestore.image.engine import builder, cleanup
from forgestore.image.names import collect_aliases
from forgestore.image.source import ENGINE_PREFIX, open_source
from forgestore.operations.build.plan import ImageRequest
from forgestore.operations.jobs.image_lease import ImageLease
from forgestore.operations.workspace import Workspace
from forgestore.task import dockerfile
from forgestore.task.tree import TaskTree


@dataclass
class ImageBuilder:
    network: str | None
    use_cache: bool
    lease: ImageLease = field(default_factory=ImageLease)

    def build_image(
        self,
        workspace: Workspace,
        request: ImageRequest,
        tree: TaskTree,
        package_directory: Path,
        temp_directory: Path,
        log: IO[bytes],
    ) -> ArchivedImage:
        """Build or pull the requested image, and export it to `temp_directory`.

        `package_directory` contains the task's files. A built or pulled image is then removed from
        the engine.
        """
        platform = request.slot.read_platform(tree)
        if request.reference:
            return self._pull_image(
                request.reference, platform, request.timeout, temp_directory, log
            )
        engine = self.lease.engine
        tag = cleanup.make_temp_tag()
        base_tags = self.lease.acquire_images(workspace, filter(None, request.bases.values()))
        for name, image_id in request.bases.items():
            if not image_id and name != "scratch":
                self._check_image_available(name)
        dockerfile_path = request.slot.find_dockerfile(tree)
        context = request.slot.resolve_context(tree)
        assert dockerfile_path is not None and context is not None
        tags_by_name = {
            name: base_tags[image_id] for name, image_id in request.bases.items() if image_id
        }
        # Write it outside the build context, which must not be modified.
        rebased_path = atomic.make_temp_path(temp_directory) / "Dockerfile"
        rebased_path.parent.mkdir()
        dockerfile_text = dockerfile.replace_images(
            tree.read_file(dockerfile_path) or b"", request.arguments, tags_by_name
        )
        rebased_path.write_bytes(
            dockerfile.remove_frontend_directive(dockerfile_text)
            if self.network == "none"
            else dockerfile_text
        )
        if (ignore_patterns := tree.read_file(dockerfile_path + b".dockerignore")) is not None:
            Path(f"{rebased_path}.dockerignore").write_bytes(ignore_patterns)
        build_spec = builder.DockerBuildSpec(
            package_directory / os.fsdecode(context),
            rebased_path,
            request.arguments,
            request.slot.get_build_target(),
            platform,
            request.timeout,
        )
        try:
            builder.build_image(
                engine, build_spec, tag, log, network=self.network, use_cache=self.use_cache
            )
            built_image = _export_image(tag, temp_directory)
        finally:
            cleanup.remove_tag(engine, tag)
            cleanup.remove_intermediate_images(engine, tag)
        built_image.aliases.clear()
        return built_image

    def _pull_image(
        self, name: str, platform: str, timeout: float, temp_directory: Path, log: IO[bytes]
    ) -> ArchivedImage:
        if self._check_image_available(name):
            return _export_image(name, temp_directory)
        builder.pull_image(name, platform, log, timeout)
        try:
            return _export_image(name, temp_directory)
        finally:
            cleanup.remove_tag(self.lease.engine, name)

    def _check_image_available(self, name: str) -> bool:
        """Return whether the engine has the image `name`.

        Raise an error if it does not, and there is no network to pull it.
        """
        exists = self.lease.engine.inspect_image(name) is not None
        if not exists and self.network == "none":
            message = f"neither the store nor the engine has {name}, and there is no network"
            raise ForgestoreError(message, "store it with `forgestore image add`")
        return exists


def _export_image(name: str, temp_directory: Path) -> ArchivedImage:
    archive = open_source(ENGINE_PREFIX + name, temp_directory)
    image = archive.images[min(archive.primary_ids)]
    # Do not store the image's other tags.
    image.aliases.intersection_update(collect_aliases([name]))
    return image
