"""Tests for the behavior that every remote backend must have."""

import itertools
import random
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import cache
from importlib import import_module

import pytest

from forgestore import ConflictError, DamageError, ForgestoreError, Store, checkout_from
from forgestore.base import retry
from forgestore.remote.remote import Remote
from tests.helpers.common import (
    build_command_line,
    make_tar,
    make_task,
    run_cli,
    snapshot_directory,
)
from tests.invariants.task_factory import list_files, make_random_bytes, snapshot_checkout

HTTP_BACKENDS = ["s3", "hub", "gitea"]
on_http_backends = pytest.mark.parametrize("backend_name", HTTP_BACKENDS)
on_all_backends = pytest.mark.parametrize("backend_name", ["directory", *HTTP_BACKENDS])

CONCURRENT_PUSH_SCRIPT = """
import sys
from forgestore import ConflictError, Store
store = Store(sys.argv[1])
print(flush=True)
input()
while True:
    try:
        store.push(sys.argv[2])
        break
    except ConflictError:
        store.pull(sys.argv[2])
"""


@pytest.fixture(scope="module")
def service_factory(tmp_path_factory):
    with ExitStack() as stack:

        @cache
        def get_service(backend_name):
            start_service = import_module(f"tests.remote.{backend_name}").start_service
            return stack.enter_context(start_service(tmp_path_factory.mktemp(backend_name)))

        yield get_service


@pytest.fixture
def service(service_factory, backend_name, monkeypatch):
    service = service_factory(backend_name)
    for name, value in service.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0.001)
    if service.proxy:
        service.proxy.reset_state()
    return service


@pytest.fixture
def tasks_directory(tmp_path, store):
    """A directory of six tasks with one tar each, added to `store` with the bench `two`."""
    for index in range(6):
        tar = make_tar(
            {"own": make_random_bytes(index, 70_000), "common": make_random_bytes(99, 30_000)}
        )
        make_task(tmp_path / f"tasks/task-{index}", {"environment/tree.tar": tar})
    store.add(tmp_path / "tasks")
    store.pin("two", ["task-1", "task-4"])
    return tmp_path / "tasks"


@pytest.fixture
def url(service, store, tasks_directory):
    """The URL of a remote to which the store has been pushed."""
    url = service.create_url()
    store.remote_add("origin", url)
    store.push()
    return url


@pytest.fixture
def make_path(tmp_path):
    counter = itertools.count()
    return lambda: tmp_path / f"fresh-{next(counter)}"


def read_remote_files(url, make_path):
    clone = Store.clone(url, make_path())
    files = snapshot_checkout(clone, make_path())
    assert clone.verify().ok
    return files


def read_largest_file(url, group, suffix):
    sizes = Remote(url).files.list_sizes(group)
    name = max((name for name in sizes if name.endswith(suffix)), key=sizes.get)
    return f"{group}/{name}", Remote(url).files.read_range(f"{group}/{name}", 0, sizes[name])


def fail_each_request_once(fault, predicate=lambda request: True):
    """Return a fault function that injects `fault` the first time each request is made."""
    seen_requests = set()

    def select_fault(request):
        key = request.method, request.path, request.headers.get("Range", "")
        if predicate(request) and key not in seen_requests:
            seen_requests.add(key)
            return fault
        return None

    return select_fault


@on_all_backends
def test_bench_round_trips_and_push_is_incremental(service, store, tasks_directory, url, make_path):
    output_directory = make_path()
    assert checkout_from(url, "two", output_directory).digest == store.benches()[0].digest
    expected = snapshot_directory(tasks_directory / "task-4")
    assert snapshot_directory(output_directory / "tasks/task-4") == expected
    assert store.push().bytes == 0
    store.add(
        make_task(tasks_directory / "task-6", {"environment/own": make_random_bytes(3, 70_000)})
    )
    result = store.push()
    assert (result.revisions, result.benches) == (1, [])
    assert 0 < result.bytes < 2_000
    assert read_remote_files(url, make_path) == snapshot_directory(tasks_directory)


@on_all_backends
def test_clone_without_content_can_add_and_push(service, tasks_directory, url, make_path):
    clone = Store.clone(url, make_path())
    clone.add(make_task(tasks_directory / "task-6"))
    assert clone.push().bytes < 2_000
    assert clone.verify().absent == 6
    assert read_remote_files(url, make_path) == snapshot_directory(tasks_directory)


@on_all_backends
def test_clone_fails_for_location_never_pushed_to(service, make_path):
    with pytest.raises(ForgestoreError, match="no forgestore remote"):
        Store.clone(service.create_url(), path := make_path())
    assert not path.exists()


@on_all_backends
def test_eight_concurrent_pushes_preserve_all_data(service, tmp_path, make_path):
    url = service.create_url()
    processes = []
    for index in range(8):
        store = Store.init(make_path())
        store.add(
            make_task(tmp_path / f"tasks/task-{index}", {"data": make_random_bytes(index, 9_000)})
        )
        store.pin(f"bench-{index}")
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        command = [sys.executable, "-c", CONCURRENT_PUSH_SCRIPT, store.path, url]
        processes.append(subprocess.Popen(command, **pipes))
    for process in processes:
        process.stdout.readline()
    for process in processes:
        process.stdin.write(b"\n")
        process.stdin.close()
        process.stdout.close()
    assert [process.wait(200) for process in processes] == [0] * 8
    assert read_remote_files(url, make_path) == snapshot_directory(tmp_path / "tasks")
    assert len(Store.clone(url, make_path()).benches()) == 8


@on_http_backends
@pytest.mark.parametrize("fault", ["cut", "429", "500"])
def test_transient_faults_are_retried(service, store, tasks_directory, make_path, fault):
    url = service.create_url()
    service.proxy.fault = fail_each_request_once(fault)
    result = store.push(url)
    assert (result.revisions, result.benches) == (len(store.log()), ["two"])
    service.proxy.fault = fail_each_request_once(fault)
    assert read_remote_files(url, make_path) == snapshot_directory(tasks_directory)


@on_http_backends
def test_push_succeeds_when_any_write_response_is_dropped(
    service, store, tasks_directory, url, make_path
):
    for failing_index in itertools.count():
        write_counter = itertools.count()
        store.add(make_task(tasks_directory / f"more-{failing_index}"))

        def fail_one_write(request, write_counter=write_counter, failing_index=failing_index):
            is_write = request.method in ("PUT", "POST")
            return "500" if is_write and next(write_counter) == failing_index else None

        service.proxy.fault = fail_one_write
        assert store.push().revisions == 1
        if next(write_counter) <= failing_index:
            break
    service.proxy.reset_state()
    assert read_remote_files(url, make_path) == snapshot_directory(tasks_directory)


@on_http_backends
def test_persistent_outage_reports_http_status(service, store, tasks_directory, url, make_path):
    service.proxy.fault = lambda request: "refuse"
    store.add(make_task(tasks_directory / "task-6"))
    with pytest.raises(ForgestoreError, match="503"):
        store.push()
    service.proxy.reset_state()
    assert store.push().revisions == 1


@on_http_backends
def test_corrupted_upload_is_never_stored(service, store, tasks_directory, make_path):
    url = service.create_url()
    # Unique data.
    store.add(make_task(tasks_directory / "new", {"data": make_random_bytes(77, 200_000)}))
    service.proxy.fault = fail_each_request_once(
        "garble", lambda request: request.sent_bytes > 100_000
    )
    try:
        store.push(url)
    except ForgestoreError:
        store.push(url)
    assert read_remote_files(url, make_path) == snapshot_directory(tasks_directory)


@on_http_backends
def test_corrupted_download_is_never_delivered(service, tasks_directory, url, make_path):
    clone = Store.clone(url, make_path())
    output_directory = make_path()
    service.proxy.fault = lambda request: (
        "flip" if "range" in map(str.lower, request.headers) else None
    )
    with pytest.raises(DamageError):
        clone.checkout("main", output_directory)
    assert not output_directory.exists()
    service.proxy.reset_state()
    assert snapshot_checkout(clone, output_directory) == snapshot_directory(tasks_directory)


@on_all_backends
def test_corrupt_pack_with_correct_size_is_rejected(
    service, store, tasks_directory, url, make_path
):
    name, data = read_largest_file(url, "packs", ".pack")
    service.corrupt_file(url, name, data[:1000] + bytes([data[1000] ^ 1]) + data[1001:])
    with pytest.raises(DamageError) as exc_info:
        checkout_from(url, "main", output_directory := make_path())
    assert name.removeprefix("packs/") in exc_info.value.problems[0].path
    assert exc_info.value.problems[0].tasks
    assert not output_directory.exists()
    # The store has the only valid copy, so it must not be evicted.
    assert store.gc(evict=True).spared > 0
    store.gc()
    assert snapshot_checkout(store, make_path()) == snapshot_directory(tasks_directory)


@on_all_backends
@pytest.mark.parametrize("suffix", [".pack", ".idx"])
def test_push_resends_files_missing_from_remote(
    service, store, tasks_directory, url, make_path, suffix
):
    service.corrupt_file(url, read_largest_file(url, "packs", suffix)[0], None)
    with pytest.raises(DamageError):
        checkout_from(url, "main", make_path())
    assert store.push().bytes > 0
    assert read_remote_files(url, make_path) == snapshot_directory(tasks_directory)


@on_all_backends
@pytest.mark.parametrize("change", ["revision", "bench"])
def test_rolled_back_remote_is_rejected(service, store, tasks_directory, url, make_path, change):
    checkpoint = service.create_checkpoint(url)
    if change == "revision":
        store.add(make_task(tasks_directory / "task-6"))
    else:
        store.pin("three")
    store.push()
    clone = Store.clone(url, make_path())
    service.restore_checkpoint(url, checkpoint)
    for command in (clone.pull, store.push, lambda: clone.checkout("two", make_path(), remote=url)):
        with pytest.raises(ConflictError, match="rolled back"):
            command()
    store.push(restore=True)
    assert clone.pull().revisions == 0
    assert read_remote_files(url, make_path) == snapshot_directory(tasks_directory)


@on_all_backends
@pytest.mark.parametrize("change", ["rewritten", "moved"])
def test_rewritten_remote_is_rejected(service, store, tasks_directory, url, make_path, change):
    checkpoint = service.create_checkpoint(url)
    other_store = Store.clone(url, make_path())
    if change == "moved":
        store.pin("one", "task-0")
        other_store.pin("one", "task-1")
    else:
        store.retire("task-0", note="ours")
        other_store.retire("task-1", note="theirs")
    store.push()
    service.restore_checkpoint(url, checkpoint)
    other_store.push()
    original_state = store.log(), store.benches()
    with pytest.raises(ConflictError, match=change):
        store.pull()
    assert (store.log(), store.benches()) == original_state


@on_all_backends
def test_evicted_content_is_fetched_on_demand(service, store, tasks_directory, url, make_path):
    store.add(
        make_task(tasks_directory / "unpushed", {"environment/own": make_random_bytes(2, 70_000)})
    )
    assert store.gc(evict=True).freed > 5 * 70_000
    result = store.verify()
    assert (result.ok, result.tasks, result.absent) == (True, 1, 6)
    assert snapshot_checkout(store, make_path()) == snapshot_directory(tasks_directory)


@on_http_backends
def test_killed_push_leaves_old_or_new_state(service, store, tasks_directory, url, make_path):
    """Check that a push that is killed at any request leaves the old or the new remote state.

    Each run is killed a few requests later. The server still receives the last request.
    """
    old_files = snapshot_directory(tasks_directory)
    rng = random.Random(1)
    store.add(make_task(tasks_directory / "task-6", {"data": make_random_bytes(6, 70_000)}))
    kill_index = rng.randint(2, 5)
    while True:
        request_counter = itertools.count()
        processes = []

        def kill_at_request(
            request, request_counter=request_counter, kill_index=kill_index, processes=processes
        ):
            if next(request_counter) == kill_index:
                processes[0].kill()

        service.proxy.fault = kill_at_request
        processes.append(subprocess.Popen(build_command_line("--store", store.path, "push")))
        exit_status = processes[0].wait(60)
        service.proxy.reset_state()
        time.sleep(0.1)
        assert read_remote_files(url, make_path) in (old_files, snapshot_directory(tasks_directory))
        if exit_status == 0:
            break
        assert exit_status == -9
        kill_index += rng.randint(2, 5)
    assert read_remote_files(url, make_path) == snapshot_directory(tasks_directory)


@on_http_backends
def test_credentials_never_appear_in_store_or_errors(
    service, store, tasks_directory, url, make_path, monkeypatch
):
    clone = Store.clone(url, make_path())
    clone.pull(everything=True)
    for path in (*list_files(store.path), *list_files(clone.path)):
        assert service.secret.encode() not in path.read_bytes()
    for name, value in service.invalid_env.items():
        monkeypatch.setenv(name, value)
    process = run_cli("--store", store.path, "push", status=1)
    assert "credential" in process.stderr or "token" in process.stderr
    invalid_secrets = set(service.invalid_env.values()) - set(service.env.values())
    assert not any(secret in process.stderr for secret in (service.secret, *invalid_secrets))
