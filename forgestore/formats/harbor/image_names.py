"""Push images to a registry, and rewrite exported tasks to reference them there."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from forgestore.base.checksums import CHECKSUMS_FILENAME
from forgestore.base.encoding import to_text
from forgestore.errors import UsageError
from forgestore.image.names import get_frozen_name
from forgestore.image.record import ImageRecord
from forgestore.image.registry.reference import ImageReference
from forgestore.operations.workspace import Workspace
from forgestore.storage.content.writer import HashingSink
from forgestore.task import checksums
from forgestore.task.freeze import compute_edits
from forgestore.task.image_slots import ImageSlot, find_image_slots
from forgestore.task.package import replace_files
from forgestore.task.record import ImageDeclaration
from forgestore.task.tree import TaskTree


def parse_repository(text: str) -> str:
    repository = ImageReference.from_text(text).repository
    if ":" in text.rpartition("/")[2]:
        hint = "give [HOST[:PORT]/]PATH, like ghcr.io/team/tasks; each image is tagged with its id"
        raise UsageError(f"{text} ends in a tag or a port, so it is not a repository", hint)
    return repository


def push_images(
    workspace: Workspace, images: Sequence[ImageRecord], repository: str
) -> dict[str, str]:
    """Push `images`, and return each image's `REPOSITORY@DIGEST` by its frozen name.

    Each image is also tagged, because registries delete untagged images.
    """
    from forgestore.operations.images.push import push_image

    pushed_names = {}
    for image in images:
        reference = f"{repository}:{image.id.removeprefix('sha256:')}"
        pushed_names[get_frozen_name(image.id)] = push_image(workspace, image, reference).name
    return pushed_names


def rewrite_image_names(
    tree: TaskTree, settings: Mapping[str, Any], replacements: Mapping[str, str], directory: Path
) -> TaskTree:
    """Apply `replacements` to the task written in `directory`, and return its new tree."""
    current_slots = find_image_slots(tree, settings)
    new_slots = [_replace_slot_image(slot, replacements) for slot in current_slots]
    edits = compute_edits(tree, current_slots, new_slots)
    tree = replace_files(tree, edits, HashingSink())
    if edits and tree.find_file(CHECKSUMS_FILENAME):
        checksum_edit = {CHECKSUMS_FILENAME: checksums.generate_checksums(tree.listing)}
        tree = replace_files(tree, checksum_edit, HashingSink())
        edits |= checksum_edit
    for path, data in edits.items():
        file = tree.find_file(path)  # follows links
        assert file is not None
        (directory / to_text(file.path)).write_bytes(data)
    return tree


def _replace_slot_image(slot: ImageSlot, replacements: Mapping[str, str]) -> ImageSlot:
    old_declaration = slot.declaration
    declaration = ImageDeclaration(
        docker_image=replacements.get(
            old_declaration.docker_image or "", old_declaration.docker_image
        ),
        image=replacements.get(old_declaration.image or "", old_declaration.image),
        build=old_declaration.build,
        pull_policy=None if old_declaration.image in replacements else old_declaration.pull_policy,
    )
    return replace(slot, declaration=declaration)
