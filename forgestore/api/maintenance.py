"""The `Store` methods for verification, garbage collection and configuration."""

from typing import TYPE_CHECKING

from forgestore.api.base import StoreBase
from forgestore.storage import config

if TYPE_CHECKING:
    from forgestore.operations.maintenance.gc import Collected
    from forgestore.operations.maintenance.verify import Verified


class MaintenanceMethods(StoreBase):
    def verify(self, *, images: bool = False, repair: bool = False) -> Verified:
        """Verify every byte of the store and, with `images`, of the images in the engine.

        `repair` first salvages the valid objects of corrupt packs, and fetches the other objects
        from the configured remotes. Each remaining problem lists the tasks and images to add again.
        """
        from forgestore.operations.maintenance.verify import verify_store

        with self._open_workspace() as workspace:
            if repair:
                from forgestore.operations.maintenance.repair import repair_store

                return repair_store(workspace, images=images)
            return verify_store(workspace, images=images)[0]

    def gc(self, *, dry_run: bool = False, evict: bool = False) -> Collected:
        """Delete content that no revision references, and compact the remaining packs.

        This blocks writers. `evict` also deletes content that a configured remote has, after
        verifying the remote's copy.
        """
        from forgestore.operations.maintenance.gc import collect_garbage

        with self._open_workspace() as workspace:
            return collect_garbage(workspace, dry_run=dry_run, evict=evict)

    def config(self, key: str, value: str | None = None) -> str | None:
        """Return the value of `key` in config.toml, after setting it to `value` if given."""
        from forgestore.remote.url import normalize_url_for_config

        with self._open_workspace() as workspace:
            if value is not None:
                with workspace.history.lock_refs():
                    if key.startswith("remotes."):
                        value = normalize_url_for_config(value)
                    config.set_value(workspace.config_file, key, value)
            return config.get_value(config.load_config(workspace.config_file), key)
