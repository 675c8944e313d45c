"""Ingest the images of imported tasks, sealing each according to its role in the task."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from forgestore.base.seal_mode import Mode
from forgestore.errors import ForgestoreError, Problem
from forgestore.formats.taskforge.entries import PoolEntry
from forgestore.formats.taskforge.tarball import (
    DIGEST_PREFIX_LENGTH,
    DeclaredImage,
    ImageTarball,
    TarballImage,
)
from forgestore.image.archive import ArchivedImage
from forgestore.image.names import ImageNameIndex, is_valid_tag
from forgestore.operations.ingest.images import ingest_standalone_image
from forgestore.operations.ingest.import_constraints import ImportConstraints
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.task.record import AGENT_SLOT, Task

_VERIFIER_SLOT = re.compile(r"(?:steps/[^/]+/)?verifier")


class ImageImporter:
    """Verifies and ingests the image tarballs of one import.

    `stored_names` is a snapshot from before the import, so the order of tasks has no effect.
    """

    def __init__(
        self, transaction: IngestTransaction, stored_names: ImageNameIndex, mode: Mode
    ) -> None:
        self._transaction = transaction
        self._stored_names = stored_names
        self._mode = mode
        self._exit_stack = ExitStack()
        self._unpacked_images: dict[ImageTarball, dict[str, ArchivedImage]] = {}
        self._sources: dict[str, tuple[ImageTarball, TarballImage]] = {}
        self._ingest_results: dict[tuple[str, Mode], str | ForgestoreError] = {}
        self._digests_by_prefix = defaultdict[str, list[str]](list)
        for name in stored_names.images:
            self._digests_by_prefix[name[:DIGEST_PREFIX_LENGTH]].append(name)
        self._exported_ids: set[str] = set()
        self.notes: list[Problem] = []

    @contextmanager
    def open_group(self) -> Iterator[None]:
        """Keep unpacked images in temporary directories while one group of tasks is read."""
        with self._exit_stack:
            yield
        self._unpacked_images = {}

    def resolve_constraints(self, entry: PoolEntry) -> ImportConstraints:
        """Verify the declared images of `entry`, and return the constraints for its package."""
        images = [self._verify_image(*tarball_entry) for tarball_entry in entry.tarballs]
        if extension := entry.fields.forgestore:
            available_ids = {
                image
                for image in extension.images.values()
                if images or self._stored_names.find_image_id(image) == image
            }
            self._exported_ids |= available_ids
            bases = {
                name: image for name, image in extension.bases.items() if image in available_ids
            }
            provided_images = {
                slot: image for slot, image in extension.given.items() if image in available_ids
            }
            image_ids = {image: image for image in available_ids} | bases
            return ImportConstraints(entry.checksums, image_ids, None, provided_images)
        if images:
            own_image = images[0]
            image_ids = dict.fromkeys(own_image.names, own_image.id)
            return ImportConstraints(entry.checksums, image_ids, own_image.id)
        return self._resolve_from_store(entry)

    def find_agent_image(self, task: Task) -> ArchivedImage | None:
        if task.agent_image not in self._sources:
            return None
        return self._get_archived_image(task.agent_image)

    def ingest_auxiliary_images(
        self, task: Task, constraints: ImportConstraints
    ) -> ImportConstraints:
        """Ingest a task's bases and sidecars. Return constraints that use their stored ids."""
        settings = task.metadata.get("forgestore")
        is_seal_off = isinstance(settings, dict) and settings.get("seal") == "off"
        base_mode = "off" if is_seal_off else self._mode
        sidecar_mode: Mode = "off" if self._mode == "off" else "history"
        # As in a build, a verifier's image is not sealed: no agent can read it, and it may need
        # later commits.
        modes: dict[str, Mode] = {
            binding.image: "off" for binding in task.images if binding.slot != AGENT_SLOT
        }
        for binding in task.images:
            if binding.slot != AGENT_SLOT and not _VERIFIER_SLOT.fullmatch(binding.slot):
                modes[binding.image] = sidecar_mode
        modes |= dict.fromkeys(task.bases.values(), base_mode)
        stored_ids = {
            source_id: self._ingest_image(source_id, modes[source_id])
            for source_id in modes
            if source_id in self._sources
        }
        if all(source_id == image for source_id, image in stored_ids.items()):
            return constraints
        names = {
            name: stored_ids.get(image, image) for name, image in constraints.image_ids.items()
        }
        provided_images = {
            slot: stored_ids.get(image, image)
            for slot, image in constraints.explicit_images.items()
        }
        if task.agent_image in stored_ids:  # the leak check needs the unsealed image
            provided_images[AGENT_SLOT] = task.agent_image
        environment = stored_ids.get(constraints.environment_id or "", constraints.environment_id)
        return replace(
            constraints,
            image_ids=names,
            environment_id=environment,
            explicit_images=provided_images,
        )

    def drop_ambiguous_aliases(self) -> None:
        """Drop tags that several imported images share, or that the store already uses.

        Also drop the aliases that an export assigned to images that this store already has.
        """
        existing_ids = self._exported_ids.intersection(self._stored_names.images.values())
        self._transaction.aliases = {
            name: alias
            for name, alias in self._transaction.aliases.items()
            if alias.image not in existing_ids
        }
        images_by_tag = defaultdict[str, set[str]](set)
        for image_id, (_, image) in self._sources.items():
            for tag in filter(is_valid_tag, image.names):
                images_by_tag[tag].add(image_id)
        for tag, image_ids in images_by_tag.items():
            # An import never moves a tag.
            if len(image_ids) > 1 or tag in self._stored_names.images:
                self._transaction.aliases.pop(tag, None)

    def _verify_image(
        self, tarball: ImageTarball, declared_images: list[DeclaredImage]
    ) -> TarballImage:
        if not tarball.was_opened:
            self._unpack_tarball(tarball)
        image = tarball.select_image(declared_images)
        previous_image = self._sources.get(image.id, (tarball, image))[1]
        all_names = image.names | previous_image.names
        self._sources[image.id] = (tarball, TarballImage(image.id, all_names))
        return image

    def _resolve_from_store(self, entry: PoolEntry) -> ImportConstraints:
        """Match the declared digests against stored images, ignoring tags.

        A sealed image still matches the digests of its source.
        """
        stored_images = self._stored_names.images
        if not entry.declared_images:
            return ImportConstraints(entry.checksums, stored_images)
        candidate_sets = []
        for declared_image in entry.declared_images:
            digests = self._digests_by_prefix[declared_image.short_digest]
            matches = declared_image.filter_matches(digests)
            candidate_sets.append({stored_images[digest] for digest in matches})
        if len(images := set.intersection(*candidate_sets)) != 1:
            return ImportConstraints(entry.checksums)
        return ImportConstraints(entry.checksums, stored_images, images.pop())

    def _unpack_tarball(self, tarball: ImageTarball) -> dict[str, ArchivedImage]:
        if tarball not in self._unpacked_images:
            directory = self._exit_stack.enter_context(self._transaction.create_temp_directory())
            self._unpacked_images[tarball] = tarball.unpack_images(directory)
        return self._unpacked_images[tarball]

    def _get_archived_image(self, image_id: str) -> ArchivedImage:
        tarball, tarball_image = self._sources[image_id]
        image = self._unpack_tarball(tarball).get(image_id)
        if image is None:
            raise tarball.repository.make_error(tarball.name, "changed while it was read")
        image.aliases |= tarball_image.names
        return image

    def _ingest_image(self, image_id: str, mode: Mode) -> str:
        if (image_id, mode) not in self._ingest_results:
            try:
                image = self._get_archived_image(image_id)
                stored_id, notes = ingest_standalone_image(self._transaction, image, mode)
                self._ingest_results[image_id, mode] = stored_id
                self.notes += notes
            except ForgestoreError as error:
                self._ingest_results[image_id, mode] = error
        if isinstance(outcome := self._ingest_results[image_id, mode], ForgestoreError):
            raise outcome
        return outcome
