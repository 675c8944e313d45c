"""Fixtures for the signing tests."""

import pytest

from tests.git.signing.support import SshKeyPair, write_signers_file


@pytest.fixture(scope="session")
def trusted_key(tmp_path_factory):
    return SshKeyPair(tmp_path_factory.mktemp("keys") / "owner")


@pytest.fixture(scope="session")
def untrusted_key(tmp_path_factory):
    return SshKeyPair(tmp_path_factory.mktemp("keys") / "stranger")


@pytest.fixture
def signers_file(tmp_path, trusted_key):
    return write_signers_file(tmp_path / "signers", trusted_key)


@pytest.fixture
def remote(store, pool, trusted_key, tmp_path):
    """The origin of `store`, with one revision and the bench v1, both signed with `trusted_key`."""
    trusted_key.configure_store(store).add(pool)
    store.pin("v1")
    store.remote_add("origin", tmp_path / "remote")
    store.push()
    return tmp_path / "remote"
