"""Run a job on an existing Ray cluster. Content is exchanged through a remote."""

import os
import socket
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager, redirect_stdout
from typing import Any
from urllib.parse import urlsplit

from forgestore.base.concurrency import process_pool
from forgestore.base.progress import ignore_progress
from forgestore.errors import ForgestoreError, UsageError, translate_system_errors
from forgestore.operations.jobs.job import Job, JobItem, JobOutcome, OutcomeStream
from forgestore.operations.sync import pull, push, remotes
from forgestore.operations.sync.upload import upload_content
from forgestore.operations.workspace import Workspace
from forgestore.operations.workspace.configured_remotes import open_remote_content
from forgestore.remote.remote import Remote
from forgestore.storage import layout
from forgestore.storage.history.repository import RefSnapshot

_MAX_RETRIES = 3
_CONNECT_TIMEOUT_SECONDS = 10
_CANCEL_TIMEOUT_SECONDS = 30
_ADDRESS_HINT = "pass the address of a running cluster: HOST:PORT, ray://HOST:PORT, or auto"
_MAX_GROUPS_PER_CALL = 64  # if a worker fails, all groups of its call run again

type _IndexedGroups[Item] = list[tuple[int, Sequence[Item]]]


def run_on_cluster[Item: JobItem](
    workspace: Workspace,
    job: Job[Item],
    groups: Sequence[Sequence[Item]],
    address: str,
    remote_name: str | os.PathLike[str] | None,
    max_concurrency: int | None,
) -> OutcomeStream:
    remote = remotes.resolve_remote(workspace, remote_name)
    with _connect_to_cluster(address) as ray:
        push.push_remote(workspace, remote)
        make_remote = ray.remote(max_retries=_MAX_RETRIES, num_cpus=1, scheduling_strategy="SPREAD")
        remote_function = make_remote(_run_on_node)
        queue = list(_partition_groups(groups))[::-1]
        running_calls = list[Any]()
        try:
            while queue or running_calls:
                while queue and len(running_calls) < (max_concurrency or len(groups)):
                    running_calls.append(remote_function.remote(remote.url, job, queue.pop()))
                finished_calls, running_calls = ray.wait(running_calls, timeout=1)
                for call in finished_calls:
                    # A new view for each call, because a fetcher caches the remote's pack list.
                    remote_workspace = workspace.with_remote(remote)
                    for index, outcome in _get_call_result(ray, call):
                        # The store must have all content that its own revisions reference.
                        pull.fetch_and_verify(remote_workspace, outcome.get_content_roots())
                        yield index, outcome
                yield None
        finally:
            for reference in running_calls:
                ray.cancel(reference)
            if running_calls:
                ray.wait(
                    running_calls, num_returns=len(running_calls), timeout=_CANCEL_TIMEOUT_SECONDS
                )


def _partition_groups[Item: JobItem](
    groups: Sequence[Sequence[Item]],
) -> Iterator[_IndexedGroups[Item]]:
    """Partition `groups` into the batch of each Ray call, with each group's index.

    Tasks that share an image go to one worker, which fetches and loads it once.
    """
    groups_by_image = defaultdict[object, _IndexedGroups[Item]](list)
    for index, group in enumerate(groups):
        groups_by_image[group[0].agent_image or index].append((index, group))
    for indexed_groups in groups_by_image.values():
        for start_index in range(0, len(indexed_groups), _MAX_GROUPS_PER_CALL):
            yield indexed_groups[start_index : start_index + _MAX_GROUPS_PER_CALL]


@contextmanager
def _connect_to_cluster(address: str) -> Iterator[Any]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    if address == "auto":  # resolve it as Ray does
        address = os.environ.get("RAY_ADDRESS") or address
    if address in ("", "local"):
        raise UsageError("forgestore does not start a Ray cluster", _ADDRESS_HINT)
    try:
        ray: Any = __import__("ray")
    except ImportError:
        if sys.version_info >= (3, 15):
            message = "--ray is unavailable, because Ray has no build for Python 3.15 or later"
            hint = "install forgestore[ray] on Python 3.14, or omit --ray to run on this machine"
            raise ForgestoreError(message, hint) from None
        raise ForgestoreError("Ray is not installed", "install forgestore[ray]") from None
    if ray.is_initialized():
        yield ray
        return
    try:
        _probe_port(address)
        ray.init(address=address, log_to_driver=False, logging_level="ERROR")
    except (OSError, ValueError, RuntimeError) as error:
        message = f"cannot connect to a Ray cluster at {address}: {error}"
        raise ForgestoreError(message, _ADDRESS_HINT) from None
    with redirect_stdout(sys.stderr):  # Ray reports a failed node on stdout
        try:
            yield ray
        finally:
            ray.shutdown()


def _probe_port(address: str) -> None:
    """Fail fast on a closed port, which Ray would retry for many minutes."""
    url_parts = urlsplit(address if "://" in address else f"//{address}")
    if url_parts.port:
        endpoint = url_parts.hostname, url_parts.port
        socket.create_connection(endpoint, _CONNECT_TIMEOUT_SECONDS).close()


def _get_call_result(ray: Any, reference: Any) -> list[tuple[int, JobOutcome]]:
    try:
        result: list[tuple[int, JobOutcome]] | ForgestoreError = ray.get(reference)
    except ray.exceptions.RayError as error:
        cause = str(error).strip().splitlines()[-1]
        hint = "every node needs this forgestore version and the remote; completed work is kept"
        raise ForgestoreError(f"a worker failed: {cause}", hint) from None
    if isinstance(result, ForgestoreError):
        raise result
    return result


def _mirror_remote(workspace: Workspace, remote: Remote) -> None:
    """Move a worker store's refs to the remote's, even if the remote was recreated.

    This is safe because a worker store has no revisions of its own.
    """
    head = pull.receive_history(workspace, remote, remote.read_head())
    history = workspace.history
    remote_refs = RefSnapshot(head.main, head.tags)
    with history.lock_refs() as local_refs:
        if not history.has_ancestor(local_refs.main, remote_refs.main):
            history.update_refs(local_refs, remote_refs, {remote.key: remote_refs})


def _run_on_node[Item: JobItem](
    url: str, job: Job[Item], groups: _IndexedGroups[Item]
) -> list[tuple[int, JobOutcome]] | ForgestoreError:
    """Run `job` in this node's copy of the remote, and upload the new content.

    No ref of the remote moves.
    """
    remote = Remote(url)
    outcomes = []
    try:
        with translate_system_errors(), process_pool.limit_to_one_core(), closing(job):
            remote.read_head()
            path = layout.get_cache_store_path(f"{remote.key}-worker")
            layout.create_store(path)
            with (
                closing(Workspace(path, ignore_progress, remote)) as workspace,
                workspace.acquire_write_lock(),
            ):
                _mirror_remote(workspace, remote)
                target = open_remote_content(workspace.path, remote)
                for index, job_items in groups:
                    outcome = job(workspace, job_items)
                    target.reload_index()
                    upload_content(workspace, target, outcome.get_content_roots())
                    outcomes.append((index, outcome))
    except ForgestoreError as error:
        return error
    return outcomes
