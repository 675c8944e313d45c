"""Create packages, run commands and snapshot directories, independently of the code under test."""

import io
import json
import os
import stat
import subprocess
import sys
import tarfile
from pathlib import Path

PROJECT_ROOT = Path(__file__).parents[2]


def make_task(directory, files=None, metadata=""):
    """Write a valid package. `files` adds or replaces files; a value of None omits that file."""
    name = os.fsencode(directory.name)
    default_files = {
        "task.toml": f'version = "1.0"\n\n[metadata]\n{metadata}\n',
        "instruction.md": b"Solve %s.\n" % name,
        "environment/Dockerfile": "FROM scratch\n",
        "tests/test.sh": "#!/bin/sh\necho 1 > /logs/verifier/reward.txt\n",
        "solution/solve.sh": b"#!/bin/sh\n# the answer to %s\n" % name,
    }
    for path, data in (default_files | (files or {})).items():
        if data is not None:
            file = directory / path
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(data.encode() if isinstance(data, str) else data)
            file.chmod(0o755 if path.endswith(".sh") else 0o644)
    return directory


def make_tar(files, mtime=0, tar_format=tarfile.GNU_FORMAT):
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w", format=tar_format) as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            member.mtime = mtime
            archive.addfile(member, io.BytesIO(data))
    return buffer.getvalue()


def snapshot_directory(directory):
    """Return the file type and content of every entry below `directory`, by relative path."""
    entries = {}
    for parent, directories, files in os.walk(directory):
        for path in (Path(parent, name) for name in directories + files):
            mode = path.lstat().st_mode
            if stat.S_ISLNK(mode):
                value = "link", os.readlink(path)
            elif stat.S_ISREG(mode):
                value = "exec" if mode & stat.S_IXUSR else "file", path.read_bytes()
            else:
                value = "folder" if stat.S_ISDIR(mode) else "special", None
            entries[str(path.relative_to(directory))] = value
    return entries


def build_command_line(*arguments):
    return [sys.executable, "-m", "forgestore_cli", *map(os.fspath, arguments)]


def run_cli(*arguments, status=0, **options):
    """Run the CLI in a subprocess, and assert its exit status unless `status` is None."""
    process = subprocess.run(
        build_command_line(*arguments),
        capture_output=True,
        encoding="utf-8",
        errors="surrogateescape",
        timeout=120,
        **options,
    )
    assert "Traceback" not in process.stderr, process.stderr
    assert status in (None, process.returncode), (
        process.returncode,
        process.stdout,
        process.stderr,
    )
    return process


def run_cli_json(*arguments, **options):
    return json.loads(run_cli(*arguments, "--json", **options).stdout)


def run_git(directory, *arguments):
    process = subprocess.run(["git", "-C", directory, *arguments], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout
