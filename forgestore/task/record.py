"""The catalog's record of a task."""

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from forgestore.base.encoding import to_json

AGENT_SLOT = "environment"
"""The slot of the image in which the agent runs."""

_MAX_METADATA_VALUE_BYTES = 200


class ImageDeclaration(msgspec.Struct, frozen=True, omit_defaults=True):
    """The keys that declare one image, in task.toml and in a compose service."""

    docker_image: str | None = None
    image: str | None = None
    build: str | dict[str, Any] | None = None
    pull_policy: str | None = None


class ImageBinding(msgspec.Struct, frozen=True):
    """A stored `image` bound to one `slot` of a task.

    `declared` is the slot's declaration before freezing. `inputs` is the digest of the image's
    build inputs, or None if the package named the image directly.
    """

    slot: str
    image: str
    inputs: str | None
    declared: ImageDeclaration


class Task(msgspec.Struct, frozen=True, gc=False):
    """A task's record in the catalog. `listing` is the digest of the list of all its files."""

    task_id: str
    digest: str
    harbor_digest: str | None
    listing: str
    state: str
    env_id: str | None
    files: int
    size: int
    campaign: str | None
    pipeline: str | None
    labels: dict[str, str]
    metadata: dict[str, Any]
    long_metadata: tuple[str, ...]
    """The dotted keys that `metadata` omits. Their values are in the task's task.toml."""
    images: tuple[ImageBinding, ...]
    lapsed: tuple[ImageBinding, ...]
    """The bindings of the task's earlier built images, newest first, to identify old checkouts."""
    bases: dict[str, str]
    """The stored base images of the task's Dockerfiles, by the names in their FROM lines."""
    source_digest: str | None
    """The digest of the source package without images. Set only if the task has images or bases."""
    may_leak: bool
    """Whether the task has files to audit even if it has no image."""

    @property
    def image_ids(self) -> list[str]:
        return collect_image_ids(self.images, self.bases)

    @property
    def agent_image(self) -> str | None:
        return next((binding.image for binding in self.images if binding.slot == AGENT_SLOT), None)

    @property
    def shape(self) -> str | None:
        """The task's category, from its `shape` label or metadata."""
        shape = self.labels.get("shape") or self.metadata.get("shape")
        return shape if isinstance(shape, str) else None

    def inherit_provenance(self, other: Task) -> Task:
        """Return a copy with the campaign, pipeline and labels of `other`, its unbuilt version."""
        return msgspec.structs.replace(
            self,
            campaign=other.campaign,
            pipeline=other.pipeline,
            labels=other.labels,
            source_digest=other.source_digest or other.digest,
        )

    def is_equivalent_to(self, other: Task) -> bool:
        """Return whether both records have the same contents and labels, in any campaign."""
        has_same_bytes = self.listing == other.listing and self.digest == other.digest
        return has_same_bytes and self.labels == other.labels


def collect_image_ids(
    bindings: Sequence[ImageBinding], base_image_ids: Mapping[str, str]
) -> list[str]:
    if not (bindings or base_image_ids):
        return []
    return sorted({binding.image for binding in bindings}.union(base_image_ids.values()))


def _is_long_value(value: object) -> bool:
    text = to_json(value)
    return len(text) > _MAX_METADATA_VALUE_BYTES or b"\\n" in text.replace(b"\\\\", b"")


def split_long_metadata(
    metadata: dict[str, Any], prefix: str = ""
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return `metadata` without its long or multi-line values, and their dotted keys.

    Such values often contain patches or explain the solution, and a catalog may be public.
    """
    short_metadata = {}
    long_keys = list[str]()
    for key, value in metadata.items():
        if isinstance(value, dict):
            short_metadata[key], nested_keys = split_long_metadata(value, f"{prefix}{key}.")
            long_keys += nested_keys
        elif _is_long_value(value):
            long_keys.append(prefix + key)
        else:
            short_metadata[key] = value
    return short_metadata, tuple(long_keys)
