"""Read the layers of incoming images in parallel: verify every copy, and split each layer once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import NamedTuple

from forgestore.base.concurrency import process_pool
from forgestore.base.digest import format_digest, parse_digest, sha256
from forgestore.base.seal_mode import Mode, get_mode_rank
from forgestore.errors import ForgestoreError
from forgestore.image.archive import ArchivedImage
from forgestore.image.byte_range import ByteRange
from forgestore.image.compression import DecompressionBombError
from forgestore.image.open_image import OpenImage
from forgestore.image.record import ImageConfig, ImageRecord, LayerRecord
from forgestore.image.source import read_layer
from forgestore.operations.ingest.transaction import IngestTransaction
from forgestore.storage.content.reachability import ObjectWalker
from forgestore.storage.content.staging import StagingArea, open_sink
from forgestore.storage.content.writer import HashingSink

# The approximate relative time per byte of each way to read a layer.
_COMPARE_COST = 1
_HASH_COST = 3
_SPLIT_COST = 15


@dataclass(frozen=True)
class StagedImage:
    """An image being ingested. Each layer is an unread byte range, or is already stored."""

    config_file: bytes
    layers: Sequence[ByteRange | LayerRecord]
    source_id: str
    aliases: frozenset[str]
    seal: Mode = "off"

    @classmethod
    def from_source(
        cls, source: ArchivedImage | ImageRecord, config_file: bytes = b""
    ) -> StagedImage:
        if isinstance(source, ImageRecord):
            return cls(config_file, source.layers, source.source_id, frozenset(), source.seal)
        return cls(
            source.config_file, source.layers, source.id, frozenset({source.id, *source.aliases})
        )

    @cached_property
    def id(self) -> str:
        return format_digest(sha256(self.config_file))

    @cached_property
    def config(self) -> ImageConfig:
        return ImageConfig.from_bytes(self.config_file)

    def apply_seal(self, sealed_image: OpenImage, mode: Mode) -> StagedImage:
        """Return this image with the config and layers of `sealed_image`.

        A layer that the seal did not change is read from this image's copy, so every copy is
        verified.
        """
        source_layers = dict(zip(self.config.diff_ids, self.layers, strict=True))
        layers = [
            layer.byte_range
            if layer.byte_range and layer.is_temporary
            else source_layers[layer.diff_id]
            for layer in sealed_image.layers
        ]
        seal = self.seal if sealed_image.id == self.id else max(self.seal, mode, key=get_mode_rank)
        return replace(self, config_file=sealed_image.config_file, layers=layers, seal=seal)


class _LayerCopy(NamedTuple):
    """One copy of a layer. `first_copy` is an earlier copy with the same declared diff id."""

    byte_range: ByteRange
    diff_id: str
    is_stored: bool
    first_copy: ByteRange | None

    @property
    def cost(self) -> int:
        if self.first_copy:
            return self.byte_range.size * _COMPARE_COST
        return self.byte_range.size * (_HASH_COST if self.is_stored else _SPLIT_COST)


@dataclass
class LayerReader:
    """Reads layers, and accumulates their sizes and the errors of invalid layers."""

    sizes: dict[str, int] = field(default_factory=dict)
    failures: list[ForgestoreError] = field(default_factory=list)

    def read_layers(self, ingest: IngestTransaction, images: Iterable[StagedImage]) -> None:
        # Sort by descending cost, to balance the load of the workers.
        copies = sorted(self._list_copies(ingest, images), key=lambda copy: -copy.cost)
        read_batch = partial(_read_copies, ingest.staging)
        report_progress = partial(ingest.workspace.progress, "Reading")
        copy_costs = [copy.cost for copy in copies]
        batch_results = process_pool.map_batches(read_batch, copies, copy_costs, report_progress)
        for batch_result in batch_results:
            self.sizes |= batch_result.sizes
            self.failures += batch_result.failures
            if ingest.staging:
                ingest.staging.sync_files()

    def _list_copies(
        self, ingest: IngestTransaction, images: Iterable[StagedImage]
    ) -> Iterable[_LayerCopy]:
        object_walker = ObjectWalker([ingest.workspace.content])
        first_copies = dict[str, ByteRange]()
        copies: dict[object, _LayerCopy] = {}
        for image in images:
            for byte_range, diff_id in zip(image.layers, image.config.diff_ids, strict=True):
                if isinstance(byte_range, LayerRecord):
                    continue
                first_copy = first_copies.get(diff_id)
                is_duplicate = first_copy is not None or diff_id in self.sizes
                is_stored = is_duplicate or object_walker.has_all_objects([parse_digest(diff_id)])
                copies.setdefault(
                    (byte_range.files, byte_range.offset, diff_id),
                    _LayerCopy(byte_range, diff_id, is_stored, first_copy),
                )
                first_copies.setdefault(diff_id, byte_range)
        return copies.values()


def _read_copies(staging: StagingArea | None, copies: Sequence[_LayerCopy]) -> LayerReader:
    result = LayerReader()
    with open_sink(staging) as sink:
        for byte_range, diff_id, is_stored, first_copy in copies:
            if not (first_copy and byte_range.has_same_bytes(first_copy)):
                try:
                    result.sizes[diff_id] = read_layer(
                        byte_range, diff_id, HashingSink() if is_stored else sink
                    )
                except DecompressionBombError:
                    raise
                except ForgestoreError as error:
                    result.failures.append(error)
    return result
