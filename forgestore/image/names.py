"""Normalize image names, and resolve them to stored images."""

import re
from collections.abc import Iterable

from forgestore.errors import NotFoundError, UsageError, format_suggestion
from forgestore.image.record import ImageAlias
from forgestore.image.registry.reference import ImageReference

_FROZEN_PREFIX = "localhost/forgestore:"
_IMAGE_ID_PATTERN = re.compile(rf"(?:{_FROZEN_PREFIX}|sha256:|[^@\s]+@sha256:)?([0-9a-f]{{64}})")
_ID_PREFIX_PATTERN = re.compile(r"(?:sha256:)?([0-9a-f]{4,64})")
_TAGGED_NAME_PATTERN = re.compile(r"([\w][\w.:/-]{0,254}?)(?::(\w[\w.-]{0,127}))?", re.ASCII)


def get_frozen_name(image_id: str) -> str:
    """Return the name of an image in a frozen package and in the engine."""
    return _FROZEN_PREFIX + image_id.removeprefix("sha256:")


def normalize_reference(reference: str) -> str | None:
    """Return `reference` as a digest or a tag in Docker's short form, or None if it is neither."""
    if digest_match := _IMAGE_ID_PATTERN.fullmatch(reference):
        return f"sha256:{digest_match[1]}"
    match = _TAGGED_NAME_PATTERN.fullmatch(reference)
    if match is None:
        return None
    repository = re.sub(r"^(?:(?:index\.)?docker\.io/)?(?:library/(?=[^/]+$))?", "", match[1])
    return f"{repository}:{match[2] or 'latest'}"


def collect_aliases(references: Iterable[str]) -> set[str]:
    """Return the normalized `references`, excluding frozen names because they are unverified."""
    names = (
        normalize_reference(reference)
        for reference in references
        if not reference.startswith(_FROZEN_PREFIX)
    )
    return {name for name in names if name}


def is_valid_tag(name: str) -> bool:
    """Return whether an engine accepts `name`. One invalid tag makes it reject an archive."""
    try:
        return bool(
            _TAGGED_NAME_PATTERN.fullmatch(name)
            and not _IMAGE_ID_PATTERN.fullmatch(name)
            and qualify_tag(name)
        )
    except UsageError:
        return False


def qualify_tag(tag: str) -> str:
    """Return `tag` with its registry host, as containerd requires, or raise `UsageError`."""
    reference = ImageReference.from_text(tag)
    return f"{reference.repository}:{reference.tag}"


def filter_valid_tags(names: Iterable[str]) -> list[str]:
    return sorted(filter(is_valid_tag, names))


def get_image_tags(image_id: str, aliases: Iterable[ImageAlias]) -> list[str]:
    return filter_valid_tags(alias.name for alias in aliases if alias.image == image_id)


class ImageNameIndex:
    """The ids and aliases of the images in one revision."""

    def __init__(self, image_ids: Iterable[str], aliases: Iterable[ImageAlias]) -> None:
        self._ids = sorted(image_ids)
        self.images = {alias.name: alias.image for alias in aliases}
        self.images |= {image_id: image_id for image_id in self._ids}

    def with_images(
        self, image_ids: Iterable[str], aliases: Iterable[ImageAlias]
    ) -> ImageNameIndex:
        """Return a copy of this index that also contains `image_ids` and `aliases`."""
        index = ImageNameIndex({*self._ids, *image_ids}, aliases)
        index.images = self.images | index.images
        return index

    def find_image_id(self, reference: str) -> str | None:
        """Return the id of the image that the tag or digest `reference` names, or None."""
        return self.images.get(normalize_reference(reference) or "")

    def resolve_reference(self, reference: str) -> str:
        """Return the image id for a tag, a digest or an id prefix, or raise `NotFoundError`."""
        if exact_match := self.find_image_id(reference):
            return exact_match
        prefix = _ID_PREFIX_PATTERN.fullmatch(reference)
        matches = [
            image_id
            for image_id in self._ids
            if prefix and image_id.startswith(f"sha256:{prefix[1]}")
        ]
        if len(matches) > 1:
            raise NotFoundError(f"{len(matches)} images start with {reference}", "give more digits")
        if not matches:
            suggestion = format_suggestion(reference, self.images)
            message = f"the store has no image {reference}{suggestion}"
            raise NotFoundError(message, "`forgestore image ls` lists them")
        return matches[0]
