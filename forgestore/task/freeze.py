"""Resolve a package's image slots to stored images, and write their names into its copy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from msgspec import structs

from forgestore.base.encoding import to_json
from forgestore.task import compose, config, dockerfile
from forgestore.task.image_slots import GUESSED_BUILD_KEY, ImageSlot, find_image_slots
from forgestore.task.record import AGENT_SLOT, ImageBinding, ImageDeclaration
from forgestore.task.tree import TaskTree


@dataclass(frozen=True)
class FreezePlan:
    """A task's image bindings, the files to replace in it, and the slots that have no image.

    `has_any_image` is true if the store has, or had, an image for at least one slot.
    """

    bindings: tuple[ImageBinding, ...] = ()
    lapsed_bindings: tuple[ImageBinding, ...] = ()
    bases: dict[str, str] = field(default_factory=dict)
    env_id: str | None = None
    edits: dict[bytes, bytes] = field(default_factory=dict)
    unbound_slots: tuple[str, ...] = (AGENT_SLOT,)
    has_any_image: bool = False


@dataclass(frozen=True)
class Freezer:
    """Binds the image slots of one task to stored images.

    `lookup_image` maps any image name to a stored id, and `get_frozen_name` maps an id to its
    frozen name. `provided_images` has the images that were supplied or built for some slots.
    `previous_bindings` has the current bindings of the pool's task, followed by its lapsed
    bindings. `sealed_image`, if set, replaces the agent's image.
    """

    lookup_image: Callable[[str], str | None]
    get_frozen_name: Callable[[str], str]
    provided_images: Mapping[str, str]
    previous_bindings: Sequence[ImageBinding] = ()
    sealed_image: str | None = None

    def create_plan(self, tree: TaskTree, settings: Mapping[str, Any]) -> FreezePlan:
        """Return the freeze plan for a package. Raise `ValueError` if a file is invalid."""
        current_slots = find_image_slots(tree, settings)
        resolved_slots = [self._resolve_slot(slot, tree) for slot in current_slots]
        agent_slot, agent_binding = resolved_slots[0]
        if self.sealed_image and agent_binding:
            resolved_slots[0] = agent_slot, structs.replace(agent_binding, image=self.sealed_image)
        has_any_image = any(binding for _, binding in resolved_slots)
        if not all(binding for _, binding in resolved_slots):
            # An unbuilt task remains unchanged, except for the images provided for it.
            resolved_slots = [
                (slot, binding if binding and binding.inputs else None)
                for slot, binding in resolved_slots
            ]
        bindings = {binding.slot: binding for _, binding in resolved_slots if binding}
        target_slots = [
            self._freeze_slot(slot, binding.image) if binding else slot
            for slot, binding in resolved_slots
        ]
        bases = {
            slot.name: self._resolve_bases(slot, tree)
            for slot, binding in resolved_slots
            if not binding
        }
        lapsed_bindings = tuple(
            binding
            for binding in self.previous_bindings
            if binding.inputs and binding != bindings.get(binding.slot)
        )
        base_images = {
            name: image for slot_bases in bases.values() for name, image in slot_bases if image
        }
        has_lapsed_image = any(binding.slot in bases for binding in lapsed_bindings)
        _, final_base = bases[AGENT_SLOT][-1] if bases.get(AGENT_SLOT) else (None, None)
        return FreezePlan(
            bindings=tuple(bindings.values()),
            lapsed_bindings=lapsed_bindings,
            bases=base_images,
            env_id=bindings[AGENT_SLOT].image if AGENT_SLOT in bindings else final_base,
            edits=compute_edits(tree, current_slots, target_slots),
            unbound_slots=tuple(bases),
            has_any_image=has_any_image or has_lapsed_image,
        )

    def find_slots_to_build(
        self, tree: TaskTree, settings: Mapping[str, Any], *, rebuild: bool
    ) -> list[ImageSlot]:
        """Return the unfrozen slots that have no image, or that `rebuild` builds again."""
        slots = find_image_slots(tree, settings)
        resolved_slots = (self._resolve_slot(slot, tree) for slot in slots)
        return [
            slot
            for slot, binding in resolved_slots
            if binding is None
            or (rebuild and slot.find_dockerfile(tree) and not slot.resolve_reference(tree))
        ]

    def _resolve_slot(
        self, slot: ImageSlot, tree: TaskTree
    ) -> tuple[ImageSlot, ImageBinding | None]:
        """Return `slot` as its author declared it, and its binding if it has an image."""
        slot_bindings = [binding for binding in self.previous_bindings if binding.slot == slot.name]
        names = slot.declaration.docker_image, slot.declaration.image
        named_bindings = (
            binding for binding in slot_bindings if self.get_frozen_name(binding.image) in names
        )
        named_binding = next(named_bindings, None)
        unfrozen_slot = self._unfreeze_slot(slot, named_binding) if named_binding else slot
        if provided_image := self.provided_images.get(unfrozen_slot.name):
            if unfrozen_slot.is_external:
                raise ValueError("another compose file defines its main service")
            return unfrozen_slot, _bind_built_image(unfrozen_slot, provided_image, tree)
        if (
            named_binding
            and not named_binding.inputs
            and unfrozen_slot.declaration == named_binding.declared
        ):
            # It names this image, even if the tag has since moved.
            return unfrozen_slot, named_binding
        was_built = any(binding.inputs for binding in slot_bindings)
        inputs_digest = unfrozen_slot.compute_inputs_digest(tree) if was_built else ""
        for candidate in (named_binding, *slot_bindings):
            if candidate and candidate.inputs == inputs_digest:
                return unfrozen_slot, candidate
        reference = unfrozen_slot.resolve_reference(tree)
        image = self.lookup_image(reference) if reference else None
        if not image:
            return unfrozen_slot, None
        if reference == self.get_frozen_name(image) and unfrozen_slot.find_dockerfile(tree):
            # A checkout of another store: the image was built from its Dockerfile, which may be
            # edited later. If its service was frozen too, the original `build` is unknown.
            is_service_frozen = unfrozen_slot.declaration.image == reference
            build = {"context": ".", GUESSED_BUILD_KEY: True} if is_service_frozen else None
            guessed_binding = ImageBinding(
                unfrozen_slot.name, image, None, ImageDeclaration(build=build)
            )
            build_slot = self._unfreeze_slot(unfrozen_slot, guessed_binding)
            return build_slot, _bind_built_image(build_slot, image, tree)
        image_binding = ImageBinding(unfrozen_slot.name, image, None, unfrozen_slot.declaration)
        return unfrozen_slot, image_binding

    def _unfreeze_slot(self, slot: ImageSlot, binding: ImageBinding) -> ImageSlot:
        """Revert the values that freezing wrote to `slot`, and keep later edits."""
        current_fields = structs.asdict(slot.declaration)
        image_name = self.get_frozen_name(binding.image)
        original_slot = replace(slot, declaration=binding.declared)
        frozen_fields = structs.asdict(self._freeze_slot(original_slot, binding.image).declaration)
        edited_fields = {
            key: value
            for key, value in current_fields.items()
            if value not in (frozen_fields[key], image_name)
        }
        return replace(slot, declaration=structs.replace(binding.declared, **edited_fields))

    def _freeze_slot(self, slot: ImageSlot, image: str) -> ImageSlot:
        """Return `slot` with `image` declared under its frozen name.

        The compose file overrides task.toml, so its image keys are replaced too.
        """
        image_name = self.get_frozen_name(image)
        declaration = slot.declaration
        has_compose_keys = declaration.image or declaration.build or declaration.pull_policy
        in_compose = slot.table_path is None or has_compose_keys
        frozen_declaration = ImageDeclaration(
            docker_image=image_name if slot.table_path else None,
            image=image_name if in_compose else None,
            pull_policy="never" if in_compose else None,
        )
        return replace(slot, declaration=frozen_declaration)

    def _resolve_bases(self, slot: ImageSlot, tree: TaskTree) -> list[tuple[str, str | None]]:
        path = None if slot.resolve_reference(tree) else slot.find_dockerfile(tree)
        data = tree.read_file(path) if path else None
        names = dockerfile.find_base_images(
            data or b"", slot.get_build_arguments(), slot.get_build_target()
        )
        return [(name, self.lookup_image(name)) for name in names]


def _bind_built_image(slot: ImageSlot, image: str, tree: TaskTree) -> ImageBinding:
    """Bind `image` to `slot` as the output of the slot's current build inputs."""
    return ImageBinding(slot.name, image, slot.compute_inputs_digest(tree), slot.declaration)


def compute_edits(
    tree: TaskTree, current_slots: Sequence[ImageSlot], target_slots: Sequence[ImageSlot]
) -> dict[bytes, bytes]:
    """Return the new contents, by path, that change `current_slots` to `target_slots`."""
    table_images = {}
    compose_changes = dict[bytes, dict[str, ImageDeclaration]]()
    for slot, target in zip(current_slots, target_slots, strict=True):
        old_declaration = slot.declaration
        new_declaration = target.declaration
        if slot.table_path and old_declaration.docker_image != new_declaration.docker_image:
            table_images[slot.table_path] = new_declaration.docker_image
        old_fields = old_declaration.image, old_declaration.build, old_declaration.pull_policy
        new_fields = new_declaration.image, new_declaration.build, new_declaration.pull_policy
        if old_fields != new_fields:
            compose_changes.setdefault(slot.compose_file, {})[slot.service] = new_declaration
    edits = {
        path: compose.rewrite_services(tree.read_file(path) or b"", to_json(declarations))
        for path, declarations in compose_changes.items()
    }
    if table_images:
        config_data = tree.read_file(config.CONFIG_FILENAME) or b""
        edits[config.CONFIG_FILENAME] = config.set_docker_images(config_data, table_images)
    return edits
