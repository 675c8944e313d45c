"""Run one arm of a task with the same steps as Harbor's `nop` or `oracle` agent."""

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from forgestore.base import redaction
from forgestore.fs import atomic
from forgestore.fs.layered import LayeredFileSystem
from forgestore.fs.overlay import LayerTree
from forgestore.fs.protocol import FileSystem, join_path, read_file
from forgestore.image.byte_range import ByteRange
from forgestore.image.engine import DockerEngine, sandbox
from forgestore.image.engine.sandbox import Sandbox
from forgestore.operations.gate import artifacts, reward, uploads
from forgestore.operations.gate.reward import Reward
from forgestore.operations.gate.settings import (
    EnvironmentSettings,
    HealthcheckSettings,
    TrialSettings,
    resolve_variables,
)
from forgestore.task import visibility
from forgestore.task.listing import EntryStreamer
from forgestore.task.tree import TaskTree

_REWARD_PATHS = "/verifier/reward.json", "/verifier/reward.txt"
_PRE_TEST_COMMAND = "chmod +x /tests/test.sh; rm -f /logs/verifier/reward.{json,txt}"
_OUTPUT_PATHS = {"agent": "/logs/agent/oracle.txt", "verifier": "/logs/verifier/test-stdout.txt"}


@dataclass
class Trial:
    """The inputs for running the arms of one task.

    `agent_image` and `verifier_image` are image names in the engine. `workdir` is the agent image's
    working directory. Each arm appends its output to `log`.
    """

    engine: DockerEngine
    tree: TaskTree
    stream_entry: EntryStreamer
    settings: TrialSettings
    has_separate_verifier: bool
    agent_image: str
    workdir: str
    verifier_image: str | None
    variables: Mapping[str, str]
    temp_directory: Path
    log: list[bytes] = field(default_factory=list)

    def run_arm(self, *, run_solution: bool) -> Reward:
        """Run one arm. Raise ValueError or ForgestoreError if it produces no reward."""
        settings = self.settings
        verifier = self.settings.verifier
        with self._start_container(None, settings.environment) as container:
            solution_error = self._run_solution(container) if run_solution else None
            main_hooks = [hook for hook in verifier.collect if hook.service == "main"]
            for hook in main_hooks:
                workdir = settings.environment.workdir
                user = _format_user(hook.user)
                container.run_command(
                    hook.command, user=user, workdir=workdir, timeout=hook.timeout_sec
                )
            if not self.has_separate_verifier:
                result = self._run_verifier(container, settings.environment)
                return result._replace(solution_error=solution_error)
            archives = artifacts.collect_artifacts(
                container, settings.artifacts, self.temp_directory
            )
        environment = verifier.environment or settings.environment
        with self._start_container(self.verifier_image, environment) as container:
            artifacts.upload_artifacts(container, archives)
            result = self._run_verifier(container, environment)
            return result._replace(solution_error=solution_error)

    @contextmanager
    def _start_container(
        self, image_override: str | None, environment: EnvironmentSettings
    ) -> Iterator[Sandbox]:
        image = image_override or self.agent_image
        variables = resolve_variables(environment.env, self.variables)
        with sandbox.create_sandbox(
            self.engine, image, environment.get_limits(), variables
        ) as container:
            container.start_container(environment.build_timeout_sec)
            container.upload_archive(uploads.stream_log_directories())
            if not image_override and visibility.is_environment_uploaded(self.tree):
                workdir = join_path(self.workdir, environment.workdir or "")
                self._upload_directory(container, b"environment", workdir)
            if environment.healthcheck:
                _wait_until_healthy(container, environment.healthcheck, environment.workdir)
            yield container

    def _upload_directory(self, container: Sandbox, name: bytes, target: str) -> None:
        if self.tree.is_directory(name):
            container.upload_archive(
                uploads.stream_directory(self.tree, self.stream_entry, name, target.rstrip("/"))
            )

    def _run_solution(self, container: Sandbox) -> str | None:
        """Run solve.sh, and return a description of its failure or None.

        As in Harbor, the tests still run after a solution fails or times out.
        """
        agent = self.settings.agent
        variables = resolve_variables(self.settings.solution.env, self.variables)
        self._upload_directory(container, b"solution", "/solution")
        exit_status = container.run_command(
            f"(/solution/solve.sh) > {_OUTPUT_PATHS['agent']} 2>&1",
            user=_format_user(agent.user),
            workdir=self.settings.environment.workdir,
            environment={"DEBIAN_FRONTEND": "noninteractive"} | variables,
            timeout=agent.timeout_sec,
        )
        output_files = self._download_files(container, _OUTPUT_PATHS["agent"])
        self._log_output("solve.sh", exit_status, output_files, "/oracle.txt")
        return None if exit_status == 0 else f"solve.sh {_describe_exit(exit_status)}"

    def _run_verifier(self, container: Sandbox, environment: EnvironmentSettings) -> Reward:
        verifier = self.settings.verifier
        variables = resolve_variables(verifier.env, self.variables)
        if exit_status := container.run_command(_PRE_TEST_COMMAND, user="root"):
            raise ValueError(f"cannot run bash and rm in the image (exit status {exit_status})")
        if not self.verifier_image:  # a verifier image already contains the tests
            self._upload_directory(container, b"tests", "/tests")
        exit_status = container.run_command(
            f"(/tests/test.sh) > {_OUTPUT_PATHS['verifier']} 2>&1",
            user=_format_user(verifier.user),
            workdir=environment.workdir,
            environment=variables,
            timeout=verifier.timeout_sec,
        )
        verifier_files = self._download_files(container, "/logs/verifier")
        self._log_output("test.sh", exit_status, verifier_files, "/verifier/test-stdout.txt")
        if exit_status is None:
            raise ValueError(f"the verifier timed out after {verifier.timeout_sec:g} s")
        return reward.parse_reward(
            *(read_file(verifier_files, path, 1 << 20) for path in _REWARD_PATHS)
        )

    def _download_files(self, container: Sandbox, path: str) -> FileSystem:
        archive_path = atomic.make_temp_path(self.temp_directory)
        if not container.download_archive(path, archive_path):
            return LayeredFileSystem([])
        byte_range = ByteRange.from_paths(path, [str(archive_path)])
        return LayeredFileSystem([LayerTree(byte_range.open(), is_standalone=True)])

    def _log_output(
        self, script: str, exit_status: int | None, files: FileSystem, output_path: str
    ) -> None:
        self.log.append(f"--- {script} {_describe_exit(exit_status)}\n".encode())
        if file := files.open(output_path):
            tail = redaction.read_redacted_tail(file, self.variables)
            self.log.append(tail.removesuffix(b"\n") + b"\n" if tail else b"")


def _wait_until_healthy(
    container: Sandbox, healthcheck: HealthcheckSettings, workdir: str | None
) -> None:
    start_time = time.monotonic()
    failure_count = 0
    while True:
        is_in_start_period = time.monotonic() - start_time < healthcheck.start_period_sec
        exit_status = container.run_command(
            healthcheck.command, user=None, workdir=workdir, timeout=healthcheck.timeout_sec
        )
        if exit_status == 0:
            return
        if not is_in_start_period:
            failure_count += 1
        if failure_count >= healthcheck.retries:
            raise ValueError(f"the healthcheck failed {failure_count} times")
        time.sleep(
            healthcheck.start_interval_sec if is_in_start_period else healthcheck.interval_sec
        )


def _describe_exit(exit_status: int | None) -> str:
    return "timed out" if exit_status is None else f"exited with {exit_status}"


def _format_user(user: str | int | None) -> str | None:
    return None if user is None else str(user)
