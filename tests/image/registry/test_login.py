"""Tests for registry credentials, challenges, TLS and malformed responses."""

import base64
import codecs
import json
import os
from contextlib import ExitStack, closing

import pytest

from forgestore import DamageError, ForgestoreError
from forgestore.image.registry import credentials
from tests.helpers.common import run_cli
from tests.image.registry.servers import (
    ENCODED_LOGIN,
    IDENTITY_TOKEN,
    PASSWORD,
    USER,
    FakeHttpServer,
    create_certificate,
    start_registry,
)
from tests.image.registry.support import (
    add_image,
    make_random_layer,
    pull_image,
    write_docker_config,
)

LAYER = make_random_layer("one")
INVALID_LOGIN = base64.b64encode(b"pusher:wrong-5e1d").decode()


@pytest.fixture
def image(store):
    return add_image(store, LAYER)


@pytest.fixture
def install_helper(tmp_path, monkeypatch):
    """A function that installs docker-credential-test with the credentials of one server."""

    def write_helper_script(server, user, secret):
        response = json.dumps({"ServerURL": server, "Username": user, "Secret": secret})
        fallback = "echo credentials not found in native keychain; exit 1"
        script = (
            f"[ \"$1 $(cat)\" = 'get {server}' ] || {{ {fallback}; }}\ncat <<'E'\n{response}\nE\n"
        )
        (path := tmp_path / "docker-credential-test").write_text(f"#!/bin/sh\n{script}")
        path.chmod(0o755)
        return path

    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    return write_helper_script


def test_credentials_are_found_in_all_docker_locations(install_helper):
    def find_with_config(host="a.test:5000", **config):
        write_docker_config(**config)
        return credentials.find_credentials(host)

    expected = credentials.RegistryCredentials(f"{USER}:{PASSWORD}".encode())
    hub_url = "https://index.docker.io/v1/"
    no_credentials = credentials.find_credentials("a.test")
    assert no_credentials == find_with_config(auths={"a.test": {"auth": ENCODED_LOGIN}}) != expected
    url_auths = {"https://a.test:5000/v2/": {"auth": ENCODED_LOGIN, "email": "x"}}
    assert find_with_config(auths=url_auths) == expected
    password_auths = {"a.test:5000": {"username": USER, "password": PASSWORD}}
    assert find_with_config(auths=password_auths) == expected
    assert find_with_config("docker.io", auths={hub_url: {"auth": ENCODED_LOGIN}}) == expected
    install_helper("a.test:5000", USER, PASSWORD)
    invalid_auths = {"a.test:5000": {"auth": INVALID_LOGIN}}
    assert find_with_config(credsStore="test", auths=invalid_auths) == expected
    assert find_with_config(credsStore="absent", credHelpers={"a.test:5000": "test"}) == expected
    fallback_auths = {"b.test": {"auth": ENCODED_LOGIN}}
    assert find_with_config("b.test", credsStore="test", auths=fallback_auths) == expected
    install_helper(hub_url, "<token>", IDENTITY_TOKEN)
    assert find_with_config("docker.io", credsStore="test").identity_token == IDENTITY_TOKEN
    path = write_docker_config(auths={"a.test": {"auth": ENCODED_LOGIN}})
    path.write_bytes(codecs.BOM_UTF8 + path.read_bytes() + b"\r\n")
    assert credentials.find_credentials("a.test") == expected


def test_invalid_config_or_helper_is_reported_without_secrets(install_helper):
    install_helper("a.test", USER, PASSWORD).write_text(
        f"#!/bin/sh\necho {ENCODED_LOGIN}; exit 1\n"
    )
    for config, message in [
        ({"auths": {"a.test": {"auth": f"{ENCODED_LOGIN}!"}}}, "config.json is not a valid"),
        ({"credsStore": "absent"}, "docker-credential-absent, which is not on PATH"),
        ({"credsStore": "test"}, "docker-credential-test returned no credentials"),
    ]:
        write_docker_config(**config)
        with pytest.raises(ForgestoreError, match=message) as exc_info:
            credentials.find_credentials("a.test")
        assert ENCODED_LOGIN not in f"{exc_info.value} {exc_info.value.hint}"


@pytest.mark.parametrize("entry", [{}, {"auth": INVALID_LOGIN}, {"identitytoken": "wrong-5e1d"}])
@pytest.mark.parametrize("fixture_name", ["registry", "token_registry"])
def test_rejected_login_hints_at_docker_login(store, image, request, fixture_name, entry):
    proxy = request.getfixturevalue(fixture_name)
    write_docker_config(auths={proxy.host: entry})
    with pytest.raises(ForgestoreError, match=r"returned HTTP 40[01]") as exc_info:
        store.image_push(image, proxy.repository)
    assert f"docker login {proxy.host}" in exc_info.value.hint
    assert INVALID_LOGIN not in str(exc_info.value) and "5e1d" not in str(exc_info.value)
    assert len(proxy.log) <= 4


@pytest.mark.parametrize(
    "entry", [{"auth": ENCODED_LOGIN}, {"auth": INVALID_LOGIN, "identitytoken": IDENTITY_TOKEN}]
)
def test_push_requests_one_token(store, token_registry, entry):
    layers = [LAYER, make_random_layer("two")]
    write_docker_config(auths={token_registry.host: entry})
    result = store.image_push(image := add_image(store, *layers), token_registry.repository)
    assert len(token_registry.tokens.log) == 1
    assert not any(
        ENCODED_LOGIN in str(request) or IDENTITY_TOKEN in str(request)
        for request in token_registry.log
    )
    assert pull_image(token_registry, result.name) == (image, layers)


def test_expired_token_is_renewed(store, image, token_registry):
    token_registry.tokens.expired_count = 1
    assert store.image_push(image, token_registry.repository).sent == 1
    assert len(token_registry.tokens.log) == 2


def test_loopback_push_ignores_netrc_and_http_proxy(store, image, registry, tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login other password other\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    with closing(FakeHttpServer(lambda request: (502, {}, b""))) as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.host}")
        monkeypatch.setenv("no_proxy", "other.test")
        assert store.image_push(image, registry.repository).sent == 1
    assert not proxy.log


def test_tls_certificate_is_verified(store, image, tmp_path, monkeypatch):
    create_certificate(tmp_path)
    tls_settings = {"certificate": f"{tmp_path}/cert.pem", "key": f"{tmp_path}/key.pem"}
    with start_registry(tmp_path, tls=tls_settings) as proxy:
        name = f"127.0.0.1:{proxy.upstream_port}/app"
        process = run_cli("--store", store.path, "image", "push", image, name, status=1)
        assert "certificate verify failed" in process.stderr
        assert "REQUESTS_CA_BUNDLE" in process.stderr
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", tls_settings["certificate"])
        assert pull_image(proxy, store.image_push(image, name).name) == (image, [LAYER])


@pytest.fixture
def start_scripted_registry():
    """A factory for fake registries that require a password and respond by HTTP method."""
    with ExitStack() as exit_stack:

        def start_server(**responses):
            def handle_request(request):
                if request.headers["Authorization"] != f"Basic {ENCODED_LOGIN}":
                    return responses.get("GET", (401, {"WWW-Authenticate": "Basic realm=x"}, b""))
                return responses[request.command]

            server = exit_stack.enter_context(closing(FakeHttpServer(handle_request)))
            write_docker_config(auths={server.host: {"auth": ENCODED_LOGIN}})
            return f"{server.host}/app"

        yield start_server


@pytest.mark.parametrize("method", ["HEAD", "PUT"])
def test_external_storage_never_receives_credentials(store, image, start_scripted_registry, method):
    def send_challenge(request):
        return 401, {"WWW-Authenticate": f'Bearer realm="http://{storage.host}/token"'}, b""

    with closing(FakeHttpServer(send_challenge)) as storage:
        location_header = {"Location": f"http://{storage.host}/blob"}
        name = start_scripted_registry(
            HEAD=(307 if method == "HEAD" else 404, location_header, b""),
            POST=(202, location_header, b""),
        )
        with pytest.raises(ForgestoreError, match="returned HTTP 401"):
            store.image_push(image, name)
    requests = [(request.command, request.headers["Authorization"]) for request in storage.log]
    assert requests == [(method, None)]


@pytest.mark.parametrize("address", ["", "ftp://127.0.0.1/x", "http://[/x"])
def test_non_https_address_is_rejected(store, image, start_scripted_registry, address):
    for responses in (
        {"GET": (401, {"WWW-Authenticate": f'Bearer realm="{address}"'}, b"")},
        {"HEAD": (404, {}, b""), "POST": (202, {"Location": address}, b"")},
    ):
        with pytest.raises(ForgestoreError, match="no HTTPS address"):
            store.image_push(image, start_scripted_registry(**responses))


@pytest.mark.parametrize("body", [b"<html>", b"{}", b'{"token": "a\\r\\nb"}'])
def test_token_response_without_token_is_rejected(store, image, start_scripted_registry, body):
    with closing(FakeHttpServer(lambda request: (200, {}, body))) as token_server:
        challenge = f'Bearer realm="http://{token_server.host}/",service="a,b", Basic realm="x"'
        with pytest.raises(ForgestoreError, match="returned no token"):
            store.image_push(
                image, start_scripted_registry(GET=(401, {"WWW-Authenticate": challenge}, b""))
            )
    assert token_server.log[0].path.endswith("service=a%2Cb")


def test_manifest_digest_is_verified(store, image, start_scripted_registry):
    digest_header = {"Docker-Content-Digest": f"sha256:{'0' * 64}"}
    with pytest.raises(DamageError, match="manifest digest mismatch"):
        store.image_push(
            image, start_scripted_registry(HEAD=(200, {}, b""), PUT=(201, digest_header, b""))
        )
    responses_without_digest = {"POST": (202, {"Location": "/upload"}, b""), "PUT": (201, {}, b"")}
    with pytest.raises(DamageError, match="manifest digest mismatch"):
        store.image_push(
            image, start_scripted_registry(HEAD=(404, {}, b""), **responses_without_digest)
        )
    name = start_scripted_registry(HEAD=(200, {}, b""), **responses_without_digest)
    assert store.image_push(image, name).sent == 0


def test_error_includes_registry_code_but_not_its_message(store, image, start_scripted_registry):
    body = json.dumps({"errors": [{"code": "TAG_INVALID", "message": ENCODED_LOGIN}]}).encode()
    with pytest.raises(ForgestoreError, match=r"\(TAG_INVALID\): the server returned HTTP 400$"):
        store.image_push(image, start_scripted_registry(HEAD=(200, {}, b""), PUT=(400, {}, body)))
    with pytest.raises(ForgestoreError, match="returned HTTP 404") as exc_info:
        store.image_push(image, start_scripted_registry(GET=(404, {}, b"")))
    assert "is an OCI registry" in exc_info.value.hint
