"""Read and edit a store's config.toml."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
import tomli

from forgestore.errors import ForgestoreError, format_suggestion
from forgestore.fs import atomic
from forgestore.git.signing.allowed_signers import DEFAULT_EMAIL
from forgestore.git.signing.key import SigningKey

REMOTE_NAME_PATTERN = re.compile(r"[A-Za-z0-9][\w-]*", re.ASCII)
_CONTROL_CHARACTER = re.compile(r"[\0-\x1f\x7f\ud800-\udfff]")
_KEYS = ("user.name", "user.email", "signing.key")
_KEYS_HINT = f"the keys are {', '.join(_KEYS)} and remotes.NAME"


class UserConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    name: str | None = None
    email: str | None = None

    def format_identity(self) -> str:
        """Return the author of revisions as `NAME <EMAIL>`, without characters that git rejects."""
        name, email = (
            re.sub("[<>]", "", _CONTROL_CHARACTER.sub("", text)).strip()
            for text in (self.name or "", self.email or "")
        )
        return f"{name or 'forgestore'} <{email or DEFAULT_EMAIL}>"


class SigningConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    key: str | None = None

    def get_signing_key(self, store_path: Path) -> SigningKey | None:
        """Return the configured signing key, or None if signing is disabled.

        Its path may start with `~` or be relative to the store.
        """
        return SigningKey(store_path / os.path.expanduser(self.key)) if self.key else None


class StoreConfig(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    user: UserConfig = UserConfig()
    signing: SigningConfig = SigningConfig()
    remotes: dict[str, str] = {}


def load_config(path: Path) -> StoreConfig:
    try:
        return msgspec.convert(tomli.loads(path.read_text("utf-8-sig")), StoreConfig)
    except FileNotFoundError:
        return StoreConfig()
    except ValueError as error:
        raise ForgestoreError(f"{path}: {error}", f"edit the file; {_KEYS_HINT}") from None


def get_value(config: StoreConfig, key: str) -> str | None:
    table, name = _split_key(key)
    value: str | None = msgspec.to_builtins(config)[table].get(name)
    return value


def set_value(path: Path, key: str, value: str) -> None:
    table, name = _split_key(key)
    is_key_file = key == "signing.key" and value
    if is_key_file:
        value = str(Path(os.path.expanduser(value)).absolute())
    if _CONTROL_CHARACTER.search(value):
        raise ForgestoreError(f"{value!r} is not printable UTF-8 text", "give another value")
    if is_key_file:
        SigningKey(Path(value)).load_private_key()
    with _edit_table(path, table) as settings_table:
        settings_table[name] = value


def remove_remote(path: Path, name: str) -> None:
    with _edit_table(path, "remotes") as urls:
        urls.pop(name, None)


@contextmanager
def _edit_table(path: Path, table: str) -> Iterator[dict[str, str]]:
    """Yield a TOML table to modify, then save the file with its comments preserved."""
    import tomlkit

    document = tomlkit.parse(path.read_text("utf-8-sig") if path.exists() else "")
    yield document.setdefault(table, {})
    atomic.write_file(path, [tomlkit.dumps(document).encode()])


def _split_key(key: str) -> tuple[str, str]:
    table, _, name = key.partition(".")
    if key in _KEYS or (table == "remotes" and REMOTE_NAME_PATTERN.fullmatch(name)):
        return table, name
    raise ForgestoreError(f"{key} is not a config key{format_suggestion(key, _KEYS)}", _KEYS_HINT)
