"""Apply a seal plan to an image: strip the old `.git` from each layer and add a new layer."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import chain
from pathlib import Path

from forgestore.base.digest import format_digest
from forgestore.base.encoding import to_json
from forgestore.image.byte_range import ByteRange
from forgestore.image.open_image import OpenImage, OpenLayer
from forgestore.leaks.seal.apply import tar
from forgestore.leaks.seal.plan import SealPlan


def apply_plan(image: OpenImage, plan: SealPlan, temp_directory: Path) -> OpenImage:
    """Return the sealed image, or `image` itself if `plan` changes nothing."""
    files = image.file_system
    members_to_delete = tar.find_members_to_delete(files, plan)
    if not (plan.staged_git_dirs or any(members_to_delete)):
        return image
    with ThreadPoolExecutor(1) as executor:
        # Verify these layers now, because the new diff ids will not cover their original bytes.
        stripped_layers = [
            open_layer
            for open_layer, deleted_members in zip(image.layers, members_to_delete, strict=True)
            if deleted_members
        ]
        digest_checks = executor.map(OpenLayer.verify_digest, stripped_layers)
        new_layers = list(image.layers)
        for index, deleted_members in enumerate(members_to_delete):
            if deleted_members:
                chunks = tar.remove_members(files.layers[index], deleted_members)
                archive = chain(chunks, [tar.END_OF_ARCHIVE])
                new_layers[index] = _write_layer(archive, temp_directory)
        if plan.staged_git_dirs:
            chunks = tar.encode_top_layer(files, plan.staged_git_dirs)
            new_layers.append(_write_layer(chunks, temp_directory))
        list(digest_checks)
    config = json.loads(image.config_file)
    config["rootfs"]["diff_ids"] = [open_layer.diff_id for open_layer in new_layers]
    if plan.staged_git_dirs and isinstance(config.get("history"), list) and config["history"]:
        timestamp_field = {"created": config["created"]} if config.get("created") else {}
        config["history"].append(timestamp_field | {"created_by": "forgestore seal"})
    return OpenImage(to_json(config), new_layers)


def _write_layer(chunks: Iterable[bytes], temp_directory: Path) -> OpenLayer:
    hasher = hashlib.sha256()

    def hash_chunks() -> Iterator[bytes]:
        for chunk in chunks:
            hasher.update(chunk)
            yield chunk

    byte_range = ByteRange.from_chunks("a sealed layer", hash_chunks(), temp_directory)
    diff_id = format_digest(hasher.digest())
    return OpenLayer(diff_id, byte_range.open(), byte_range, is_temporary=True)
