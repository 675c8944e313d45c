"""Verify the engine's copies of stored images by exporting and hashing them."""

import tempfile
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path

from forgestore.base.progress import Progress
from forgestore.errors import ForgestoreError, Problem
from forgestore.image.engine import DockerEngine
from forgestore.image.names import get_frozen_name
from forgestore.image.source import ENGINE_PREFIX, open_source, read_layer
from forgestore.storage.content.writer import HashingSink


def find_engine_problems(
    image_ids: Sequence[str], progress: Progress, *, must_be_loaded: bool
) -> list[Problem]:
    """Return a problem for each corrupt image, and for each missing image if `must_be_loaded`."""
    problems = []
    with closing(DockerEngine()) as engine:
        for index, image_id in enumerate(image_ids):
            progress("Verifying the engine", index, len(image_ids))
            name = get_frozen_name(image_id)
            if engine_image := engine.inspect_image(name):
                # An image without layers cannot be exported, and its id alone verifies it.
                has_no_layers = engine_image.id == image_id and not engine_image.layers
                reason = None if has_no_layers else _find_mismatch_reason(name, image_id)
                engine.inspect_image(name)  # raise if the engine is down: that is not corruption
            else:
                reason = "is not loaded in the engine" if must_be_loaded else None
            if reason:
                problems.append(Problem(name, reason, (), (image_id,)))
    return problems


def _find_mismatch_reason(name: str, image_id: str) -> str | None:
    with tempfile.TemporaryDirectory(prefix="forgestore-") as temp_directory:
        try:
            image = open_source(ENGINE_PREFIX + name, Path(temp_directory)).images.get(image_id)
            if image is None:
                return "is a different image in the engine"
            for layer_range, diff_id in zip(image.layers, image.config.diff_ids, strict=True):
                read_layer(layer_range, diff_id, HashingSink())
        except ForgestoreError as error:
            cause = " ".join(str(error).split())
            return f"is corrupt in the engine; remove it and images sharing its layers: {cause}"
    return None
