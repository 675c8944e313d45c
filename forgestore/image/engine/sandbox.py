"""An idle container without network access, in which commands are run."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from forgestore.errors import ForgestoreError
from forgestore.fs import atomic
from forgestore.image.engine import cleanup
from forgestore.image.engine.client import DockerEngine, translate_engine_errors

_MAX_COPY_BYTES = 4 << 30
_MIN_POLL_SECONDS = 0.005
_MAX_POLL_SECONDS = 0.25
_ENTRYPOINT_DELAY_SECONDS = 1  # matches the time that Harbor's startup allows an ENTRYPOINT


class ResourceLimits(NamedTuple):
    cpus: float | None = None
    memory_mb: int | None = None
    gpus: int | None = None


class Sandbox:
    def __init__(self, engine: DockerEngine, container_id: str) -> None:
        self._engine = engine
        self._container_id = container_id

    def start_container(self, timeout: float) -> None:
        """Start the container and wait until it is healthy, like `docker compose up --wait`."""
        api = self._engine.api
        deadline = time.monotonic() + timeout
        with translate_engine_errors("the container failed to start"):
            api.start(self._container_id)
            if api.inspect_container(self._container_id)["Config"].get("Entrypoint"):
                time.sleep(_ENTRYPOINT_DELAY_SECONDS)
            health = self._get_health_status()
            while health == "starting" and time.monotonic() < deadline:
                time.sleep(_MAX_POLL_SECONDS)
                health = self._get_health_status()
        if health != "healthy":
            raise ForgestoreError(f"the image's HEALTHCHECK reports the container as {health}")

    def _get_health_status(self) -> str:
        state = self._engine.api.inspect_container(self._container_id)["State"]
        if not state["Running"]:
            message = f"the container exited at startup with status {state['ExitCode']}"
            raise ForgestoreError(message)
        return (state.get("Health") or {}).get("Status") or "healthy"

    def upload_archive(self, archive: Iterator[bytes], directory: str = "/") -> None:
        self._engine.copy_to_container(self._container_id, directory, archive)

    def download_archive(self, path: str, output_path: Path) -> bool:
        """Write a tar of `path` to `output_path`, or return False if `path` does not exist."""
        from docker.errors import NotFound

        def limit_size(chunks: Iterator[bytes]) -> Iterator[bytes]:
            total_bytes = 0
            for chunk in chunks:
                total_bytes += len(chunk)
                if total_bytes > _MAX_COPY_BYTES:
                    message = f"{path} exceeds the limit of {_MAX_COPY_BYTES >> 30} GiB"
                    raise ForgestoreError(message)
                yield chunk

        with translate_engine_errors(f"the engine cannot read {path} in the container"):
            try:
                chunks, _ = self._engine.api.get_archive(self._container_id, path)
            except NotFound:
                return False
            atomic.write_new_file(output_path, limit_size(chunks))
        return True

    def run_command(
        self,
        command: str,
        *,
        user: str | None,
        workdir: str | None = None,
        environment: Mapping[str, str] | None = None,
        timeout: float | None = None,
    ) -> int | None:
        """Run `command` in bash, and return its exit status, or None after `timeout` seconds."""
        api = self._engine.api
        start_time = time.monotonic()
        with translate_engine_errors("the engine cannot run a command in the container"):
            exec_instance = api.exec_create(
                self._container_id,
                ["bash", "-c", command],
                user=user or "",
                workdir=workdir,
                environment=dict(environment or {}),
            )
            # An attached exec would also wait for the command's background processes.
            api.exec_start(exec_instance, detach=True)
            state = api.exec_inspect(exec_instance)
            while state["Running"] or state["ExitCode"] is None:
                elapsed_seconds = time.monotonic() - start_time
                if timeout is not None and elapsed_seconds > timeout:
                    return None
                time.sleep(min(_MIN_POLL_SECONDS + elapsed_seconds / 20, _MAX_POLL_SECONDS))
                state = api.exec_inspect(exec_instance)
            if not api.inspect_container(self._container_id)["State"]["Running"]:
                raise ForgestoreError(f"the container stopped while running `{command}`")
        exit_status: int = state["ExitCode"]
        return exit_status


@contextmanager
def create_sandbox(
    engine: DockerEngine, image: str, limits: ResourceLimits, environment: Mapping[str, str]
) -> Iterator[Sandbox]:
    """Create a container from `image`, yield it unstarted, and remove it on exit."""
    host_config: dict[str, object] = {
        "NetworkMode": "none",
        "LogConfig": {"Type": "none"},
        "NanoCpus": int((limits.cpus or 0) * 1e9),
        "Memory": (limits.memory_mb or 0) << 20,
    }
    if limits.gpus:
        device_request = {"Driver": "nvidia", "Count": limits.gpus, "Capabilities": [["gpu"]]}
        host_config["DeviceRequests"] = [device_request]
    config = {
        "Image": image,
        "Cmd": ["sh", "-c", "sleep infinity"],
        "Env": [f"{key}={value}" for key, value in environment.items()],
        "Labels": {cleanup.OWNER_LABEL: cleanup.get_owner_id()},
        "StopTimeout": 0,  # podman waits this long even for a forced removal
        "HostConfig": host_config,
    }
    name = f"forgestore-{cleanup.make_temp_tag().rpartition(':')[2]}"
    try:  # remove by name, in case the response with its id is not received
        with translate_engine_errors("the engine cannot create a container"):
            engine.api.create_container_from_config(config, name)
        yield Sandbox(engine, name)
    finally:
        cleanup.remove_container(engine, name)
