"""Tests that signatures match ssh-keygen's and are accepted by git."""

import os

import pytest
from hypothesis import given
from hypothesis import strategies as st

from forgestore import ForgestoreError, Store
from forgestore.git.objects import COMMIT, TAG
from forgestore.git.signing.key import PASSPHRASE_VARIABLE, SigningKey
from forgestore.storage.history import signatures
from tests.git.signing.support import SshKeyPair, run_ssh_keygen
from tests.helpers.common import make_task, run_cli, run_git

ARMOR_HEADER = "-----BEGIN SSH SIGNATURE-----"


def assert_git_verifies_signatures(store, signers_path):
    git_directory = store.path / "git"
    option = f"gpg.ssh.allowedSignersFile={signers_path}"
    revisions = run_git(git_directory, "rev-list", "main").split()
    run_git(git_directory, "-c", option, "verify-commit", *revisions)
    run_git(git_directory, "-c", option, "verify-tag", *run_git(git_directory, "tag").split())
    assert run_git(git_directory, "fsck", "--strict", "--no-dangling") == ""


@pytest.mark.parametrize("payload", [b"", b"one\n", bytes(range(256)) * 999], ids=len)
def test_signature_matches_ssh_keygen(trusted_key, payload):
    process = run_ssh_keygen("-Y", "sign", "-n", "git", "-f", trusted_key.path, input=payload)
    expected = process.stdout
    assert SigningKey(trusted_key.path).sign_payload(payload).to_armored() == expected


def test_git_verifies_every_revision_and_bench(store, remote, trusted_key, signers_file, tmp_path):
    clone = trusted_key.configure_store(Store.clone(remote, tmp_path / "other"))
    clone.add(make_task(tmp_path / "delta"))
    store.retire("alpha", note="easy")
    store.audit()
    store.push()
    assert clone.pull().merged
    assert {record.action for record in clone.log()} == {"add", "retire", "audit", "merge"}
    assert_git_verifies_signatures(clone, signers_file)
    identities = {(record.author, record.signing_key) for record in clone.log() + clone.benches()}
    assert identities == {(f"forgestore <{trusted_key.email}>", trusted_key.fingerprint)}
    assert trusted_key.email in run_cli("--store", clone.path, "log").stdout


@pytest.mark.parametrize("is_signed", [True, False])
def test_signature_like_text_is_not_parsed_as_signature(
    store, trusted_key, signers_file, tmp_path, is_signed
):
    note = f"x\n\ngpgsig y\n{SigningKey(trusted_key.path).sign_payload(b'').to_armored().decode()}"
    task_ids = [ARMOR_HEADER, "-----BEGIN PGP SIGNATURE-----", f"a {ARMOR_HEADER}"]
    if is_signed:
        trusted_key.configure_store(store)
    store.add([make_task(tmp_path / name) for name in task_ids], note=note)
    bench = store.pin("v1", task_ids)
    assert {task.task_id for task in store.ls("v1")} == set(task_ids)
    assert store.log()[-1].note == note
    assert bool(bench.signing_key) == bool(store.log()[-1].signing_key) == is_signed
    if is_signed:
        assert_git_verifies_signatures(store, signers_file)


@given(st.sampled_from([COMMIT, TAG]), st.binary(), st.data())
def test_any_edit_invalidates_signed_object(trusted_key, object_type, message, data):
    payload = b"first header\nsecond header\n\n" + message + b"\n"
    signature = SigningKey(trusted_key.path).sign_payload(payload)
    signed_data = signatures.attach_signature(object_type, payload, signature)
    assert signatures.detach_signature(object_type, signed_data) == (payload, signature)
    assert signature.is_valid_for(payload)
    offset = data.draw(st.integers(0, len(signed_data)))
    deleted_count = data.draw(st.integers(0, 1))
    inserted_bytes = data.draw(st.sampled_from([b"", b"\n", b"\n ", b" ", b"A", b"=", b"\r"]))
    edited_data = signed_data[:offset] + inserted_bytes + signed_data[offset + deleted_count :]
    detached_signature = signatures.detach_signature(object_type, edited_data)
    is_valid = False
    if detached_signature:
        edited_payload, edited_signature = detached_signature
        is_valid = edited_signature.is_valid_for(edited_payload)
    assert is_valid == (edited_data == signed_data)


@pytest.mark.parametrize("cipher", ["aes256-ctr", "aes256-gcm@openssh.com"])
def test_passphrase_is_required_only_for_signing(store, pool, tmp_path, monkeypatch, cipher):
    key = SshKeyPair(tmp_path / "locked", "-N", "sésame", "-a", "1", "-Z", cipher)
    monkeypatch.setenv(PASSPHRASE_VARIABLE, "sésame")
    key.configure_store(store).add(pool)
    for passphrase, expected_message in [
        ("wrong", "cannot be decrypted"),
        ("", "has a passphrase"),
    ]:
        monkeypatch.setenv(PASSPHRASE_VARIABLE, passphrase)
        with pytest.raises(ForgestoreError, match=expected_message) as exc_info:
            store.retire("alpha", note="easy")
        assert PASSPHRASE_VARIABLE in exc_info.value.hint
    store.push(tmp_path / "remote")
    assert store.checkout("main", tmp_path / "out").tasks == 3
    assert [revision.signing_key for revision in store.log()] == [key.fingerprint]


def test_config_rejects_unusable_signing_key(store, trusted_key, tmp_path):
    for file, expected_message in [
        (SshKeyPair(tmp_path / "other", "-t", "ecdsa").path, "not an Ed25519 key"),
        (trusted_key.path.with_suffix(".pub"), "not a private key"),
        (tmp_path / "absent", "cannot be read"),
        (tmp_path, "cannot be read"),
    ]:
        with pytest.raises(ForgestoreError, match=expected_message):
            store.config("signing.key", str(file))
    assert store.config("signing.key") is None


def test_missing_key_never_produces_unsigned_revision(
    store, pool, trusted_key, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv(PASSPHRASE_VARIABLE, "that of another key")
    crlf_key = trusted_key.path.read_bytes().replace(b"\n", b"\r\n")
    (tmp_path / "key").write_bytes(b"\xef\xbb\xbf" + crlf_key)
    assert store.config("signing.key", "key") == str(tmp_path / "key")
    (tmp_path / "key").unlink()
    with pytest.raises(ForgestoreError, match="cannot be read"):
        store.add(pool)
    assert store.log() == []
    store.config("signing.key", "")
    store.add(pool)
    assert store.log()[0].signing_key is None


def test_reading_signed_history_does_not_import_cryptography(store, remote):
    env = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    import_log = run_cli("--store", store.path, "benches", env=env).stderr
    assert "dulwich" in import_log
    assert "cryptography" not in import_log


@pytest.mark.parametrize("command", ["add", "image_add", "pin", "audit", "build", "gate"])
def test_missing_key_fails_before_any_work(store, command):
    (store.path / "config.toml").write_text('signing.key = "lost"')
    with pytest.raises(ForgestoreError, match="the signing key"):
        getattr(store, command)("anything")
