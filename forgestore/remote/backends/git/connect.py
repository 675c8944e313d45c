"""A git host as a remote: native git history, and packs as LFS files on the `content` branch."""

from forgestore.remote.backend import RemoteBackend
from forgestore.remote.backends.git.content_branch import ContentBranch
from forgestore.remote.backends.git.history_store import GitHistoryStore
from forgestore.remote.history_store import HistoryStore
from forgestore.remote.url import RemoteAddress


def create_git_backend(address: RemoteAddress) -> tuple[RemoteBackend, HistoryStore]:
    """Create the backend and the history store for the git host at `address`."""
    branch = ContentBranch(address)
    return branch, GitHistoryStore(branch)
