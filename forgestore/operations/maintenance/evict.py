"""Find the content that can be evicted because a remote has a verified copy."""

from collections.abc import Set
from functools import partial

from forgestore.errors import NotFoundError
from forgestore.operations.sync import remotes
from forgestore.operations.workspace import Workspace
from forgestore.operations.workspace.configured_remotes import list_remotes
from forgestore.storage.content.copy import find_corrupt_keys
from forgestore.storage.content.frame import ObjectKey
from forgestore.storage.content.reader import ContentReader


def find_keys_on_remotes(workspace: Workspace, keys: Set[ObjectKey]) -> set[ObjectKey]:
    """Return the subset of `keys` that configured remotes have, after downloading and hashing each.

    An index entry does not prove that a copy is valid, which is required when the only other copy
    is about to be deleted.
    """
    configured_remotes = list_remotes(workspace.config)
    verified_keys = set[ObjectKey]()
    if not configured_remotes:
        hint = "add one with `forgestore remote add`, and push to it"
        raise NotFoundError("there is no remote to fetch evicted content from", hint)
    for remote in configured_remotes:
        remotes.require_not_store(remote.url)
        # The remote's index files must be valid too.
        source = ContentReader(remote.files, cache_directory=None)
        listed_keys = set(filter(source.index.find_location, keys - verified_keys))
        report_progress = partial(workspace.progress, "Reading back")
        verified_keys |= listed_keys - find_corrupt_keys(
            source, listed_keys, workspace.content, report_progress
        )
    return verified_keys
