"""Fixtures for registries with basic and token authentication."""

import os
from contextlib import closing

import bcrypt
import pytest

from forgestore.base import retry
from tests.image.registry.servers import (
    ENCODED_LOGIN,
    PASSWORD,
    USER,
    FakeTokenServer,
    start_registry,
)
from tests.image.registry.support import write_docker_config


@pytest.fixture(autouse=True)
def _no_retry_delay(monkeypatch):
    monkeypatch.setattr(retry, "INITIAL_DELAY_SECONDS", 0)


@pytest.fixture(scope="session")
def _basic_auth_proxy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("registry")
    password_hash = bcrypt.hashpw(PASSWORD.encode(), bcrypt.gensalt(4)).decode()
    (directory / "htpasswd").write_text(f"{USER}:{password_hash}\n")
    with start_registry(
        directory, {"htpasswd": {"realm": "tests", "path": f"{directory}/htpasswd"}}
    ) as proxy:
        yield proxy


@pytest.fixture(scope="session")
def _token_auth_proxy(tmp_path_factory):
    directory = tmp_path_factory.mktemp("registry")
    with (
        closing(FakeTokenServer(directory)) as token_server,
        start_registry(directory, {"token": token_server.settings}, relativeurls=True) as proxy,
    ):
        proxy.tokens = token_server
        yield proxy


def _prepare_registry(proxy):
    """Reset `proxy`, write its credentials to the Docker config, and select a new repository."""
    proxy.reset_state()
    proxy.repository = f"{proxy.host}/team/r{os.urandom(4).hex()}"
    write_docker_config(auths={proxy.host: {"auth": ENCODED_LOGIN}})
    return proxy


@pytest.fixture
def registry(_basic_auth_proxy, _isolated_docker_environment):
    return _prepare_registry(_basic_auth_proxy)


@pytest.fixture
def token_registry(_token_auth_proxy, _isolated_docker_environment):
    _token_auth_proxy.tokens.log.clear()
    return _prepare_registry(_token_auth_proxy)
