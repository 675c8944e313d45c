"""Find the credentials saved by `docker login`. Errors never quote the config file or a helper.

The Docker SDK is not used: it treats a file with a BOM as empty, reads the home directory despite
DOCKER_CONFIG, and includes a helper's output in its errors.
"""

import base64
import codecs
import os
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path

import msgspec

from forgestore.base.encoding import from_json, to_bytes
from forgestore.errors import ForgestoreError
from forgestore.image.registry.reference import DOCKER_HUB, normalize_host

_DOCKER_HUB_KEY = "https://index.docker.io/v1/"
_NOT_FOUND_MESSAGE = b"credentials not found in native keychain"


class RegistryCredentials(msgspec.Struct, frozen=True):
    """Registry credentials. `login` is `user:password`; `identity_token` is a refresh token."""

    login: bytes = b""
    identity_token: str = ""

    @property
    def basic_authorization(self) -> str:
        """The value of a Basic Authorization header, or an empty string."""
        return f"Basic {base64.b64encode(self.login).decode()}" if self.login else ""


class _AuthEntry(msgspec.Struct, frozen=True):
    auth: bytes = b""  # msgspec decodes base64
    username: str = ""
    password: str = ""
    identitytoken: str = ""


class _DockerConfig(msgspec.Struct, frozen=True, rename="camel"):
    auths: dict[str, _AuthEntry] | None = None
    cred_helpers: dict[str, str] | None = None
    creds_store: str | None = None


class _HelperResponse(msgspec.Struct, frozen=True, rename="pascal"):
    username: str = ""
    secret: str = ""


def find_credentials(host: str) -> RegistryCredentials:
    """Return the credentials for `host`, which are empty if none are saved."""
    config = _load_docker_config()
    key = _DOCKER_HUB_KEY if host == DOCKER_HUB else host
    helper = (config.cred_helpers or {}).get(key, config.creds_store)
    if helper and (response := _query_helper(f"docker-credential-{helper}", key)).secret:
        if response.username == "<token>":
            return RegistryCredentials(identity_token=response.secret)
        return RegistryCredentials(_encode_login(response.username, response.secret))
    auths = config.auths or {}
    entries_by_host = {
        normalize_host(server_url.split("://")[-1].split("/")[0]): auths[server_url]
        for server_url in auths
    }
    entry = auths.get(key) or entries_by_host.get(host, _AuthEntry())
    login = entry.auth or _encode_login(entry.username, entry.password)
    return RegistryCredentials(login, entry.identitytoken)


def _encode_login(user: str, password: str) -> bytes:
    return to_bytes(f"{user}:{password}") if user or password else b""


def _load_docker_config() -> _DockerConfig:
    path = Path(os.environ.get("DOCKER_CONFIG") or Path.home() / ".docker", "config.json")
    try:
        data = path.read_bytes().removeprefix(codecs.BOM_UTF8).strip()
        return from_json(data or b"{}", _DockerConfig)
    except FileNotFoundError:
        return _DockerConfig()
    except ValueError:
        hint = "fix it, or delete it and run `docker login`"
        raise ForgestoreError(f"{path} is not a valid Docker config", hint) from None


def _query_helper(helper: str, key: str) -> _HelperResponse:
    if not (program := shutil.which(helper)):
        hint = "install it, or remove it from `credsStore` or `credHelpers`"
        raise ForgestoreError(f"Docker's config names {helper}, which is not on PATH", hint)
    process = subprocess.run([program, "get"], input=key.encode(), capture_output=True)
    if process.returncode and _NOT_FOUND_MESSAGE in process.stdout:
        return _HelperResponse()
    if not process.returncode:
        with suppress(ValueError):
            return from_json(process.stdout, _HelperResponse)
    hint = f"`echo {key} | {helper} get` shows why"
    raise ForgestoreError(f"{helper} returned no credentials for {key}", hint)
