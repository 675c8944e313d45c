"""The catalog's record of an image, and the parsed form of its config."""

from typing import Annotated

import msgspec

from forgestore.base.encoding import from_json
from forgestore.base.seal_mode import Mode

DigestString = Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]

NAME_ANNOTATIONS = ("io.containerd.image.name", "org.opencontainers.image.ref.name")
MAX_DOCUMENT_BYTES = 16 << 20
_MAX_LAYERS = 1000
_DiffIds = Annotated[tuple[DigestString, ...], msgspec.Meta(max_length=_MAX_LAYERS)]


def get_blob_path(digest: str) -> str:
    """Return the path of the blob `digest` in an OCI layout."""
    return f"blobs/{digest.replace(':', '/')}"


class LayerRecord(msgspec.Struct, frozen=True):
    """The digest and size of a layer's uncompressed tar."""

    diff_id: DigestString
    size: int


class ImageRecord(msgspec.Struct, frozen=True):
    """A stored image. `id` is its config digest, and `source_id` is its id before sealing.

    `seal` is the strictest seal mode that has modified it.
    """

    id: DigestString
    source_id: DigestString
    platform: str
    config_size: int
    layers: tuple[LayerRecord, ...]
    seal: Mode = "off"

    @property
    def size(self) -> int:
        return self.config_size + sum(layer.size for layer in self.layers)

    @property
    def diff_ids(self) -> tuple[str, ...]:
        return tuple(layer.diff_id for layer in self.layers)


class ImageAlias(msgspec.Struct, frozen=True):
    """An additional name for an image: a mutable tag, or its digest in another image store."""

    name: str
    image: DigestString


class _RootFs(msgspec.Struct, frozen=True):
    diff_ids: _DiffIds | None = None


class _RuntimeConfig(msgspec.Struct, frozen=True, rename="pascal"):
    working_dir: str | None = None
    env: list[str] | None = None


class _HistoryStep(msgspec.Struct, frozen=True):
    created_by: str | None = None


class ImageConfig(msgspec.Struct, frozen=True):
    """The fields of an image config that forgestore reads. The file itself is stored verbatim."""

    rootfs: _RootFs
    os: str = "unknown"
    architecture: str = "unknown"
    variant: str | None = None
    config: _RuntimeConfig | None = None
    history: list[_HistoryStep] | None = None

    @classmethod
    def from_bytes(cls, data: bytes) -> ImageConfig:
        return from_json(data, cls)

    @property
    def diff_ids(self) -> tuple[str, ...]:
        return self.rootfs.diff_ids or ()

    @property
    def workdir(self) -> str:
        return "/" + ((self.config and self.config.working_dir) or "").lstrip("/")

    @property
    def environment(self) -> list[str]:
        return (self.config and self.config.env) or []

    @property
    def commands(self) -> list[str]:
        return [step.created_by or "" for step in self.history or ()]

    @property
    def platform(self) -> str:
        return "/".join(filter(None, (self.os, self.architecture, self.variant)))
