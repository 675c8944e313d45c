"""Find the remaining work of an interrupted seal.

A copy is detected by the commits that it shares with the old `.git`, which may no longer exist
on the next run. So before anything changes, a marker is created next to each path to be deleted.
The marker is an empty directory, which git ignores.
"""

import hashlib
import posixpath
from bisect import bisect_left
from collections.abc import Iterable, Iterator

from forgestore.base.encoding import to_bytes
from forgestore.fs.protocol import DirectoryListing, join_path
from forgestore.git.discovery import SEAL_TEMP_PREFIX


def is_temp_path(path: str) -> bool:
    return posixpath.basename(path).startswith(SEAL_TEMP_PREFIX)


def get_marker_path(path: str) -> str:
    directory, name = posixpath.split(path)
    return join_path(directory, SEAL_TEMP_PREFIX + hashlib.sha256(to_bytes(name)).hexdigest()[:32])


def find_stale_paths(listings: Iterable[DirectoryListing]) -> Iterator[str]:
    """Yield the temporary files and markers of an earlier seal, and the paths that it marked."""
    for directory, names in listings:
        index = bisect_left(names, SEAL_TEMP_PREFIX)
        if index < len(names) and names[index].startswith(SEAL_TEMP_PREFIX):
            paths = dict.fromkeys(join_path(directory, name) for name in names)
            yield from (
                path for path in paths if is_temp_path(path) or get_marker_path(path) in paths
            )
