"""The `Store` methods that configure remotes, and push to and pull from them."""

from typing import TYPE_CHECKING

from forgestore.api.base import StoreBase, Strings, StrPath, to_string_list

if TYPE_CHECKING:
    from forgestore.catalog.merge import Side
    from forgestore.operations.sync.pull import Pulled
    from forgestore.operations.sync.push import Pushed


class RemoteMethods(StoreBase):
    def remote_add(self, name: str, url: StrPath) -> str:
        """Add the remote `name`, and return its URL as it was saved."""
        from forgestore.operations.sync import remotes

        with self._open_workspace() as workspace:
            return remotes.add_remote(workspace, name, url)

    def remote_rm(self, name: str, *, force: bool = False) -> str:
        """Remove the remote `name` from the config, and return its URL. The remote is not modified.

        Without `force`, this fails if the store needs content that is unfetched or evicted, and
        that no other configured remote lists.
        """
        from forgestore.operations.sync.remove_remote import remove_remote

        with self._open_workspace() as workspace:
            return remove_remote(workspace, name, force=force)

    def remotes(self) -> dict[str, str]:
        """Return the URL of each configured remote, by name."""
        with self._open_workspace() as workspace:
            return workspace.config.remotes

    def push(
        self, remote: StrPath | None = None, *, restore: bool = False, verify: bool = False
    ) -> Pushed:
        """Push revisions, benches and their content to `remote`, which is a name or a URL.

        A remote that was rolled back is rejected unless `restore` is true. `verify` downloads the
        remote's packs, and uploads the corrupt packs again.
        """
        from forgestore.operations.sync import push, remotes

        with self._open_workspace() as workspace:
            target = remotes.resolve_remote(workspace, remote)
            return push.push_remote(workspace, target, restore=restore, verify=verify)

    def pull(
        self,
        remote: StrPath | None = None,
        *,
        benches: Strings = (),
        everything: bool = False,
        prefer: Side | None = None,
        trust: StrPath | None = None,
    ) -> Pulled:
        """Pull a remote's history, and the content of `benches`.

        With `everything`, pull the content of all revisions.
        """
        from forgestore.operations.sync import pull, remotes

        with self._open_workspace(trust) as workspace:
            source = remotes.resolve_remote(workspace, remote)
            return pull.pull_remote(
                workspace, source, to_string_list(benches), everything=everything, prefer=prefer
            )
