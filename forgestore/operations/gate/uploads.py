"""Generate the tar streams that upload a package's directories to a container."""

import tarfile
import time
from collections.abc import Iterator

from forgestore.base.encoding import to_text
from forgestore.fs.tar.splitter import BLOCK_SIZE
from forgestore.task import harbor
from forgestore.task.listing import EntryStreamer
from forgestore.task.tree import TaskTree

_SCRIPT_PATHS = (b"tests/test.sh", b"solution/solve.sh")
_END_OF_ARCHIVE = bytes(2 * BLOCK_SIZE)


def stream_log_directories() -> Iterator[bytes]:
    for name in ("agent", "verifier", "artifacts"):
        yield _encode_header(f"logs/{name}", tarfile.DIRTYPE, 0o777)
    yield _END_OF_ARCHIVE


def stream_directory(
    tree: TaskTree, stream_entry: EntryStreamer, name: bytes, target: str
) -> Iterator[bytes]:
    """Yield a tar stream that copies the package directory `name` to `target` in a container.

    It is extracted at the container's root. An existing `target` keeps its owner and mode.
    """
    scripts = [tree.find_file(path) for path in _SCRIPT_PATHS]
    for path, entry in harbor.iter_uploaded_entries(tree, name):
        member_name = f"{target}/{to_text(path[len(name) + 1 :])}".lstrip("/")
        if entry.digest:
            is_script = entry.kind == "exec" or entry in scripts
            yield _encode_header(
                member_name, tarfile.REGTYPE, 0o755 if is_script else 0o644, entry.size
            )
            yield from map(bytes, stream_entry(entry))
            yield bytes(-entry.size % BLOCK_SIZE)
        elif entry.target:
            yield _encode_header(
                member_name, tarfile.SYMTYPE, 0o777, link_target=to_text(entry.target)
            )
        else:
            yield _encode_header(member_name, tarfile.DIRTYPE, 0o755)
    yield _END_OF_ARCHIVE


def _encode_header(
    name: str, member_type: bytes, mode: int, size: int = 0, link_target: str = ""
) -> bytes:
    info = tarfile.TarInfo(name)
    info.type = member_type
    info.mode = mode
    info.size = size
    info.linkname = link_target
    # For tools such as `make`, an uploaded file must be newer than the image's build outputs.
    info.mtime = int(time.time())
    return info.tobuf(tarfile.PAX_FORMAT, "utf-8")
