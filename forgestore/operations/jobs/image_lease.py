"""Keep stored images in the engine while a job needs them, and remove them afterwards."""

from collections.abc import Iterable
from functools import cached_property

from forgestore.image import archive_writer
from forgestore.image.engine import DockerEngine, cleanup
from forgestore.image.record import ImageRecord
from forgestore.operations.images import export
from forgestore.operations.workspace import Workspace


class ImageLease:
    """The temporary engine tags of the images that a job is using."""

    def __init__(self) -> None:
        self._tags: dict[str, str] = {}

    @cached_property
    def engine(self) -> DockerEngine:
        engine = DockerEngine()
        cleanup.remove_orphaned_resources(engine)
        return engine

    def acquire_images(self, workspace: Workspace, image_ids: Iterable[str]) -> dict[str, str]:
        """Load images, and return their engine tags by id.

        Other images are released only afterwards, since they may share layers with these.
        """
        images = workspace.catalog.get_images(workspace.get_head(), image_ids)
        for image in images:
            if image.id not in self._tags:
                with cleanup.lock_image(image.id):
                    self._tags[image.id] = self._load_and_tag(workspace, image)
        for image_id in self._tags.keys() - {image.id for image in images}:
            self._release_image(self.engine, image_id)
        return dict(self._tags)

    def close(self) -> None:
        if engine := vars(self).pop("engine", None):  # only if a connection was opened
            for image_id in list(self._tags):
                self._release_image(engine, image_id)
            cleanup.remove_orphaned_resources(engine)
            engine.close()

    def _load_and_tag(self, workspace: Workspace, image: ImageRecord) -> str:
        tag = (
            cleanup.tag_existing_image(self.engine, archive_writer.compute_engine_ids(image))
            or cleanup.make_temp_tag()
        )
        try:
            if not archive_writer.is_same_image(self.engine.inspect_image(tag), image):
                workspace.fetcher.fetch_images([image])
                export.load_image_as(workspace, self.engine, image, tag)
        except BaseException:
            cleanup.remove_tag(self.engine, tag)
            raise
        return tag

    def _release_image(self, engine: DockerEngine, image_id: str) -> None:
        with cleanup.lock_image(image_id):
            cleanup.remove_tag(engine, self._tags.pop(image_id))
