"""Build and pull with the Docker CLI, which supports BuildKit, .dockerignore and credentials."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import IO, NamedTuple

from forgestore.errors import ForgestoreError
from forgestore.image.engine import cleanup
from forgestore.image.engine.client import DockerEngine, get_context_name

_PR_SET_PDEATHSIG = 1  # prctl option: signal on the parent's exit
_PROXY_VARIABLES = "http_proxy", "https_proxy", "ftp_proxy", "all_proxy", "no_proxy"


class DockerBuildSpec(NamedTuple):
    context: Path
    dockerfile: Path
    arguments: Mapping[str, str]
    target: str
    platform: str
    timeout: float


class _DockerCli(NamedTuple):
    program: str
    has_buildkit: bool


def build_image(
    engine: DockerEngine,
    spec: DockerBuildSpec,
    tag: str,
    log: IO[bytes],
    *,
    network: str | None,
    use_cache: bool,
) -> None:
    """Build `spec` as `tag`.

    The caller must remove `tag`, then call `remove_intermediate_images`.
    """
    program = find_docker_cli().program
    use_buildkit = find_docker_cli().has_buildkit and not engine.is_podman()
    use_cache &= use_buildkit  # the legacy builder caches in images, which are not retained
    options = [f"--tag={tag}", f"--file={spec.dockerfile}"]
    options += ["--progress=plain"] if use_buildkit else ["--force-rm"]
    # The CLI fills each unset proxy argument from its config, including any password.
    proxy_variables = (*_PROXY_VARIABLES, *map(str.upper, _PROXY_VARIABLES))
    arguments = dict.fromkeys(proxy_variables, "") if network == "none" else {}
    arguments.update(spec.arguments)
    options += [f"--build-arg={key}={value}" for key, value in arguments.items()]
    options += _format_options(target=spec.target, platform=spec.platform, network=network)
    if not use_cache:
        options.append("--no-cache")
    command = [program, "build", *options, str(spec.context)]
    if use_buildkit:
        _run_docker(command, log, spec.timeout, use_buildkit=True)
        return
    with cleanup.get_steps_log_path(tag).open("x+b") as steps_log:
        try:
            _run_docker(command, steps_log, spec.timeout, use_buildkit=False)
        finally:
            steps_log.seek(0)
            shutil.copyfileobj(steps_log, log)


def pull_image(name: str, platform: str, log: IO[bytes], timeout: float) -> None:
    command = [find_docker_cli().program, "pull", *_format_options(platform=platform), "--", name]
    _run_docker(command, log, timeout, use_buildkit=False)


def _format_options(**options: str | None) -> list[str]:
    return [f"--{name}={value}" for name, value in options.items() if value]


@cache
def find_docker_cli() -> _DockerCli:
    """Return the first `docker` on PATH that supports BuildKit, or else the first `docker`.

    Since version 23, the CLI needs the buildx plugin to use BuildKit.
    """
    candidates = (shutil.which("docker", path=directory) for directory in os.get_exec_path())
    programs = list(filter(None, candidates))
    if not programs:
        raise ForgestoreError("there is no `docker` on the PATH", "install Docker's client")
    for program in programs:
        probe = subprocess.run(
            [program, "build", "--help"],
            env=_build_environment(use_buildkit=True),
            capture_output=True,
        )
        if not probe.returncode:
            return _DockerCli(program, True)
    return _DockerCli(programs[0], False)


def _build_environment(use_buildkit: bool) -> dict[str, str]:
    """Return the environment that makes the CLI use the same engine as the SDK.

    It also selects the builder named after the context, which builds into that engine's image
    store.
    """
    # The CLI would forward these, making an image depend on the user's shell environment.
    excluded_names = ("DOCKER_DEFAULT_PLATFORM", "SOURCE_DATE_EPOCH")
    variables = {key: value for key, value in os.environ.items() if key not in excluded_names}
    variables |= dict.fromkeys(("DOCKER_CONTEXT", "BUILDX_BUILDER"), get_context_name())
    return variables | {
        "DOCKER_BUILDKIT": str(int(use_buildkit)),
        "BUILDX_NO_DEFAULT_ATTESTATIONS": "1",
    }


def _run_docker(
    command: Sequence[str], log: IO[bytes], timeout: float, *, use_buildkit: bool
) -> None:
    prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None
    log.flush()
    try:
        exit_status = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=_build_environment(use_buildkit),
            timeout=timeout,
            # Otherwise the build would outlive a killed parent and create an orphaned image.
            preexec_fn=(lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)) if prctl else None,
        ).returncode
    except subprocess.TimeoutExpired:
        message = f"`docker {command[1]}` took more than {timeout:g} s"
        raise ForgestoreError(message, "raise build_timeout_sec in task.toml") from None
    if exit_status:
        raise ForgestoreError(f"`docker {command[1]}` failed")
