"""Select the directory names of exported images, and the tags that `docker load` assigns."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from forgestore.errors import Problem
from forgestore.formats.output import EMPTY_FROM_LABEL
from forgestore.image.names import get_frozen_name, is_valid_tag, normalize_reference
from forgestore.task.record import Task

_PORTABLE_NAME = re.compile(
    r"(?![0-9a-f]{64}\Z|readme\.md\Z|sha256sums\Z)\w[\w .@#+-]{0,200}", re.ASCII
)


def assign_env_ids(
    tasks: Sequence[Task], envelopes: Mapping[str, Mapping[str, Any]]
) -> dict[str, str]:
    """Return each image's env_id: the imported env_id if it is unused, or else the image id."""
    imported_env_ids = [
        (task, envelopes.get(task.task_id, {}).get("env_id") or "") for task in tasks
    ]
    # A task whose image was never imported keeps its env_id, so that name is reserved.
    used_names = {name.lower() for task, name in imported_env_ids if not task.image_ids}
    env_ids = dict[str, str]()
    for task, name in imported_env_ids:
        is_free = _PORTABLE_NAME.fullmatch(name.lower()) and name.lower() not in used_names
        if is_free and task.env_id in task.bases.values() and task.env_id not in env_ids:
            env_ids[task.env_id or ""] = name
            used_names.add(name.lower())
    return {
        image_id: env_ids.get(image_id, image_id.removeprefix("sha256:"))
        for task in tasks
        for image_id in task.image_ids
    }


def collect_tags(tasks: Sequence[Task]) -> dict[str, list[str]]:
    """Return each image's frozen name, and the tags by which Dockerfiles reference it."""
    tags_by_image = {image: {get_frozen_name(image)} for task in tasks for image in task.image_ids}
    for task in tasks:
        for name, image in task.bases.items():
            tags_by_image[image].update(filter(None, [_normalize_tag(name)]))
    return {image: sorted(names) for image, names in tags_by_image.items()}


def find_unresolvable_bases(tasks: Sequence[Task]) -> Iterator[Problem]:
    """Yield a note for each FROM name that loading every image does not resolve uniquely."""
    images_by_tag = defaultdict[str, dict[str, str]](dict)
    for task in tasks:
        for name, image in task.bases.items():
            if tag := _normalize_tag(name):
                images_by_tag[tag][task.task_id] = image
            elif name not in (image, get_frozen_name(image)):
                frozen_name = get_frozen_name(image)
                reason = f"is no name that `docker load` can give; build on {frozen_name}"
                yield Problem(f"FROM {name or EMPTY_FROM_LABEL}", reason, (task.task_id,))
    for tag, images in images_by_tag.items():
        if len(set(images.values())) > 1:
            reason = "means several images; load a task's own just before it is built"
            yield Problem(f"FROM {tag}", reason, tuple(images))


def _normalize_tag(name: str) -> str | None:
    tag = normalize_reference(name) or ""
    return tag if is_valid_tag(tag) and not tag.startswith("scratch:") else None
