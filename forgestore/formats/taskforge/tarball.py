"""Verify a possibly split image tarball against its checksums and declared digests."""

import posixpath
import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from forgestore.errors import DamageError, ForgestoreError
from forgestore.formats.taskforge.repository import SUMS_FILENAME, DownloadedRepository
from forgestore.image.archive import ArchivedImage
from forgestore.image.source import open_source

TARBALL_FILENAME = "image.tar.gz"
DIGEST_PREFIX_LENGTH = len("sha256:") + 12  # the shortest declared digest
_DIGEST_PATTERN = re.compile(r"(?:(?:[^@\s]+@)?sha256:)?([0-9a-f]{12,64})", re.IGNORECASE)


class DeclaredImage(NamedTuple):
    """An image digest or digest prefix, as declared by `source`."""

    hex_prefix: str
    source: str

    @classmethod
    def from_text(cls, text: str, source: str) -> DeclaredImage:
        """Parse a digest or a digest prefix. Raise `ValueError` if `text` is neither."""
        match = _DIGEST_PATTERN.fullmatch(text.strip())
        if match is None:
            raise ValueError(f"{source} is {text[:100]!r}, which is not a SHA-256 digest")
        return cls(match[1].lower(), source)

    @property
    def short_digest(self) -> str:
        return f"sha256:{self.hex_prefix}"[:DIGEST_PREFIX_LENGTH]

    def filter_matches(self, digests: Iterable[str]) -> list[str]:
        return [digest for digest in digests if digest.startswith(f"sha256:{self.hex_prefix}")]


class TarballImage(NamedTuple):
    """The id of an image in a tarball, and all the names that the tarball has for it."""

    id: str
    names: frozenset[str]


class ImageTarball:
    """An image archive in a repository, stored as one file or as numbered parts."""

    def __init__(self, repository: DownloadedRepository, name: str) -> None:
        self.repository = repository
        self.name = name
        self._images: list[TarballImage] = []
        self._failure: ForgestoreError | None = None

    def unpack_images(self, temp_directory: Path) -> dict[str, ArchivedImage]:
        """Unpack the tarball into `temp_directory`, and return its images by id.

        A failure is cached, because many tasks may share the tarball.
        """
        if self._failure:
            raise self._failure
        try:
            if not self._images:
                self._verify_checksums()
            first_part = self.repository.require_file(self._part_names[0])
            archive = open_source(str(first_part), temp_directory)
        except ForgestoreError as error:
            self._failure = error
            raise
        images = {image_id: archive.images[image_id] for image_id in sorted(archive.primary_ids)}
        self._images = [
            TarballImage(image_id, frozenset({image_id, *image.aliases}))
            for image_id, image in images.items()
        ]
        return images

    @property
    def was_opened(self) -> bool:
        return bool(self._images)

    def select_image(self, declared_images: Iterable[DeclaredImage]) -> TarballImage:
        """Return the only image that matches all `declared_images`. Requires `unpack_images`.

        A declared digest may be that of the image's config, of its manifest, or of the tarball.
        """
        images = self._images
        for declared_image in declared_images:
            if matches := [image for image in images if declared_image.filter_matches(image.names)]:
                images = matches
            elif declared_image.filter_matches([self._digest]):
                images = [TarballImage(image.id, image.names | {self._digest}) for image in images]
            else:
                actual_ids = ", ".join(image.id for image in images)
                reason = (
                    f"image id mismatch: expected {declared_image.hex_prefix} "
                    f"(from {declared_image.source}), got {actual_ids}"
                )
                raise self.repository.make_error(self.name, reason, DamageError)
        if len(images) > 1:
            reason = f"has {len(images)} images, and no digest selects one"
            raise self.repository.make_error(self.name, reason)
        return images[0]

    @cached_property
    def _digest(self) -> str:
        return f"sha256:{self.repository.compute_digest(self._part_names).hex()}"

    @cached_property
    def _part_names(self) -> list[str]:
        """The paths of the tarball's parts, on disk or in SHA256SUMS, or `[name]` if unsplit."""
        directory = posixpath.dirname(self.name)
        repository = self.repository
        sibling_paths = (
            posixpath.join(directory, filename) for filename in repository.list_directory(directory)
        )
        part_pattern = re.compile(rf"{re.escape(self.name)}\.part([0-9]{{1,9}})")
        existing_parts = [name for name in sibling_paths if part_pattern.fullmatch(name)]
        if not existing_parts and repository.has_path(self.name):
            return [self.name]
        declared_parts = filter(part_pattern.fullmatch, repository.checksums)
        part_names = {*existing_parts, *declared_parts}
        return sorted(part_names, key=lambda name: (len(name), name)) or [self.name]

    def _verify_checksums(self) -> None:
        repository = self.repository
        directories = PurePosixPath(self.name).parents
        repository.resolve_path(self.name)
        has_checksums = [
            repository.load_checksums("/".join(directory.parts)) for directory in directories
        ]
        for name in self._part_names:
            repository.require_file(name)
        for name in self._part_names:
            if name in repository.checksums:
                repository.verify_checksum(name)
            elif self.name not in repository.checksums and any(has_checksums):
                reason = f"is not covered by the {SUMS_FILENAME}"
                raise repository.make_error(name, reason, DamageError)
        if self.name in repository.checksums and self.name not in self._part_names:
            repository.verify_checksum(self.name, self._part_names)
