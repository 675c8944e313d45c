"""Determine which images each task is missing, and how to build or pull them."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import batched
from typing import NamedTuple

from forgestore.base.digest import sha256
from forgestore.base.encoding import to_bytes, to_json
from forgestore.image.names import ImageNameIndex, get_frozen_name
from forgestore.operations.workspace import Workspace
from forgestore.task import config, dockerfile
from forgestore.task.freeze import Freezer
from forgestore.task.image_slots import ImageSlot
from forgestore.task.record import AGENT_SLOT, Task
from forgestore.task.tree import TaskTree

_BATCH_SIZE = 1000  # limits how many listings are in memory


class ImageRequest(NamedTuple):
    """An image to pull by `reference`, or else to build. Requests with equal `key` share one image.

    `bases` maps each image that the Dockerfile references to its id, if it is stored. `moved_bases`
    lists the bases whose tags refer to a different image than when the task was added.
    """

    slot: ImageSlot
    key: bytes
    reference: str | None
    arguments: dict[str, str]
    bases: dict[str, str | None]
    moved_bases: list[str]
    timeout: float


class BuildPlan(NamedTuple):
    """The image requests of one task, or the `error` that prevents building it."""

    task: Task
    requests: list[ImageRequest]
    error: str | None = None

    @property
    def timeout(self) -> float:
        return self.requests[0].timeout if self.requests else 0

    @property
    def agent_image(self) -> str | None:
        return self.task.agent_image


def plan_builds(workspace: Workspace, tasks: Sequence[Task], *, rebuild: bool) -> list[BuildPlan]:
    """Return the build plan of each task, in the order of `tasks`."""
    image_names = workspace.catalog.load_image_names(workspace.get_head())
    imported_bases = _find_imported_bases(workspace, {task.task_id for task in tasks})
    build_plans = []
    for batch in batched(tasks, _BATCH_SIZE, strict=False):
        workspace.fetcher.fetch_tasks(batch)
        for task, tree in zip(batch, workspace.read_trees(batch), strict=True):
            bases = imported_bases.get(task.task_id, {})
            try:
                with workspace.translate_read_errors(task):
                    requests = _plan_requests(task, tree, image_names, bases, rebuild=rebuild)
                build_plans.append(BuildPlan(task, requests))
            except ValueError as error:
                build_plans.append(BuildPlan(task, [], str(error)))
    return build_plans


def _plan_requests(
    task: Task,
    tree: TaskTree,
    image_names: ImageNameIndex,
    imported_bases: Mapping[str, str],
    *,
    rebuild: bool,
) -> list[ImageRequest]:
    """Return a task's image requests.

    Raise ValueError if an image can be neither pulled nor built.
    """
    settings = config.read_config(tree)
    freezer = Freezer(image_names.find_image_id, get_frozen_name, {}, task.images + task.lapsed)
    pinned_bases = {
        name: image_id
        for name, image_id in imported_bases.items()
        if task.bases.get(name, image_id) == image_id
    }
    requests = []
    for slot in freezer.find_slots_to_build(tree, settings, rebuild=rebuild):
        reference = _get_pull_reference(slot, tree)
        dockerfile_path = slot.find_dockerfile(tree)
        arguments = slot.get_build_arguments()
        dockerfile_text = b"" if reference else tree.read_file(dockerfile_path or b"") or b""
        base_names = dockerfile.find_images(dockerfile_text, arguments, slot.get_build_target())
        current_bases = {
            name: pinned_bases.get(name) or image_names.find_image_id(name) for name in base_names
        }
        if "" in current_bases and "" not in pinned_bases:
            raise ValueError(f"a FROM of {slot.name} is empty; give its ARG a default")
        moved_bases = [
            name
            for name, image_id in current_bases.items()
            if image_id and image_id != task.bases.get(name, image_id)
        ]
        # A task keeps the base that it was added with, until a rebuild uses the new base.
        bases = {
            name: image_id if rebuild and name in moved_bases else task.bases.get(name, image_id)
            for name, image_id in current_bases.items()
        }
        recipe = to_json([reference, sorted(arguments.items()), slot.get_build_target(), bases])
        inputs = to_bytes(slot.read_platform(tree)) if reference else slot.encode_build_files(tree)
        key = sha256(recipe + inputs)
        timeout = config.get_build_timeout(settings)
        requests.append(ImageRequest(slot, key, reference, arguments, bases, moved_bases, timeout))
    return requests


def schedule_waves(build_plans: Sequence[BuildPlan]) -> Iterator[list[list[BuildPlan]]]:
    """Yield waves of groups that can run concurrently, so that no request runs twice.

    Tasks with the same agent image form a group. Any other image that groups share, such as a
    common sidecar, is built by the first such group, and the other groups are deferred to a later
    wave.
    """
    groups = defaultdict[bytes | str, list[BuildPlan]](list)
    for build_plan in build_plans:
        keys_by_slot = {request.slot.name: request.key for request in build_plan.requests}
        groups[keys_by_slot.get(AGENT_SLOT, build_plan.task.task_id)].append(build_plan)
    queue = list(groups.values())
    attempted_keys = set[bytes]()
    while queue:
        wave = []
        deferred_groups = []
        claimed_keys = set[bytes]()
        for group in queue:
            group_keys = {request.key for build_plan in group for request in build_plan.requests}
            new_keys = group_keys - attempted_keys
            if claimed_keys.isdisjoint(new_keys):
                claimed_keys |= new_keys
                wave.append(group)
            else:
                deferred_groups.append(group)
        yield wave
        queue = deferred_groups
        attempted_keys |= claimed_keys


def _get_pull_reference(slot: ImageSlot, tree: TaskTree) -> str | None:
    """Return the image to pull, or None if the slot can be built.

    Raise ValueError if neither is possible.
    """
    if slot.is_external:
        raise ValueError(f"another compose file also configures {slot.name}")
    if reference := slot.resolve_reference(tree):
        if "$" in reference:
            raise ValueError(f"the image of {slot.name} is {reference}, which has no default")
        return reference
    if slot.resolve_context(tree) is None:
        raise ValueError(f"the build context of {slot.name} is outside the package")
    if not slot.find_dockerfile(tree):
        raise ValueError(f"{slot.name} names no image, and has no Dockerfile in the package")
    if unsupported_keys := slot.find_unsupported_keys():
        raise ValueError(
            f"the build of {slot.name} has `{unsupported_keys[0]}`, which only compose supports"
        )
    if slot.has_guessed_build():
        raise ValueError(
            f"{slot.name} was frozen in another store, which removed its compose `build`; "
            "add the task's source, or write that block again"
        )
    return None


def _find_imported_bases(
    workspace: Workspace, task_ids: Collection[str]
) -> dict[str, dict[str, str]]:
    """Return the imported bases that differ from what their names resolved to in the store.

    The result contains image ids by task id, and then by the name in a FROM.

    These bases take precedence over tags. A frozen task records no bases, so they are read from the
    revision of its last import.
    """
    catalog = workspace.catalog
    history = workspace.history
    bases_by_task = dict[str, dict[str, str]]()
    for revision in history.list_revisions([history.read_refs().main]):
        if revision.action == "import" and len(bases_by_task) < len(task_ids):
            image_names = catalog.load_image_names(revision)
            entries = catalog.find_changed_entries(history.read_parent(revision), revision)
            for task_id, (task, _) in entries.items():
                if task_id in task_ids and task_id not in bases_by_task and task.bases:
                    bases_by_task[task_id] = {
                        name: image_id
                        for name, image_id in task.bases.items()
                        if image_names.find_image_id(name) != image_id
                    }
    return {task_id: task_bases for task_id, task_bases in bases_by_task.items() if task_bases}
