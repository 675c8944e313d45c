"""Configure a store's trusted signers, and verify history against them."""

import os
from pathlib import Path

from forgestore.errors import DamageError
from forgestore.fs import atomic
from forgestore.git.signing import allowed_signers
from forgestore.operations.workspace import Workspace
from forgestore.storage.history import signature_check
from forgestore.storage.history.repository import RefSnapshot


def set_trusted_signers(workspace: Workspace, signers_file: str | os.PathLike[str]) -> None:
    """Replace the trusted signers, and verify the store's existing history against them.

    The signers remain saved if verification fails, so that retrying without them does not bypass
    it. A store in the user's cache is shared by unrelated commands and may be deleted, so it does
    not save them.
    """
    workspace.signers = signers = allowed_signers.load_allowed_signers(Path(signers_file))
    if not workspace.is_cached():
        atomic.write_file(workspace.signers_file, [signers.text.encode()])
    verify_trust(workspace, RefSnapshot())


def verify_trust(workspace: Workspace, incoming_refs: RefSnapshot) -> None:
    """Raise `DamageError` unless trusted signatures cover all of the history."""
    signers = workspace.signers
    cache_path = workspace.cache_directory / "vouched"
    if not signers:
        return
    problems = signature_check.find_signature_problems(
        workspace.history, signers, incoming_refs, cache_path
    )
    if problems:
        hint = "to trust other keys, pass --trust with a file that also lists them"
        if signers.path == workspace.signers_file:  # a rejected clone has no such file
            hint += f"; the store requires signatures while it has {workspace.signers_file}"
        raise DamageError("found history that no trusted signer has signed", hint, problems)
