"""Access images and running containers through the Docker SDK."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from operator import eq
from pathlib import Path
from typing import Any, NamedTuple

from forgestore.errors import ForgestoreError, NotFoundError
from forgestore.fs import atomic

_CONNECT_TIMEOUT_SECONDS = 10
_LOG_HINT = "see the engine's log for details"
_HINT = "start Docker, or point DOCKER_HOST at an engine"
# The containerd store keeps an image that failed to unpack, and reports a successful load.
_UNPACK_ERROR = re.compile(r"^Error unpacking image (\S+): (.*)", re.MULTILINE)


class EngineImage(NamedTuple):
    """An image as reported by the engine. Only some engines use the config digest as its `id`."""

    id: str
    layers: tuple[str, ...]
    names: tuple[str, ...]


class RunningContainer(NamedTuple):
    """A running container. `mounts` lists the destination path of each mount."""

    id: str
    workdir: str
    environment: list[str]
    mounts: list[str]


class DockerEngine:
    """A client for the engine at DOCKER_HOST, or else the engine of Docker's current context."""

    def __init__(self) -> None:
        import docker

        check_context_exists()
        with translate_engine_errors("cannot connect to a Docker engine", _HINT):
            client: Any = docker.from_env(timeout=_CONNECT_TIMEOUT_SECONDS)
        self.api = client.api
        self.api.timeout = None  # image transfers have no upper bound
        self._layers_by_image_id: dict[str, tuple[str, ...]] = {}

    def close(self) -> None:
        self.api.close()

    def inspect_image(self, name: str) -> EngineImage | None:
        from docker.errors import NotFound

        with translate_engine_errors(f"the engine cannot inspect {name}"):
            try:
                details: dict[str, Any] = self.api.inspect_image(name)
            except NotFound:
                return None
        names = (*(details.get("RepoTags") or ()), *(details.get("RepoDigests") or ()))
        return EngineImage(details["Id"], tuple(details["RootFS"].get("Layers") or ()), names)

    def export_image(self, name: str, path: Path) -> EngineImage:
        """Write the archive of the image `name` to the new file `path`."""
        image = self.inspect_image(name)
        if image is None:
            raise NotFoundError(f"the engine has no image {name}", "build or pull it first")
        # By id, since the tag may move meanwhile.
        atomic.write_new_file(path, self._stream_image_archive(image.id))
        return image

    def count_reusable_layers(self, layers: Sequence[str]) -> int:
        """Return how many leading `layers` can be omitted from an archive to load.

        Only Docker's classic store supports this, and only for a layer chain that it already has.
        """
        with translate_engine_errors("the engine cannot list its images"):
            is_containerd = "containerd.snapshotter" in str(self.api.info().get("DriverStatus"))
            images = [] if is_containerd or self.is_podman() else self.api.images()
        for image in images:
            if image["Id"] in self._layers_by_image_id:
                continue
            if inspected_image := self.inspect_image(image["Id"]):
                self._layers_by_image_id[inspected_image.id] = inspected_image.layers
        stored_chains = (self._layers_by_image_id.get(image["Id"], ()) for image in images)
        return max((_count_common_prefix(layers, chain) for chain in stored_chains), default=0)

    def is_podman(self) -> bool:
        with translate_engine_errors("the engine cannot report its version"):
            return "Podman" in str(self.api.version().get("Components"))

    def load_archive(self, archive: Iterator[bytes]) -> None:
        with translate_engine_errors("the engine rejected the image"):
            responses = list(self.api.load_image(archive) or ())
        causes = [response.get("error") for response in responses]  # the SDK does not raise these
        output = "".join(response.get("stream", "") for response in responses)
        for name, cause in _UNPACK_ERROR.findall(output):
            message = f"the engine cannot remove {name}, which it could not unpack"
            with translate_engine_errors(message):
                self.api.remove_image(name)  # or the next load would treat it as complete
            causes.append(cause)
        if cause := next(filter(None, causes), None):
            raise ForgestoreError(f"the engine rejected the image: {cause}", _LOG_HINT)

    def inspect_container(self, name: str) -> RunningContainer:
        details = self._inspect_running_container(name)
        mounts = [mount["Destination"] for mount in details.get("Mounts") or ()]
        workdir = details["Config"].get("WorkingDir") or "/"
        environment = details["Config"].get("Env") or []
        return RunningContainer(details["Id"], workdir, environment, mounts)

    def copy_from_container(self, container: str, path: Path) -> None:
        """Write a tar of the container's file system. Unlike an export, it includes volumes."""
        self._reject_tmpfs_repositories(container)

        def iter_chunks() -> Iterator[bytes]:
            with translate_engine_errors(f"the engine cannot read the container {container}"):
                yield from self.api.get_archive(container, "/")[0]

        atomic.write_new_file(path, iter_chunks())

    def copy_to_container(self, container: str, directory: str, archive: Iterator[bytes]) -> None:
        message = f"the engine cannot write to {directory} in the container {container}"
        with translate_engine_errors(message):
            self.api.put_archive(container, directory, filter(None, archive))

    def run_command(self, container: str, command: list[str], owner_uid: int = 0) -> str:
        """Run `command` and return its output, or raise if it fails.

        It runs as root, or as `owner_uid` if root lacks the DAC_OVERRIDE capability.
        """
        host_config = self._inspect_running_container(container)["HostConfig"]
        is_dropped = _includes_dac_override(host_config.get("CapDrop") or ())
        is_added = _includes_dac_override(host_config.get("CapAdd") or ())
        user = owner_uid if is_dropped and not is_added and not host_config.get("Privileged") else 0
        operation = f"the engine cannot run {command[0]} in the container {container}"
        with translate_engine_errors(operation):
            exec_instance = self.api.exec_create(container, command, user=str(user), workdir="/")
            output: str = self.api.exec_start(exec_instance).decode(errors="replace").strip()
            exit_status = self.api.exec_inspect(exec_instance)["ExitCode"]
        if exit_status:
            cause = output.partition("\n")[0]
            message = f"{command[0]} failed in the container, with status {exit_status}: {cause}"
            hint = "it needs sh, rm, mv and find, and write permission; otherwise seal its image"
            raise ForgestoreError(message, hint)
        return output

    def _inspect_running_container(self, name: str) -> dict[str, Any]:
        from docker.errors import NotFound

        with translate_engine_errors(f"the engine cannot inspect the container {name}"):
            try:
                details: dict[str, Any] = self.api.inspect_container(name)
            except NotFound:
                details = {"State": {}}
        if not details["State"].get("Running"):
            raise NotFoundError(f"no container {name} is running", "`docker ps` lists them")
        return details

    def _reject_tmpfs_repositories(self, container: str) -> None:
        """Raise if a tmpfs of `container` contains a git repository.

        The engine copies a tmpfs as an empty directory.
        """
        details = self._inspect_running_container(container)
        tmpfs_paths = [
            mount["Destination"]
            for mount in details.get("Mounts") or ()
            if mount["Type"] == "tmpfs"
        ]
        tmpfs_paths += details["HostConfig"].get("Tmpfs") or ()
        if not tmpfs_paths:
            return
        find_command = ["find", *tmpfs_paths, "-name", "HEAD", "-o", "-name", "pack-*.pack"]
        if paths := self.run_command(container, find_command).splitlines():
            message = f"{paths[0]} is part of a repository on a tmpfs, which the engine cannot read"
            raise ForgestoreError(message, "run forgestore in the container, on that directory")

    def _stream_image_archive(self, image_id: str) -> Iterator[bytes]:
        with translate_engine_errors(f"the engine cannot export {image_id}"):
            yield from self.api.get_image(image_id)


def _includes_dac_override(capabilities: Sequence[str]) -> bool:
    return any(name.upper().endswith(("ALL", "DAC_OVERRIDE")) for name in capabilities)


def _count_common_prefix(first_layers: Sequence[str], second_layers: Sequence[str]) -> int:
    """Return the length of the common prefix of two sequences."""
    return sum(takewhile(bool, map(eq, first_layers, second_layers, strict=False)))


@contextmanager
def translate_engine_errors(message: str, hint: str = _LOG_HINT) -> Iterator[None]:
    """Convert SDK and connection errors to a `ForgestoreError` that starts with `message`."""
    from docker.errors import APIError, DockerException
    from requests import RequestException
    from urllib3.exceptions import HTTPError

    try:
        yield
    except (DockerException, RequestException, HTTPError) as error:
        explanation = error.explanation if isinstance(error, APIError) else None
        raise ForgestoreError(f"{message}: {explanation or error}", hint) from error


def get_context_name() -> str:
    """Return the current Docker context, as the CLI does. DOCKER_HOST selects `default`."""
    from docker.context.config import get_current_context_name

    if os.environ.get("DOCKER_HOST"):
        return "default"
    return os.environ.get("DOCKER_CONTEXT") or get_current_context_name() or "default"


def check_context_exists() -> None:
    """Raise if the Docker context is unknown, because the SDK would use the default engine."""
    from docker.context import ContextAPI

    if ContextAPI.get_context(name := get_context_name()) is None:
        hint = "choose one with `docker context use`, or point DOCKER_HOST at an engine"
        raise ForgestoreError(f"Docker's config has no context {name}", hint)
