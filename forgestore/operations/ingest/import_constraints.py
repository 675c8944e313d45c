"""The images and checksums that an imported layout declares for a package."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from forgestore.base.checksums import CHECKSUMS_FILENAME
from forgestore.base.digest import Digest
from forgestore.image.names import normalize_reference
from forgestore.task import checksums, listing
from forgestore.task.freeze import FreezePlan, Freezer
from forgestore.task.image_slots import find_image_slots
from forgestore.task.record import AGENT_SLOT
from forgestore.task.tree import TaskTree


@dataclass(frozen=True)
class ImportConstraints:
    """The constraints on one imported package.

    `image_ids` contains the only images that the package may use, by name. The package builds on
    `environment_id`, or else runs it, regardless of the name that it uses for that image.
    """

    checksums: Mapping[bytes, Digest] | None = None
    image_ids: Mapping[str, str] = field(default_factory=dict)
    environment_id: str | None = None
    explicit_images: Mapping[str, str] = field(default_factory=dict)

    def constrain_freezer(self, freezer: Freezer) -> Freezer:
        arguments = (
            self._lookup_image,
            freezer.get_frozen_name,
            self.explicit_images,
            freezer.previous_bindings,
            freezer.sealed_image,
        )
        if self.environment_id:
            return _EnvironmentFreezer(*arguments, self.environment_id)
        return Freezer(*arguments)

    def find_violations(self, tree: TaskTree) -> Iterator[tuple[bytes, str]]:
        """Yield the path and reason of each checksum violation.

        If there are checksums, they must cover every file that affects the task's behavior.
        """
        declared_checksums = self.checksums or {}
        for path, digest in declared_checksums.items():
            if (file := tree.find_file(path)) is None:
                yield path, "is in the pool's SHA256SUMS, but missing"
            elif file.digest != digest:
                yield path, "does not match the pool's SHA256SUMS"
        if tree.find_file(CHECKSUMS_FILENAME):
            uncovered_paths = checksums.verify_checksums(tree).uncovered_paths
        elif self.checksums is None:
            uncovered_paths = []
        else:
            uncovered_paths = [file.path for file in listing.get_file_entries(tree.listing)]
        for path in uncovered_paths:
            is_result_file = path.partition(b"/")[0] in (b"runs", b"GATE.json")
            if path not in declared_checksums and not is_result_file:
                yield path, "is not covered by any SHA256SUMS"

    def _lookup_image(self, name: str) -> str | None:
        return self.image_ids.get(name) or self.image_ids.get(normalize_reference(name) or name)


@dataclass(frozen=True)
class _EnvironmentFreezer(Freezer):
    environment_id: str = ""

    def create_plan(self, tree: TaskTree, settings: Mapping[str, Any]) -> FreezePlan:
        """Use the environment as the last stage's base, unless a FROM already refers to it."""
        bases = dict(self._resolve_bases(find_image_slots(tree, settings)[0], tree)[::-1])
        if not bases:
            return Freezer.create_plan(
                replace(self, provided_images={AGENT_SLOT: self.environment_id}), tree, settings
            )
        if self.environment_id in bases.values():
            return super().create_plan(tree, settings)
        base_name = min(bases, key=lambda name: name == "scratch")
        freezer = replace(
            self,
            lookup_image=lambda reference: (
                self.environment_id if reference == base_name else self.lookup_image(reference)
            ),
        )
        return Freezer.create_plan(freezer, tree, settings)
