"""The `gate` command: verify that frozen tasks fail unsolved and pass when solved."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import msgspec
from msgspec.structs import replace

from forgestore.base import redaction
from forgestore.base.digest import parse_digest
from forgestore.base.encoding import to_bytes, to_text
from forgestore.catalog.evidence import Gate
from forgestore.errors import AbsentError, DamageError, ForgestoreError, UsageError
from forgestore.image.loader import read_config
from forgestore.image.record import ImageConfig
from forgestore.operations.gate import arms, settings
from forgestore.operations.gate.arms import GateOutcome
from forgestore.operations.gate.trial import Trial
from forgestore.operations.ingest import transaction
from forgestore.operations.jobs.image_lease import ImageLease
from forgestore.operations.jobs.job import JobOutcome, store_log
from forgestore.operations.jobs.runner import ExecutorOptions, clean_engine, run_job
from forgestore.operations.workspace import Workspace
from forgestore.task import config, loader
from forgestore.task.image_slots import is_verifier_separate
from forgestore.task.record import AGENT_SLOT, Task


class Gated(msgspec.Struct, frozen=True):
    """The result of `Store.gate`.

    `results` contains a result for every requested task. `skipped` lists the tasks whose stored
    result was reused.
    """

    revision: str | None
    results: list[Gate]
    skipped: list[str]


def gate_tasks(
    workspace: Workspace,
    tasks: Sequence[Task],
    repeat_count: int,
    variables: Mapping[str, str],
    executor_options: ExecutorOptions,
    *,
    again: bool,
) -> Gated:
    if repeat_count < 1:
        raise UsageError(f"--repeat must be at least 1, got {repeat_count}", "omit it to run once")
    if not tasks:
        raise ForgestoreError("there is no task to gate", "`forgestore ls` lists the tasks")
    previous_gates = {} if again else workspace.find_gates(tasks)
    gates = {
        digest: result
        for digest, result in previous_gates.items()
        if result.verdict not in ("error", "partial") and len(result.empty) >= repeat_count
    }
    # A previous result is reused only if the task used the same variable names.
    used_variables = _find_used_variables(
        workspace, [task for task in tasks if task.digest in gates], variables
    )
    gates = {
        digest: result
        for digest, result in gates.items()
        if result.env == used_variables.get(digest, ())
    }
    skipped_ids = [task.task_id for task in tasks if task.digest in gates]
    pending_tasks = {
        task.digest: task for task in tasks if task.state == "frozen" and task.digest not in gates
    }
    if executor_options.ray_address is None:
        clean_engine(needs_engine=bool(pending_tasks))
    groups = [[task] for task in sorted(pending_tasks.values(), key=lambda task: task.image_ids)]
    revision, outcome = run_job(
        workspace, "gate", _GateJob(repeat_count, dict(variables)), groups, executor_options
    )
    gates |= {gate_result.digest: gate_result for gate_result in outcome.gates.values()}
    results = [
        replace(gates[task.digest], task_id=task.task_id)
        if task.digest in gates
        else Gate(task.digest, task.task_id, "error", "it is unbuilt; run `forgestore build`")
        for task in tasks
    ]
    return Gated(revision, results, skipped_ids)


def _find_used_variables(
    workspace: Workspace, tasks: Sequence[Task], variables: Mapping[str, str]
) -> dict[str, tuple[str, ...]]:
    """Return the names in `variables` that each task uses, by digest. Invalid tasks are omitted."""
    used_variables: dict[str, tuple[str, ...]] = {}
    if variables:
        workspace.fetcher.fetch_tasks(tasks)
        for task in tasks:
            with workspace.translate_read_errors(task), suppress(ValueError):
                task_config = config.read_config(loader.read_tree(workspace.content, task))
                trial_settings = settings.parse_settings(task_config)
                used_variables[task.digest] = trial_settings.find_used_variables(variables)
    return used_variables


@dataclass
class _GateJob:
    repeat_count: int
    variables: dict[str, str]
    _lease: ImageLease = field(default_factory=ImageLease)

    def __call__(self, workspace: Workspace, tasks: Sequence[Task]) -> JobOutcome:
        outcome = JobOutcome()
        workspace.fetcher.fetch_tasks(tasks)
        used_variables = _find_used_variables(workspace, tasks, self.variables)
        with transaction.open_transaction(workspace) as ingest:
            for task in tasks:
                log: list[bytes] = []
                with (
                    ingest.create_temp_directory() as temp_directory,
                    workspace.translate_read_errors(task),
                ):
                    verdict, reason, empty_rewards, oracle_rewards = self._run_arms(
                        workspace, task, temp_directory, log
                    )
                if reason:
                    reason = to_text(redaction.redact_variables(to_bytes(reason), self.variables))
                log_data = b"".join(log)
                outcome.gates[task.task_id] = Gate(
                    task.digest,
                    task.task_id,
                    verdict,
                    reason,
                    tuple(empty_rewards),
                    tuple(oracle_rewards),
                    store_log(ingest.staging, log_data) if log_data else None,
                    used_variables.get(task.digest, ()),
                )
            ingest.publish_content()
        return outcome

    def close(self) -> None:
        self._lease.close()

    def _run_arms(
        self, workspace: Workspace, task: Task, temp_directory: Path, log: list[bytes]
    ) -> GateOutcome:
        content = workspace.content
        tree = loader.read_tree(content, task)
        image_ids = {binding.slot: binding.image for binding in task.images}
        try:
            task_config = config.read_config(tree)
            if reason := arms.find_unsupported_reason(tree, task_config):
                return GateOutcome("error", reason, [], [])
            trial_settings = settings.parse_settings(task_config)
            image_tags = self._lease.acquire_images(workspace, image_ids.values())
            [image] = workspace.catalog.get_images(workspace.get_head(), [image_ids[AGENT_SLOT]])
            workspace.fetcher.fetch_files([parse_digest(image.id)])
            workdir = ImageConfig.from_bytes(read_config(content, image)).workdir
        except AbsentError, DamageError:
            raise
        except (ValueError, ForgestoreError) as error:
            return GateOutcome("error", str(error), [], [])
        trial = Trial(
            engine=self._lease.engine,
            tree=tree,
            stream_entry=loader.make_entry_streamer(content),
            settings=trial_settings,
            has_separate_verifier=is_verifier_separate(task_config),
            agent_image=image_tags[image_ids[AGENT_SLOT]],
            workdir=workdir,
            verifier_image=image_tags.get(image_ids.get("verifier", "")),
            variables=self.variables,
            temp_directory=temp_directory,
            log=log,
        )
        return arms.run_arms(trial, self.repeat_count)
