"""The open store that each command works on, and the fetching of content that it is missing."""

from forgestore.operations.workspace.workspace import Workspace

__all__ = ["Workspace"]
