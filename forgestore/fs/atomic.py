"""Atomic, durable writes and file locks. A file is renamed only after its data is on disk."""

import errno
import fcntl
import os
import shutil
import stat
import sys
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

TEMP_PREFIX = "tmp-"
_OUTPUT_TEMP_PREFIX = ".forgestore-draft-"
_GROUP_SHARED_MODE = stat.S_ISGID | stat.S_IRWXG


def make_temp_path(directory: Path, prefix: str = TEMP_PREFIX) -> Path:
    return directory / f"{prefix}{os.urandom(8).hex()}"


def _grant_group_access(path: Path, mode_bits: int) -> None:
    """Add `mode_bits` to `path` if its directory is group-shared, overriding the user's umask."""
    if path.parent.stat().st_mode & _GROUP_SHARED_MODE == _GROUP_SHARED_MODE:
        with suppress(PermissionError):  # owned by another user, or chmod is unsupported
            path.chmod(stat.S_IMODE(path.stat().st_mode) | mode_bits)


def write_all(descriptor: int, data: bytes | memoryview) -> None:
    """Write all of `data`, continuing after short writes such as those on a nearly full disk."""
    bytes_written = os.write(descriptor, data)
    while bytes_written < len(data):
        bytes_written += os.write(descriptor, data[bytes_written:])


def write_new_file(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Create `path` and write `chunks` to it, without fsync."""
    descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    try:
        for chunk in chunks:
            write_all(descriptor, chunk)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        os.close(descriptor)


def fsync_path(path: Path) -> None:
    """Flush a file's data, or a directory's entries, to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if sys.platform == "darwin":  # macOS's fsync does not flush the drive's cache
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)


@contextmanager
def create_temp_file(
    directory: Path, chunks: Iterable[bytes | memoryview], prefix: str = TEMP_PREFIX
) -> Iterator[Path]:
    """Yield the path of a new temporary file, and delete it on exit unless it was renamed."""
    temp_path = make_temp_path(directory, prefix)
    try:
        write_new_file(temp_path, chunks)
        _grant_group_access(temp_path, stat.S_IRGRP)
        yield temp_path
    finally:
        temp_path.unlink(missing_ok=True)


def write_file(path: Path, chunks: Iterable[bytes | memoryview], *, durable: bool = True) -> None:
    """Replace `path` atomically.

    Use `durable=False` only for caches, which are verified on read.
    """
    with create_temp_file(path.parent, chunks) as temp_path:
        if durable:
            fsync_path(temp_path)
        os.replace(temp_path, path)
    if durable:
        fsync_path(path.parent)


@contextmanager
def stage_output_file(path: Path, chunks: Iterable[bytes | memoryview] = ()) -> Iterator[Path]:
    """Yield a temporary file, and rename it to the output file `path` on exit, without fsync.

    `gc` never cleans directories outside a store, so each call deletes the stale temporary files of
    killed commands. Their names identify the host and the process. A lock is not used because on
    SMB it would block this command's own workers.
    """
    prefix = f"{_OUTPUT_TEMP_PREFIX}{zlib.crc32(os.fsencode(os.uname().nodename)):08x}-"
    for stale_path in path.parent.glob(f"{prefix}[1-9]*-*"):
        with suppress(OSError, ValueError, OverflowError):  # the file belongs to another owner
            if not _is_process_running(int(stale_path.name.removeprefix(prefix).partition("-")[0])):
                stale_path.unlink()
    with create_temp_file(path.parent, chunks, f"{prefix}{os.getpid()}-") as temp_path:
        yield temp_path
        os.replace(temp_path, path)


def write_output_file(path: Path, chunks: Iterable[bytes | memoryview]) -> None:
    """Write an output file outside a store atomically, without fsync."""
    with stage_output_file(path, chunks):
        pass


def _is_process_running(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def create_file(path: Path, data: bytes) -> bool:
    """Create `path` atomically, or return False if it exists. This needs no lock, even on NFS."""
    with create_temp_file(path.parent, [data]) as temp_path:
        fsync_path(temp_path)
        try:
            os.link(temp_path, path)
        except FileExistsError:
            return False
    fsync_path(path.parent)
    return True


def move_files(files: Iterable[Path], directory: Path) -> None:
    """Move already synced `files` into `directory`, and fsync it."""
    for file in files:
        os.replace(file, directory / file.name)
    fsync_path(directory)


def remove_files(directory: Path, names: Sequence[str]) -> None:
    for name in names:
        (directory / name).unlink(missing_ok=True)
    if names:
        fsync_path(directory)


def make_directory(path: Path, *, share: bool = True) -> None:
    """Create a directory and any missing parents. With `share=False`, only the umask sets modes."""
    if not path.is_dir():
        make_directory(path.parent, share=share)
        path.mkdir(exist_ok=True)
        if share:
            _grant_group_access(path, _GROUP_SHARED_MODE)
        fsync_path(path.parent)


def is_writable(directory: Path) -> bool:
    """Return whether both the permissions and the mount options allow writing to `directory`."""
    return os.access(directory, os.W_OK, effective_ids=True)


def compute_total_size(path: Path) -> int:
    """Return the size of a file or a directory tree, skipping deleted and unreadable entries."""
    try:
        if path.is_dir():
            return sum(map(compute_total_size, path.iterdir()))
        return path.stat().st_size
    except FileNotFoundError, PermissionError:
        return 0


@contextmanager
def create_temp_directory(parent: Path) -> Iterator[Path]:
    """Yield a new temporary directory under `parent`, and delete it on exit."""
    directory = make_temp_path(parent)
    make_directory(parent)
    directory.mkdir()
    try:
        _grant_group_access(directory, _GROUP_SHARED_MODE)
        yield directory
    finally:
        shutil.rmtree(directory, ignore_errors=True)


@contextmanager
def acquire_lock(path: Path, *, shared: bool = False) -> Iterator[int]:
    """Lock the file `path`, blocking if necessary, and yield its descriptor.

    The kernel releases the lock when the process exits, so the lock is never stale.
    """
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        if not os.fstat(descriptor).st_mode & stat.S_IWGRP:
            _grant_group_access(path, stat.S_IRGRP | stat.S_IWGRP)
        fcntl.flock(descriptor, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
        try:
            yield descriptor
        finally:  # close() alone would leave the lock held by any child forked meanwhile
            fcntl.flock(descriptor, fcntl.LOCK_UN)
    finally:
        os.close(descriptor)


def swap_directories(source_path: Path, target_path: Path) -> bool:
    """Swap two directories atomically. Return False if the file system does not support it."""
    import ctypes

    libc = ctypes.CDLL(None, use_errno=True)
    at_fdcwd = -100
    exchange_flag = 2
    source_bytes = bytes(source_path)
    target_bytes = bytes(target_path)
    if hasattr(libc, "renameat2"):
        status = libc.renameat2(at_fdcwd, source_bytes, at_fdcwd, target_bytes, exchange_flag)
    elif hasattr(libc, "renamex_np"):
        status = libc.renamex_np(source_bytes, target_bytes, exchange_flag)
    else:
        return False
    error_code = ctypes.get_errno()
    if status and error_code not in (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP, errno.EXDEV):
        raise OSError(error_code, os.strerror(error_code), str(target_path))
    return not status
