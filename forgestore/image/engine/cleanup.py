"""Name temporary engine resources after their owner process, and remove orphaned resources."""

import fcntl
import os
import re
import socket
import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from forgestore.base.digest import sha256
from forgestore.errors import ForgestoreError
from forgestore.image.engine import client
from forgestore.image.engine.client import DockerEngine, translate_engine_errors

OWNER_LABEL = "forgestore.owner"
_TEMP_REPOSITORY = "localhost/forgestore-temporary"
_PREEXISTING_SUFFIX = "-borrowed"
_STEP_PATTERN = re.compile(
    rb"^(?:Step .* : FROM .*\n.*| ---> (Running in )?([0-9a-f]{12}))$", re.MULTILINE
)


def get_owner_id() -> str:
    return f"{_compute_machine_id()}-{os.getpid()}"


def make_temp_tag() -> str:
    return f"{_TEMP_REPOSITORY}:{get_owner_id()}-{os.urandom(6).hex()}"


@contextmanager
def lock_image(image_id: str) -> Iterator[None]:
    """Hold an exclusive lock on `image_id` for the duration of the block.

    An image is untagged while it is loaded or removed, and would be mistaken for a user's image.
    """
    path = Path(tempfile.gettempdir(), f"forgestore-images-{os.getuid()}.lock")
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW, 0o600), "wb") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1, int(image_id[-7:], 16))  # one byte per image
        yield


def tag_existing_image(engine: DockerEngine, image_ids: Iterable[str]) -> str | None:
    """Add and return a temporary tag if the engine has an image with one of `image_ids`."""
    image = next(filter(None, map(engine.inspect_image, image_ids)), None)
    if image is None:
        return None
    # The containerd store lists a digest reference for each tag.
    is_untagged = all(
        reference.endswith(_PREEXISTING_SUFFIX) or reference.startswith(f"{_TEMP_REPOSITORY}@")
        for reference in image.names
    )
    temp_tag = make_temp_tag() + (_PREEXISTING_SUFFIX if is_untagged else "")
    with suppress(ForgestoreError), translate_engine_errors(f"the engine cannot tag {image.id}"):
        engine.api.tag(image.id, *temp_tag.rsplit(":", 1))  # fails if it was just removed
    return temp_tag


def remove_tag(engine: DockerEngine, name: str) -> None:
    """Remove the tag `name`, and its image if that was the last tag.

    An image that was untagged before `tag_existing_image` tagged it is retained.
    """
    from docker.errors import APIError, NotFound

    with translate_engine_errors(f"the engine cannot remove {name}"), suppress(NotFound):
        if name.startswith(_TEMP_REPOSITORY) and name.endswith(_PREEXISTING_SUFFIX):
            # Removing the last tag deletes the image, so move the tag to an empty image first.
            # Importing directly onto the tag would make the containerd store delete the image too.
            empty_image_tag = make_temp_tag()
            engine.api.import_image_from_data(bytes(1024), *empty_image_tag.rsplit(":", 1))
            engine.api.tag(empty_image_tag, *name.rsplit(":", 1))
            engine.api.remove_image(empty_image_tag)
        try:
            engine.api.remove_image(name)
        except APIError:  # a concurrent build of the same image has just removed it
            engine.api.remove_image(name)


def get_steps_log_path(tag: str) -> Path:
    """Return the path for the legacy builder's output, the only record of the images it built."""
    return Path(tempfile.gettempdir(), _get_steps_log_prefix() + tag.rpartition(":")[2])


def remove_intermediate_images(engine: DockerEngine, tag: str) -> None:
    """Remove the untagged stage and step images that the legacy builder created for `tag`."""
    path = get_steps_log_path(tag)
    with suppress(FileNotFoundError, PermissionError):
        for is_container, short_id in reversed(_STEP_PATTERN.findall(path.read_bytes())):
            with suppress(ForgestoreError):  # another image depends on it
                if is_container:
                    _wait_for_removal(engine, short_id.decode())
                elif short_id:
                    image = engine.inspect_image(short_id.decode())
                    if image and not image.names:
                        remove_tag(engine, image.id)
        path.unlink()


def _wait_for_removal(engine: DockerEngine, container: str) -> None:
    """Wait for the engine to remove a step's container, which it does after the CLI exits."""
    with translate_engine_errors(f"the container {container} was not removed"):
        engine.api.wait(container, timeout=10, condition="removed")


def _get_steps_log_prefix() -> str:
    engine_name = os.environ.get("DOCKER_HOST") or client.get_context_name()
    return f"forgestore-steps-{sha256(os.fsencode(engine_name)).hex()[:12]}-"


def remove_container(engine: DockerEngine, container: str) -> None:
    from docker.errors import NotFound

    message = f"the engine cannot remove the container {container}"
    with translate_engine_errors(message), suppress(NotFound):
        engine.api.remove_container(container, v=True, force=True)


def remove_orphaned_resources(engine: DockerEngine) -> None:
    """Remove the containers and images whose owner process on this host has exited."""
    with translate_engine_errors("the engine cannot list its containers and images"):
        containers = engine.api.containers(all=True, filters={"label": OWNER_LABEL})
        images = engine.api.images(name=_TEMP_REPOSITORY)
    for container in containers:
        if _has_owner_exited(container["Labels"][OWNER_LABEL]):
            with suppress(ForgestoreError):  # another process may be removing it
                remove_container(engine, container["Id"])
    for path in Path(tempfile.gettempdir()).glob(f"{_get_steps_log_prefix()}*"):
        if _has_owner_exited(tag := path.name.removeprefix(_get_steps_log_prefix())):
            remove_intermediate_images(engine, tag)
    for name in (name for image in images for name in image["RepoTags"] or ()):
        if name.startswith(f"{_TEMP_REPOSITORY}:") and _has_owner_exited(name.rpartition(":")[2]):
            with suppress(ForgestoreError):
                remove_tag(engine, name)


def _compute_machine_id() -> str:
    """Return an id that is unique to this host name and PID namespace."""
    namespace = os.readlink("/proc/self/ns/pid") if sys.platform == "linux" else ""
    return sha256(f"{socket.gethostname()} {namespace}".encode()).hex()[:12]


def _has_owner_exited(name: str) -> bool:
    match = re.match(f"{_compute_machine_id()}-([0-9]{{1,9}})", name)
    if match is None:
        return False
    try:
        os.kill(int(match[1]), 0)
        return sys.platform == "linux" and ") Z " in Path(f"/proc/{match[1]}/stat").read_text()
    except ProcessLookupError, FileNotFoundError:
        return True
    except PermissionError:
        return False
