"""Copy only a task's declared artifacts from the agent's container to the verifier's container."""

import posixpath
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from shlex import quote

from forgestore.fs import atomic
from forgestore.image.engine.sandbox import Sandbox
from forgestore.operations.gate.settings import ArtifactSettings


def collect_artifacts(
    container: Sandbox, declared_artifacts: Sequence[str | ArtifactSettings], temp_directory: Path
) -> dict[str, Path]:
    """Return the path of a tar archive for each artifact that exists, by container path."""
    archives = {}
    for declaration in ["/logs/artifacts", *declared_artifacts]:
        artifact = ArtifactSettings(declaration) if isinstance(declaration, str) else declaration
        path = posixpath.normpath(f"/{artifact.source.lstrip('/')}")
        archive_path = atomic.make_temp_path(temp_directory)
        if path == "/":
            continue
        source_path = _apply_excludes(container, path, artifact.exclude)
        if container.download_archive(source_path, archive_path):
            archives[path] = archive_path
    return archives


def upload_artifacts(container: Sandbox, archives: Mapping[str, Path]) -> None:
    """Upload artifacts as Harbor does: owned by root, in a world-writable directory."""
    for path, archive_path in archives.items():
        directory = posixpath.dirname(path)
        variables = {"P": path, "F": directory}
        container.run_command(
            'rm -rf "$P"; mkdir -p "$F"', user="root", workdir="/", environment=variables
        )
        with archive_path.open("rb") as archive:
            container.upload_archive(iter(partial(archive.read, 1 << 20), b""), directory)
        permissions_command = 'chown -hR 0:0 "$P"; [ -d "$P" ] && F=$P; chmod 777 "$F"'
        container.run_command(permissions_command, user="root", workdir="/", environment=variables)


def _apply_excludes(container: Sandbox, path: str, patterns: Sequence[str]) -> str:
    """Return the container path of a copy of `path` without the excluded files.

    As in Harbor, the image's own tar interprets the patterns.
    """
    if not patterns or container.run_command(f"[ -d {quote(path)} ]", user="root") != 0:
        return path
    flags = " ".join(quote(f"--exclude={pattern}") for pattern in patterns)
    copy_path = f"/tmp/forgestore-artifacts{path}"
    command = f'set -o pipefail; mkdir -p "$T" && tar cf - {flags} -C "$F" . | tar xf - -C "$T"'
    if container.run_command(command, user="root", environment={"F": path, "T": copy_path}):
        raise ValueError(f"the image's tar cannot archive the artifact {path} with --exclude")
    return copy_path
