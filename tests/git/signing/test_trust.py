"""Tests that a store with trusted signers accepts only history that they signed."""

import pytest

from forgestore import DamageError, ForgestoreError, Store, checkout_from
from forgestore.git.objects import TAG
from forgestore.git.pack_stream import GitObject
from forgestore.git.signing.sshsig import SshSignature
from forgestore.storage.history.repository import History, RefSnapshot
from forgestore.storage.layout import get_cache_store_path
from tests.git.signing.support import write_signers_file
from tests.helpers.common import make_task, run_cli, run_git, snapshot_directory


@pytest.fixture
def clone(remote, signers_file, tmp_path):
    return Store.clone(remote, tmp_path / "clone", trust=signers_file)


def collect_rejections(function, *arguments, **options):
    with pytest.raises(DamageError) as exc_info:
        function(*arguments, **options)
    return {problem.path: problem.reason for problem in exc_info.value.problems}


def push_new_bench(store):
    """Push a new revision and a bench, and return the paths under which a rejection lists them."""
    revision = store.retire("alpha", note="easy").revision
    store.pin("v2")
    store.push()
    return {f"the revision {revision[:12]}", "the bench v2"}


@pytest.mark.parametrize(
    "expected_reason", ["is unsigned", "not trusted", "signed as boss@example.org"]
)
def test_pull_lists_every_untrusted_object_and_changes_nothing(
    store, clone, signers_file, trusted_key, untrusted_key, expected_reason
):
    signers_file.unlink()  # the clone has its own copy
    if expected_reason == "is unsigned":
        store.config("signing.key", "")
    elif expected_reason == "not trusted":
        untrusted_key.configure_store(store, trusted_key.email)
    else:
        trusted_key.configure_store(store, "boss@example.org")
    untrusted_names = push_new_bench(store)
    initial_snapshot = snapshot_directory(clone.path / "git")
    reasons = collect_rejections(clone.pull)
    assert reasons.keys() == untrusted_names
    assert all(expected_reason in reason for reason in reasons.values())
    assert snapshot_directory(clone.path / "git") == initial_snapshot
    assert clone.verify().ok


def test_trusted_key_may_sign_without_email(store, clone, trusted_key):
    push_new_bench(trusted_key.configure_store(store, ""))
    assert clone.pull().benches == ["v2"]


def test_signed_head_does_not_validate_unsigned_ancestors(
    store, pool, trusted_key, signers_file, tmp_path
):
    unsigned_revision = store.add(pool).revision
    store.remote_add("origin", tmp_path / "remote")
    push_new_bench(trusted_key.configure_store(store))
    process = run_cli("clone", "remote", "--trust", signers_file, cwd=tmp_path, status=3)
    assert process.stderr.count("is unsigned") == 1
    assert unsigned_revision[:12] in process.stderr
    assert not (tmp_path / ".forgestore").exists() and ".forgestore" not in process.stderr


def test_pull_rejects_tampered_signed_bench(store, clone):
    history = History(store.path / "git", "")
    refs = history.read_refs()
    tampered_tag = history.objects.read_object(refs.tags["v1"], TAG).replace(b"tag v1", b"tag v2")
    history.objects.add_object(TAG, tampered_tag)
    history.update_refs(
        refs, RefSnapshot(refs.main, refs.tags | {"v2": GitObject(TAG, tampered_tag).id})
    )
    store.push()
    assert collect_rejections(clone.pull) == {"the bench v2": "does not match its signature"}


def test_pull_rejects_renamed_signed_bench(store, clone):
    run_git(store.path / "git", "update-ref", "refs/tags/v2", "refs/tags/v1")
    store.push()
    assert "the ref v2 points to the tag v1" in "".join(collect_rejections(clone.pull).values())


def test_existing_history_is_verified_when_trust_is_set_or_narrowed(
    store, remote, trusted_key, untrusted_key, signers_file, tmp_path
):
    untrusted_names = push_new_bench(untrusted_key.configure_store(store))
    clone = Store.clone(remote, tmp_path / "c")
    both_signers_file = write_signers_file(tmp_path / "both", trusted_key, untrusted_key)
    for _ in range(2):
        assert collect_rejections(clone.pull, trust=signers_file).keys() == untrusted_names
        assert collect_rejections(clone.pull).keys() == untrusted_names
        assert {problem.path for problem in clone.verify().problems} == untrusted_names
        assert clone.pull(trust=both_signers_file).revisions == 0
        assert clone.verify().ok


def test_malformed_signers_file_does_not_replace_existing_one(store, clone, signers_file):
    store.config("signing.key", "")
    untrusted_names = push_new_bench(store)
    signers_file.write_text("nonsense")
    with pytest.raises(ForgestoreError, match="line 1"):
        clone.pull(trust=signers_file)
    assert collect_rejections(clone.pull).keys() == untrusted_names


def test_rejected_clone_into_empty_directory_keeps_signers(remote, untrusted_key, tmp_path):
    (tmp_path / "c").mkdir()
    other_signers_file = write_signers_file(tmp_path / "s", untrusted_key)
    reasons = collect_rejections(Store.clone, remote, tmp_path / "c", trust=other_signers_file)
    assert collect_rejections(Store(tmp_path / "c").pull, remote) == reasons
    with pytest.raises(DamageError) as exc_info:
        Store(tmp_path / "c").pull(remote)
    assert str(tmp_path / "c/allowed_signers") in exc_info.value.hint


def test_explicit_store_in_cache_directory_keeps_signers(remote, signers_file):
    clone = Store.clone(remote, get_cache_store_path("mine"), trust=signers_file)
    assert (clone.path / "allowed_signers").read_text() == signers_file.read_text()


def test_cache_store_uses_trust_of_each_command(remote, signers_file, untrusted_key, tmp_path):
    other_signers_file = write_signers_file(tmp_path / "others", untrusted_key)
    for trust in (None, signers_file):
        reasons = collect_rejections(
            checkout_from, remote, "v1", tmp_path / "no", trust=other_signers_file
        )
        assert "the bench v1" in reasons
        assert checkout_from(remote, "v1", tmp_path / "out", trust=trust).tasks == 3
    assert not (tmp_path / "no").exists()


def test_pull_checks_only_new_signatures_and_verify_checks_all(store, clone, monkeypatch):
    calls = []
    is_valid_for = SshSignature.is_valid_for
    monkeypatch.setattr(
        SshSignature, "is_valid_for", lambda *args: calls.append(args) or is_valid_for(*args)
    )
    push_new_bench(store)
    clone.pull()
    clone.pull()
    assert len(calls) == 2
    assert clone.verify().ok
    assert len(calls) == 2 + len(clone.log()) + len(clone.benches())


def test_unsigned_local_revisions_are_allowed(store, clone, signers_file, tmp_path):
    clone.add(make_task(tmp_path / "delta"))
    push_new_bench(store)
    assert clone.pull(trust=signers_file).merged
    assert clone.verify().ok


def test_pull_rejects_unsigned_duplicate_of_signed_bench(store, clone, remote, tmp_path):
    unsigned_clone = Store.clone(remote, tmp_path / "twin")
    assert unsigned_clone.pin("v2", ["beta"]).digest == store.pin("v2", ["beta"]).digest
    store.push()
    clone.pull()
    unsigned_clone.push(tmp_path / "mirror")
    assert collect_rejections(clone.pull, tmp_path / "mirror").keys() == {"the bench v2"}


def test_unsigned_bench_is_rejected_by_push_and_trusted_checkout(
    clone, remote, signers_file, tmp_path
):
    clone.pin("mine", ["beta"])
    initial_snapshot = snapshot_directory(remote)
    assert collect_rejections(clone.push).keys() == {"the bench mine"}
    assert snapshot_directory(remote) == initial_snapshot
    assert collect_rejections(clone.checkout, "mine", tmp_path / "out", trust=signers_file)
    assert clone.checkout("mine", tmp_path / "out").tasks == 1


def test_checkout_rejects_history_that_failed_verification(clone, untrusted_key, tmp_path):
    other_signers_file = write_signers_file(tmp_path / "others", untrusted_key)
    reasons = collect_rejections(clone.pull, trust=other_signers_file)
    assert collect_rejections(clone.checkout, "v1", tmp_path / "out") == reasons
