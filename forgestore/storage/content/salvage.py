"""Copy the valid objects of corrupt packs into new packs, and remove the corrupt packs."""

from collections.abc import Iterable, Set
from contextlib import suppress
from pathlib import Path

from forgestore.base.digest import Digest
from forgestore.errors import AbsentError, DamageError
from forgestore.fs import atomic
from forgestore.storage.content.frame import ObjectKey, compute_key
from forgestore.storage.content.index import PACKS_DIRECTORY
from forgestore.storage.content.packer import EncodedPack, Packer
from forgestore.storage.content.quarantine import Quarantine, QuarantinedPack
from forgestore.storage.content.reader import ContentReader
from forgestore.storage.content.recipe import Recipe


def salvage_packs(
    content_reader: ContentReader, packs: Set[str], quarantine: Quarantine, temp_root: Path
) -> None:
    """Quarantine `packs` and recover objects from them and from previously quarantined packs.

    The caller must hold the exclusive lock. A pack is removed only after its readable objects are
    stored in a new pack.
    """
    directory = Path(content_reader.backend.get_location(PACKS_DIRECTORY))
    if packs:
        files = (directory / f"{pack}{suffix}" for pack in packs for suffix in (".pack", ".idx"))
        quarantine.add_files(filter(Path.exists, files), temp_root)
    salvager = _Salvager(content_reader, packs)
    salvager.recover_objects(quarantine)
    salvager.verify_recipes()
    for suffix in (".idx", ".pack"):
        atomic.remove_files(directory, [pack + suffix for pack in sorted(salvager.corrupt_packs)])
    content_reader.reload_index()
    salvager.verify_recipes()  # retry, now that no corrupt copy of a part shadows the valid copy


class _Salvager:
    """Copies the readable objects of quarantined packs into new packs.

    `corrupt_packs` names the packs to remove. A recipe from a corrupt frame is stored only after
    `verify_recipes` verifies it.
    """

    def __init__(self, content_reader: ContentReader, corrupt_packs: Set[str]) -> None:
        self._content = content_reader
        self.corrupt_packs = set(corrupt_packs)
        self._unverified_recipes: list[Recipe] = []

    def recover_objects(self, quarantine: Iterable[QuarantinedPack]) -> None:
        packer = Packer(self._write_pack)
        recovered_keys = set[ObjectKey]()
        index = self._content.reload_index()
        corrupt_packs = set(self.corrupt_packs)
        for frame in (frame for pack in quarantine for frame in pack.recover_frames()):
            for key, stored_object in frame.objects.items():
                location = index.find_location(key)
                if key in recovered_keys or (location and location[0].pack not in corrupt_packs):
                    continue
                if isinstance(stored_object, Recipe) and not frame.is_intact:
                    self._unverified_recipes.append(stored_object)
                else:
                    recovered_keys.add(key)
                    packer.add_object(key, stored_object, is_metadata=frame.is_metadata)
            packer.mark_boundary()
        packer.close()
        self._content.reload_index()

    def verify_recipes(self) -> None:
        """Store each unverified recipe that rebuilds its file correctly."""
        packer = Packer(self._write_pack)
        verified_digests = set[Digest]()
        for recipe in self._unverified_recipes:
            with suppress(AbsentError, DamageError):
                self._content.verify_recipe(recipe)
                packer.add_object(compute_key(recipe), recipe, is_metadata=True)
                verified_digests.add(recipe.digest)
        packer.close()
        self._unverified_recipes = [
            recipe for recipe in self._unverified_recipes if recipe.digest not in verified_digests
        ]
        self._content.reload_index()

    def _write_pack(self, pack: EncodedPack) -> None:
        pack.write_to(self._content.backend)
        self.corrupt_packs.discard(pack.name)  # the new pack may have the same hash and name
