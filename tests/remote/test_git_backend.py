"""Tests specific to git hosts, run against Gitea. test_backends.py has the shared tests."""

import hashlib
import multiprocessing
import os
import shlex
import subprocess
import sys

import pytest

from forgestore import ConflictError, DamageError, ForgestoreError, NotFoundError, Store
from forgestore.base import http, retry
from forgestore.base.concurrency import start
from forgestore.remote.backends.git import content_branch
from forgestore.remote.backends.git.lfs import LfsClient
from forgestore.remote.remote import Remote
from tests.helpers.common import make_task, run_cli, run_git, snapshot_directory
from tests.invariants.task_factory import make_random_bytes, snapshot_checkout
from tests.operations.gate.support import add_image, write_task
from tests.remote import gitea
from tests.remote.servers import require_program

OTHER_USER_OPTIONS = ["-c", "user.name=Someone", "-c", "user.email=someone@example.com"]
CREDENTIAL_HELPER_TEMPLATE = '!f() { echo "$1" >>%s; echo username=pusher; echo password=%s; }; f'


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with gitea.start_service(tmp_path_factory.mktemp("gitea")) as service:
        yield service


@pytest.fixture
def host(server, monkeypatch):
    monkeypatch.setenv("NETRC", server.env["NETRC"])
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0.001)
    server.proxy.reset_state()
    return server


@pytest.fixture
def store(store, pool, request):
    """A store with packs unique to this test, since Gitea deduplicates across repositories."""
    make_task(pool / "delta", {"instruction.md": request.node.name})
    store.add(pool)
    store.pin("v1", ["alpha"])
    return store


def get_upload_requests(host):
    return [request for request in host.proxy.log if request.method == "PUT"]


def set_git_config(monkeypatch, key, value):
    for name, text in {"COUNT": "1", "KEY_0": key, "VALUE_0": value}.items():
        monkeypatch.setenv(f"GIT_CONFIG_{name}", text)


def set_pre_receive_hook(host, url, script):
    path = host.get_repository_path(url) / "hooks/pre-receive"
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_standard_git_clones_history_and_git_lfs_fetches_packs(host, store, tmp_path, monkeypatch):
    require_program("git-lfs")
    store.push(url := host.create_url(hooks=True))
    set_git_config(
        monkeypatch, "credential.helper", CREDENTIAL_HELPER_TEMPLATE % (os.devnull, host.secret)
    )
    run_git(tmp_path, "clone", "-q", url, clone := tmp_path / "clone")
    assert run_git(clone, "branch", "--show-current") == "main\n"
    assert run_git(clone, "rev-parse", "HEAD", "v1^{}").split() == [store.log()[0].revision] * 2
    run_git(clone, "fsck", "--strict")
    run_git(clone, "lfs", "install", "--local")
    run_git(clone, "checkout", "-q", "content")
    run_git(clone, "lfs", "fsck")
    [pack] = clone.glob("packs/*/*.pack")
    assert hashlib.sha256(pack.read_bytes()).hexdigest() == pack.stem
    repository = host.call_api("GET", f"repos/pusher/{host.get_repository_path(url).stem}")
    assert repository["default_branch"] == "main"


def test_push_and_clone_work_without_git_executable(host, store, pool, tmp_path, monkeypatch):
    url = host.create_url().removesuffix(".git")
    monkeypatch.setenv("PATH", "")
    store.push(url)
    clone = Store.clone(url, tmp_path / "clone")
    assert snapshot_checkout(clone, tmp_path / "out") == snapshot_directory(pool)


def test_only_missing_objects_are_transferred_after_repack(host, store, pool, tmp_path):
    for index in range(12):
        store.add(make_task(pool / "alpha", {"data": make_random_bytes(index, 50)}))
    store.push(url := host.create_url())
    host.run_git(url, "repack", "-adfq")
    pack_statistics = host.run_git(
        url, "verify-pack", "-s", *host.get_repository_path(url).glob("**/*.idx")
    )
    assert "chain length" in pack_statistics

    def measure_transfer_bytes(service):
        sizes = [
            request.sent_bytes + request.received_bytes
            for request in host.proxy.log
            if request.path.endswith(f"/git-{service}")
        ]
        host.proxy.reset_state()
        return max(sizes)

    first_push_bytes = measure_transfer_bytes("receive-pack")
    clone = Store.clone(url, tmp_path / "clone")
    first_pull_bytes = measure_transfer_bytes("upload-pack")
    store.add(make_task(pool / "epsilon"))
    store.push(url)
    assert measure_transfer_bytes("receive-pack") < first_push_bytes / 5
    assert clone.pull().revisions == 1
    assert measure_transfer_bytes("upload-pack") < first_pull_bytes / 4
    assert snapshot_checkout(clone, tmp_path / "out") == snapshot_directory(pool)


def test_checkout_makes_few_requests_besides_range_reads(host, store, tmp_path):
    store.push(url := host.create_url())
    host.proxy.reset_state()
    run_cli("checkout", "v1", tmp_path / "out", "--from", url, cwd=tmp_path)
    assert len([request for request in host.proxy.log if "Range" not in request.headers]) <= 12


def test_credential_helper_is_queried_and_notified(host, store, tmp_path, monkeypatch):
    url = host.create_url()
    calls_path = tmp_path / "calls"
    monkeypatch.setenv("NETRC", os.devnull)
    with pytest.raises(ForgestoreError, match="401") as exc_info:
        store.push(url)
    assert "credential helper" in exc_info.value.hint
    set_git_config(
        monkeypatch, "credential.helper", CREDENTIAL_HELPER_TEMPLATE % (calls_path, "wrong")
    )
    with pytest.raises(ForgestoreError, match="401"):
        store.push(url)
    set_git_config(
        monkeypatch, "credential.helper", CREDENTIAL_HELPER_TEMPLATE % (calls_path, host.secret)
    )
    assert store.push(url).benches == ["v1"]
    assert calls_path.read_text().split() == ["get", "erase", "get", "store"]


def test_url_credentials_are_used_but_not_saved(host, store, tmp_path, monkeypatch):
    url = host.create_url()
    monkeypatch.setenv("NETRC", host.invalid_env["NETRC"])
    url_with_login = url.replace("//", f"//pusher:{host.secret}@")
    assert store.push(url_with_login).remote == url
    assert Store.clone(url_with_login, tmp_path / "clone").config("remotes.origin") == url


@pytest.mark.parametrize(
    "url_template", ["ssh://git@127.0.0.1:{port}/{path}", "git@127.0.0.1:{path}"]
)
def test_ssh_transfers_history_and_lfs_credentials(
    host, store, pool, tmp_path, monkeypatch, url_template
):
    key_path = tmp_path / "key"
    path = f"pusher/{host.get_repository_path(host.create_url()).name}"
    subprocess.run(
        [require_program("ssh-keygen"), "-qt", "ed25519", "-N", "", "-f", key_path], check=True
    )
    known_hosts = tmp_path / "known_hosts"
    known_hosts.write_text(
        f"[127.0.0.1]:{host.ssh_port} {(host.home / 'host-key.pub').read_text()}"
    )
    ssh_command = [
        require_program("ssh"),
        "-F",
        os.devnull,
        "-i",
        str(key_path),
        "-p",
        str(host.ssh_port),
    ]
    options = ["-oIdentityAgent=none", f"-oUserKnownHostsFile={known_hosts}"]
    monkeypatch.setenv("GIT_SSH_COMMAND", shlex.join(ssh_command + options))
    monkeypatch.setenv("NETRC", os.devnull)
    url = url_template.format(port=host.ssh_port, path=path)
    with pytest.raises(ForgestoreError, match="Permission denied"):
        store.push(url)
    host.call_api("POST", "user/keys", title=path, key=key_path.with_suffix(".pub").read_text())
    if url.startswith("ssh:"):
        store.push(url)
    else:
        with pytest.raises(ForgestoreError, match="Cannot find repository"):
            store.push(url.replace("pool", "absent"))
        store.push(f"{host.proxy.url}/{path}".replace("//", f"//pusher:{host.secret}@"))
        clone = Store.clone(url, tmp_path / "clone")
        assert snapshot_checkout(clone, tmp_path / "out") == snapshot_directory(pool)
    assert host.run_git(url, "rev-parse", "main").strip() == store.log()[0].revision


@pytest.mark.parametrize("url", ["-oX@127.0.0.1:a", "git@127.0.0.1:-a", "ssh://`id`@127.0.0.1/a"])
def test_url_cannot_inject_ssh_options(url):
    with pytest.raises(ForgestoreError, match="malformed"):
        Remote(url)


def test_upload_uses_chunked_encoding_when_link_requires_it(host, store, pool, monkeypatch):
    request_batch = LfsClient._request_batch

    def request_batch_like_gitlab(*arguments):
        batch_objects = request_batch(*arguments)
        for batch_object in batch_objects:
            if upload := (batch_object.actions or {}).get("upload"):
                upload.header["Transfer-Encoding"] = "chunked"
        return batch_objects

    monkeypatch.setattr(LfsClient, "_request_batch", request_batch_like_gitlab)
    monkeypatch.setattr(http, "TIMEOUT_SECONDS", 5)
    store.push(url := host.create_url())
    clone = Store.clone(url, pool.parent / "clone")
    assert snapshot_checkout(clone, pool.parent / "out") == snapshot_directory(pool)


def test_read_returns_new_content_after_file_is_replaced(host):
    files = Remote(host.create_url()).files
    for data in (b"wrong", b"right"):
        files.put_file("packs/repaired", [data])
        files.publish_files()
        assert files.read_range("packs/repaired", 0, 5) == data


def test_push_to_missing_repository_hints_to_create_it(host, store):
    with pytest.raises(NotFoundError) as exc_info:
        store.push(f"{host.proxy.url}/pusher/absent.git")
    assert "create it" in exc_info.value.hint


@pytest.mark.parametrize(
    ("name", "message"), [("main", "not a forgestore"), ("content", "not create")]
)
def test_unrelated_branch_is_rejected_before_any_upload(host, store, name, message):
    url = host.create_url(auto_init=True, readme="Default", default_branch=name)
    with pytest.raises(ForgestoreError, match=message):
        store.push(url)
    assert not get_upload_requests(host)


def test_non_bench_tags_are_ignored(host, store, pool, tmp_path):
    store.push(url := host.create_url())
    host.run_git(url, "tag", "light", "main")
    host.run_git(url, *OTHER_USER_OPTIONS, "tag", "-m", "A release", "release", "main")
    host.run_git(url, *OTHER_USER_OPTIONS, "tag", "-m", "Elsewhere", "aside", "content")
    clone = Store.clone(url, tmp_path / "clone")
    assert [bench.name for bench in clone.benches()] == ["v1"]
    clone.pin("v2")
    assert clone.push().benches == ["v2"]
    for name in ("light", "release"):
        store.pin(name)
        with pytest.raises(ConflictError, match=f"{name}: is a tag on the host"):
            store.push(url)
        store.unpin(name)
    host.run_git(url, *OTHER_USER_OPTIONS, "tag", "-fm", "In a bench's place", "v1", "main")
    with pytest.raises(ConflictError, match="v1: is no longer a bench"):
        clone.pull()


def test_protected_branch_error_includes_host_message(host, store):
    url = host.create_url(hooks=True)
    rules_path = f"repos/pusher/{host.get_repository_path(url).stem}/branch_protections"
    host.call_api("POST", rules_path, rule_name="main", enable_push=False)
    with pytest.raises(ForgestoreError, match="protected branch main"):
        store.push(url)
    assert host.create_checkpoint(url).keys() == {content_branch.STAGING_REF}


def test_stale_ref_lock_fails_push_without_moving_refs(host, store):
    (host.get_repository_path(url := host.create_url()) / "refs/tags/v1.lock").touch()
    with pytest.raises(ForgestoreError, match=r"v1\.lock"):
        store.push(url)
    assert host.create_checkpoint(url).keys() == {content_branch.STAGING_REF}


def test_non_atomic_host_never_receives_bench_without_its_revision(host, store, pool, tmp_path):
    """Check the ref update order on a host without atomic pushes or custom ref namespaces."""
    host.run_git(url := host.create_url(), "config", "receive.advertiseAtomic", "false")
    set_pre_receive_hook(host, url, "! grep -E 'refs/forgestore|main'")
    with pytest.raises(ForgestoreError, match=r"main \(pre-receive hook declined"):
        store.push(url)
    assert host.create_checkpoint(url).keys() == {content_branch.CONTENT_REF}
    set_pre_receive_hook(host, url, "! grep refs/forgestore")
    assert store.push(url).bytes == 0
    clone = Store.clone(url, tmp_path / "clone")
    assert snapshot_checkout(clone, tmp_path / "out") == snapshot_directory(pool)
    assert clone.benches() == store.benches()


def test_push_of_empty_store_creates_remote(host, tmp_path):
    Store.init(tmp_path / "empty").push(url := host.create_url())
    assert Store.clone(url, tmp_path / "clone").log() == []


def test_packs_digest_is_empty_unless_it_matches_main(host, store, pool):
    store.push(url := host.create_url())
    first_head = Remote(url).read_head()
    store.add(make_task(pool / "epsilon"))
    store.push(url)
    assert Remote(url).read_head().packs not in ("", first_head.packs)
    host.run_git(url, "update-ref", "refs/heads/main", first_head.main)
    assert Remote(url).read_head().packs == ""


def test_files_are_published_periodically_and_uploaded_once(host, monkeypatch):
    url = host.create_url()
    Remote(url).files.put_file("packs/killed", [b"first"])
    assert Remote(url).files.list_sizes("packs") == {}
    monkeypatch.setattr(content_branch, "PUBLISH_INTERVAL_SECONDS", -1)
    Remote(url).files.put_file("packs/killed", [b"first"])
    assert Remote(url).files.list_sizes("packs") == {"killed": 5}
    assert len(get_upload_requests(host)) == 1
    results = [Remote(url).backend.create_file("heads/01", data) for data in (b"a", b"b")]
    assert results == [True, False]


def test_main_is_not_updated_if_corrupt_index_cannot_be_replaced(host, store, pool):
    store.push(url := host.create_url())
    sizes = Remote(url).files.list_sizes("packs")
    [index] = (name for name in sizes if name.endswith(".idx"))
    host.corrupt_file(url, f"packs/{index}", bytes(sizes[index]))
    host.run_git(url, "update-ref", "-d", "refs/heads/main")
    other_store = Store.init(store.path.with_name("other"))
    other_store.add(pool)
    with pytest.raises(DamageError, match="does not accept a new copy"):
        other_store.push(url)
    assert "refs/heads/main" not in host.create_checkpoint(url)


def test_files_are_readable_by_new_connection_and_after_fork(host):
    url = host.create_url()
    files = Remote(url).files
    files.put_file("packs/forked", [b"0123", b"4567"])
    files.publish_files()
    assert Remote(url).files.read_range("packs/forked", 2, 99) == b"234567"

    def check_read():
        sys.exit(files.read_range("packs/forked", 1, 2) != b"12")

    child = multiprocessing.get_context("fork").Process(target=check_read)
    child.start()
    child.join()
    assert (child.exitcode, files.read_range("packs/forked", 7, 1)) == (0, b"7")


@pytest.fixture
def count_prompts(host, tmp_path, monkeypatch):
    """Make a password prompt the only source of credentials, and return a prompt counter."""
    log = tmp_path / "prompts"
    program = tmp_path / "askpass"
    program.write_text(
        f'#!/bin/sh\necho "$1" >>{log}\n'
        f'case "$1" in Username*) echo pusher;; *) echo {host.secret};; esac\n'
    )
    program.chmod(0o755)
    monkeypatch.setenv("NETRC", os.devnull)
    monkeypatch.setenv("GIT_ASKPASS", str(program))
    return lambda: log.read_text().count("Password")


@pytest.mark.parametrize("can_fork", [True, False])
@pytest.mark.usefixtures("forced_process_pool")
def test_push_with_workers_prompts_once(host, store, count_prompts, monkeypatch, can_fork):
    monkeypatch.setattr(start, "can_fork", lambda: can_fork)
    assert store.push(host.create_url()).revisions == len(store.log())
    assert count_prompts() == 1


@pytest.mark.parametrize("can_fork", [True, False])
@pytest.mark.usefixtures("docker")
def test_gate_workers_fetch_through_parent(host, tmp_path, count_prompts, monkeypatch, can_fork):
    source = Store.init(tmp_path / "source")
    add_image(source)
    source.add([write_task(tmp_path / name, f"touch /tmp/done # {name}") for name in "abc"])
    source.push(url := host.create_url())
    clone = Store.clone(url, tmp_path / "clone")
    previous_count = count_prompts()
    monkeypatch.setattr(start, "can_fork", lambda: can_fork)
    assert [result.verdict for result in clone.gate(jobs=3).results] == ["pass"] * 3
    assert count_prompts() == previous_count + 1
