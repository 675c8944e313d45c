"""Find the images in an archive, using Docker's manifest.json, an OCI index, or both."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property

import msgspec

from forgestore.base.digest import format_digest, sha256
from forgestore.base.encoding import from_json
from forgestore.errors import DamageError, ForgestoreError, Problem
from forgestore.image import names
from forgestore.image.archive_files import ArchiveFiles
from forgestore.image.byte_range import ByteRange
from forgestore.image.record import (
    MAX_DOCUMENT_BYTES,
    NAME_ANNOTATIONS,
    DigestString,
    ImageConfig,
    get_blob_path,
)

DEFAULT_PLATFORM = "linux/amd64"
_MAX_MANIFESTS = 10_000
_MAX_INDEX_DEPTH = 8
_MAX_METADATA_BYTES = 512 << 20  # every entry may reference the same large document
_HINT = "save the image again"


@dataclass
class ArchivedImage:
    """An image in an archive. Its layers are unread and unverified, and may be compressed."""

    config_file: bytes
    config: ImageConfig
    layers: list[ByteRange]
    aliases: set[str] = field(default_factory=set)

    @cached_property
    def id(self) -> str:
        return format_digest(sha256(self.config_file))


class _DockerManifestEntry(msgspec.Struct, rename="pascal"):
    config: str
    layers: list[str] | None = None
    repo_tags: list[str] | None = None


class _OciPlatform(msgspec.Struct):
    os: str = ""
    architecture: str = ""


class _OciDescriptor(msgspec.Struct):
    digest: DigestString
    annotations: dict[str, str] | None = None
    platform: _OciPlatform | None = None

    @property
    def path(self) -> str:
        return get_blob_path(self.digest)


class _OciDocument(msgspec.Struct):
    """An OCI index or manifest."""

    manifests: list[_OciDescriptor] | None = None
    config: _OciDescriptor | None = None
    layers: list[_OciDescriptor] | None = None


class ImageArchive:
    """The images of an archive.

    `images` maps each image id to its image. `primary_ids` contains, for each manifest entry, the
    id of the image that the entry's name refers to.
    """

    def __init__(self, files: ArchiveFiles, platform: str | None) -> None:
        self._files = files
        self._platform = platform
        self._manifests_read = 0
        self._bytes_read = 0
        self._assigned_aliases: set[str] = set()
        self._omitted_platforms: list[Problem] = []
        self.images: dict[str, ArchivedImage] = {}
        self.primary_ids: set[str] = set()
        self.notes: list[Problem] = []
        if has_index := files.find_file("index.json"):
            self._read_oci_index()
        if files.find_file("manifest.json"):
            self._read_docker_manifest()
        elif not has_index:
            message = f"{files.name} is not an image archive: no manifest.json or index.json"
            raise ForgestoreError(message, "create one with `docker save`, not `docker export`")
        if not self.images:
            platform_suffix = f" for {platform}" if platform else ""
            message = f"{files.name} has no complete image{platform_suffix}"
            raise ForgestoreError(message, _HINT, self.notes)

    def _read_oci_index(self) -> None:
        for entry in self._read_document("index.json", _OciDocument).manifests or ():
            annotations = entry.annotations or {}
            name = next((annotations[key] for key in NAME_ANNOTATIONS if key in annotations), "")
            has_repository = "/" in name or ":" in name  # otherwise it is only a tag
            references = [name if has_repository else "", entry.digest]
            self._add_entry(self._read_platform_images(entry), references)

    def _read_docker_manifest(self) -> None:
        entries = self._read_document("manifest.json", list[_DockerManifestEntry])
        if len(entries) > _MAX_MANIFESTS:
            raise self._make_limit_error(f"{_MAX_MANIFESTS:,} manifests")
        for entry in entries:
            image = self._read_image(entry.config, entry.layers or [])
            self._add_entry([image], entry.repo_tags or [], is_duplicate=image.id in self.images)

    def _add_entry(
        self, images: list[ArchivedImage], references: list[str], is_duplicate: bool = False
    ) -> None:
        """Add the `images` of one manifest entry, and assign `references` to its primary image.

        The primary image does not depend on the host's platform.
        """
        matching_images = [image for image in images if _matches_platform(image, self._platform)]
        for image in matching_images:
            self.images.setdefault(image.id, image).aliases |= image.aliases
            self._assigned_aliases |= image.aliases
        if matching_images:
            default_images = (
                image for image in matching_images if _matches_platform(image, DEFAULT_PLATFORM)
            )
            primary_image = next(default_images, matching_images[0])
            aliases = names.collect_aliases(references) - self._assigned_aliases
            self.images[primary_image.id].aliases |= aliases
            self._assigned_aliases |= aliases
            if not is_duplicate:
                self.primary_ids.add(primary_image.id)

    def _read_platform_images(self, entry: _OciDescriptor) -> list[ArchivedImage]:
        """Return the image of each platform of `entry`, or raise if all platforms are omitted."""
        self._omitted_platforms = []
        images = list(self._iter_oci_images(entry, 0))
        if self._omitted_platforms and not images:
            message = f"{self._files.name} has no complete platform of {entry.digest}"
            raise ForgestoreError(message, _HINT, self._omitted_platforms)
        self.notes += self._omitted_platforms
        return images

    def _iter_oci_images(self, entry: _OciDescriptor, depth: int) -> Iterator[ArchivedImage]:
        self._manifests_read += 1
        if depth > _MAX_INDEX_DEPTH or self._manifests_read > _MAX_MANIFESTS:
            limits = f"{_MAX_MANIFESTS:,} manifests, in indexes {_MAX_INDEX_DEPTH} deep"
            raise self._make_limit_error(limits)
        if entry.platform and entry.platform.os == "unknown":
            return  # an attestation
        if depth and self._is_platform_omitted(entry):
            platform = entry.platform
            platform_name = f"{platform.os}/{platform.architecture}" if platform else "?"
            reason = f"lists {platform_name}, but does not contain it"
            self._omitted_platforms.append(Problem(self._files.name, reason))
            return
        document = self._read_document(entry.path, _OciDocument)
        for child_entry in document.manifests or ():
            yield from self._iter_oci_images(child_entry, depth + 1)
        if document.config and b'"rootfs"' in self._read_small_file(document.config.path):
            layer_paths = [layer.path for layer in document.layers or ()]
            image = self._read_image(document.config.path, layer_paths)
            image.aliases.add(entry.digest)
            yield image
        elif document.config:
            reason = f"has {entry.digest}, which is not an image"
            self.notes.append(Problem(self._files.name, reason))

    def _is_platform_omitted(self, entry: _OciDescriptor) -> bool:
        """Return whether the archive omits the content of `entry`.

        containerd exports only the platforms that were pulled.
        """
        if not self._files.find_file(entry.path):
            return True
        # It may share small layers with another platform, but never its base layer.
        layers = self._read_document(entry.path, _OciDocument).layers or []
        return any(not self._files.find_file(base_layer.path) for base_layer in layers[:1])

    def _read_image(self, config_path: str, layer_paths: list[str]) -> ArchivedImage:
        config = self._read_document(config_path, ImageConfig)
        if len(config.diff_ids) != len(layer_paths):
            mismatch_description = (
                f"{len(layer_paths)} layers for a config that names {len(config.diff_ids)}"
            )
            raise ForgestoreError(f"{self._files.name} lists {mismatch_description}", _HINT)
        missing_layers = [
            Problem(path, "is missing") for path in layer_paths if not self._files.find_file(path)
        ]
        if missing_layers:
            raise ForgestoreError(f"{self._files.name} is missing layers", _HINT, missing_layers)
        layers = list(map(self._get_file_range, layer_paths))
        return ArchivedImage(self._read_small_file(config_path), config, layers)

    def _get_file_range(self, path: str) -> ByteRange:
        byte_range = self._files.find_file(path)
        if byte_range is None:
            raise ForgestoreError(f"{self._files.name} is missing {path}", _HINT)
        return byte_range

    def _read_small_file(self, path: str) -> bytes:
        """Return the bytes of the small file `path`, verifying any digest in its name."""
        byte_range = self._get_file_range(path)
        if byte_range.size > MAX_DOCUMENT_BYTES:
            message = f"{byte_range.name} exceeds the limit of {MAX_DOCUMENT_BYTES >> 20} MiB"
            raise ForgestoreError(message, _HINT)
        self._bytes_read += byte_range.size
        if self._bytes_read > _MAX_METADATA_BYTES:
            limit = f"{_MAX_METADATA_BYTES >> 20} MiB read of manifests and configs"
            raise self._make_limit_error(limit)
        data = byte_range.read(byte_range.size)
        digest_match = re.search(r"([0-9a-f]{64})(?:\.json)?$", path)
        if digest_match and digest_match[1] != sha256(data).hex():
            problem = Problem(byte_range.name, "does not match the digest in its name")
            raise DamageError("image verification failed", _HINT, [problem])
        return data

    def _read_document[T](self, path: str, document_type: type[T]) -> T:
        try:
            return from_json(self._read_small_file(path), document_type)
        except ValueError as error:
            message = f"{self._get_file_range(path).name} is malformed: {error}"
            raise ForgestoreError(message, _HINT) from None

    def _make_limit_error(self, limit: str) -> ForgestoreError:
        message = f"{self._files.name} exceeds the limit of {limit}"
        return ForgestoreError(message, "save fewer images in one archive")


def _matches_platform(image: ArchivedImage, platform: str | None) -> bool:
    return platform is None or f"{image.config.platform}/".startswith(f"{platform}/")
