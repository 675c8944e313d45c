"""The backend for a local or mounted directory."""

import os

from forgestore.errors import ForgestoreError
from forgestore.storage.backend import LocalBackend

_EXPECTED_NAMES = ("heads", "history", "packs", "lost+found")


class DirectoryBackend(LocalBackend):
    def prepare_for_writes(self) -> None:
        names = os.listdir(self.root) if self.root.exists() else []
        unexpected_names = [
            name for name in names if name not in _EXPECTED_NAMES and not name.startswith(".")
        ]
        if unexpected_names and "heads" not in names:
            message = f"{self.root} is not empty, and is not a remote"
            raise ForgestoreError(message, "specify a new or empty directory")
