"""Add remotes, and resolve a name or URL to a remote."""

import os
from pathlib import Path

from forgestore.errors import ForgestoreError, NotFoundError, UsageError, format_suggestion
from forgestore.operations.workspace import Workspace
from forgestore.operations.workspace.configured_remotes import DEFAULT_REMOTE, list_remotes
from forgestore.remote.remote import Remote
from forgestore.remote.url import normalize_url_for_config
from forgestore.storage import config
from forgestore.storage.layout import is_store


def add_remote(workspace: Workspace, name: str, url: str | os.PathLike[str]) -> str:
    if not config.REMOTE_NAME_PATTERN.fullmatch(name):
        raise UsageError(f"{name!r} is not a valid remote name", "use letters, digits, - and _")
    address = normalize_url_for_config(url)
    require_not_store(address)
    with workspace.history.lock_refs():
        existing_address = config.load_config(workspace.config_file).remotes.get(name, address)
        if existing_address != address:
            hint = f"change it with `forgestore config remotes.{name} URL`"
            raise ForgestoreError(f"the remote {name} is already {existing_address}", hint)
        config.set_value(workspace.config_file, f"remotes.{name}", address)
    return address


def resolve_remote(workspace: Workspace, name: str | os.PathLike[str] | None) -> Remote:
    """Return the remote whose name or URL is `name`, or the default remote if it is None."""
    urls = workspace.config.remotes
    if name is None:
        if DEFAULT_REMOTE not in urls and len(urls) != 1:
            hint = (
                f"specify one, or set the default with `forgestore remote add {DEFAULT_REMOTE} URL`"
            )
            raise NotFoundError("there is no default remote", hint)
        remote = list_remotes(workspace.config)[0]
    elif isinstance(name, str) and name in urls:
        remote = Remote(urls[name])
    elif (
        isinstance(name, str)
        and config.REMOTE_NAME_PATTERN.fullmatch(name)
        and not os.path.isdir(name)
    ):
        # A mistyped name must not create a directory and appear to be a successful push.
        message = f"there is no remote {name}{format_suggestion(name, urls)}"
        raise NotFoundError(message, f"add it with `forgestore remote add`, or write ./{name}")
    else:
        remote = Remote(name)
    require_not_store(remote.url)
    return remote


def require_not_store(url: str) -> None:
    """Reject a store as a remote. It has packs too, but its `gc` may delete them."""
    if os.path.isabs(url) and is_store(Path(url)):
        hint = "push that store to a new directory, and use that directory as the remote"
        raise ForgestoreError(f"{url} is a store, not a remote", hint)
