"""Commit the current directory to $GIT_DIR with `git fast-import`, git's fastest import."""

import os
import stat
import subprocess
import sys
from collections.abc import Iterator

COMMIT = b"commit refs/heads/main\ncommitter bench <bench@example.com> 0 +0000\ndata 0\n"
# Adjacent files are unrelated, so searching for deltas between them would waste time.
FAST_IMPORT = ["git", "fast-import", "--quiet", "--depth=0"]


def generate_file_commands(directory: bytes, prefix: bytes = b"") -> Iterator[bytes]:
    """Yield one command for each file below `directory`, with the file's bytes inline."""
    for entry in os.scandir(directory):
        path = prefix + entry.name
        if entry.is_dir():
            yield from generate_file_commands(entry.path, path + b"/")
            continue
        mode = 0o755 if entry.stat().st_mode & stat.S_IXUSR else 0o644
        with open(entry.path, "rb", buffering=0) as file:
            data = file.read()
        yield b"M %o inline %s\ndata %d\n%s\n" % (mode, path, len(data), data)


def main() -> int:
    """Stream the directory to git, and return git's exit status."""
    with subprocess.Popen(FAST_IMPORT, stdin=subprocess.PIPE, bufsize=1 << 16) as git:
        assert git.stdin is not None
        git.stdin.write(COMMIT)
        git.stdin.writelines(generate_file_commands(b"."))
    return git.returncode


if __name__ == "__main__":
    sys.exit(main())
