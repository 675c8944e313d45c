"""Apply a seal plan to a running container: upload each new `.git`, then swap them all."""

import os
import posixpath
import shlex
from contextlib import suppress
from itertools import chain

from forgestore.errors import ForgestoreError
from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.protocol import is_within
from forgestore.git.discovery import SEAL_TEMP_PREFIX
from forgestore.image.engine import DockerEngine
from forgestore.leaks.seal.apply import tar
from forgestore.leaks.seal.plan import SealPlan


def apply_plan(
    engine: DockerEngine, container: str, files: LayeredFileSystem, plan: SealPlan
) -> None:
    """Apply `plan` to `container`.

    The swap is a single command, which the engine completes even if this process is killed.
    """
    if not (plan.staged_git_dirs or plan.paths_to_delete):
        return
    staging_name = SEAL_TEMP_PREFIX + os.urandom(4).hex()
    mounts = engine.inspect_container(container).mounts
    changed_paths = [*plan.paths_to_delete, *(git_dir.path for git_dir in plan.staged_git_dirs)]
    for mount in mounts:
        if any(is_within(mount, path) for path in changed_paths):
            message = f"{mount} is a mount, which cannot be replaced"
            raise ForgestoreError(message, "seal the source of the mount instead")
    file_stats = filter(None, map(files.stat, reversed(changed_paths)))
    owner_uid = next((file_stat.uid for file_stat in file_stats), 0)
    # Refuse an image that has no `rm` or `mv` before copying anything into it.
    engine.run_command(container, ["sh", "-ec", "command -v rm; command -v mv"])
    staging_paths = [
        posixpath.join(posixpath.dirname(git_dir.path), staging_name)
        for git_dir in plan.staged_git_dirs
    ]
    try:
        for git_dir in plan.staged_git_dirs:
            archive = chain(tar.encode_git_dir(files, git_dir, staging_name), [tar.END_OF_ARCHIVE])
            engine.copy_to_container(container, posixpath.dirname(git_dir.path), archive)
    except BaseException:
        with suppress(ForgestoreError):
            engine.run_command(container, ["rm", "-rf", "--", *staging_paths], owner_uid)
        raise
    commands = [
        command
        for git_dir, staging_path in zip(plan.staged_git_dirs, staging_paths, strict=True)
        for command in (["rm", "-rf", git_dir.path], ["mv", staging_path, git_dir.path])
    ]
    commands += [["rm", "-rf", path] for path in plan.paths_to_delete]
    engine.run_command(container, ["sh", "-ec", "\n".join(map(shlex.join, commands))], owner_uid)
