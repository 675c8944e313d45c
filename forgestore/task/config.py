"""Read and edit a package's task.toml."""

import math
import re
from collections.abc import Mapping
from datetime import date, time
from typing import Annotated, Any

import msgspec
import tomli

from forgestore.base.seal_mode import SEAL_MODES, Mode
from forgestore.task.toml_version import require_toml_1_0
from forgestore.task.tree import TaskTree

CONFIG_FILENAME = b"task.toml"
_MAX_METADATA_DEPTH = 32


class Waiver(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """An audit finding that the task declares to be a false positive."""

    path: str
    digest: Annotated[str, msgspec.Meta(pattern=r"\Asha256:[0-9a-f]{64}\Z")]
    reason: str = ""


class ForgestoreSettings(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The `[metadata.forgestore]` table."""

    seal: Mode | None = None
    waive: tuple[Waiver, ...] = ()


def read_config(tree: TaskTree) -> dict[str, Any]:
    """Parse task.toml. Raise `ValueError` if it is missing or invalid."""
    data = tree.read_file(CONFIG_FILENAME)
    if data is None:
        raise ValueError("is not a file of the package")
    try:
        text = data.decode("utf-8-sig")
        config = tomli.loads(text)
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise ValueError(f"is not UTF-8 (at line {line}); save it as UTF-8") from None
    except tomli.TOMLDecodeError as error:
        last_line = f"at line {len(data.splitlines())}"
        raise ValueError(f"is not TOML: {error}".replace("at end of document", last_line)) from None
    except RecursionError:
        raise ValueError("is nested too deeply") from None
    require_toml_1_0(text)
    return config


def set_docker_images(data: bytes, images: Mapping[tuple[str | int, ...], str | None]) -> bytes:
    """Return `data` with `docker_image` set in each table of `images`, or removed if None.

    The rest of the file keeps its formatting.
    """
    import tomlkit

    document = tomlkit.parse(data.decode("utf-8-sig"))
    for table_path, image in images.items():
        table: Any = document
        for key in table_path[:-1]:
            table = table[key] if isinstance(key, int) else table.setdefault(key, {})
        if len(table_path) > 1 and isinstance(table, dict) and table_path[-1] not in table:
            new_table = tomlkit.inline_table()  # tomlkit misplaces a header below dotted keys
            inherited_settings = _get_inherited_settings(document.unwrap(), table_path)
            new_table.update(inherited_settings | {"docker_image": image})
            table[table_path[-1]] = new_table
        table = table.setdefault(table_path[-1], {}) if isinstance(table, dict) else None
        if not isinstance(table, dict):
            raise ValueError(f"{CONFIG_FILENAME.decode()} has an `environment` that is not a table")
        if image is None:
            del table["docker_image"]
        else:
            table["docker_image"] = image
    text = tomlkit.dumps(document).encode()
    is_crlf = data.count(b"\r\n") == data.count(b"\n") > 0
    return re.sub(rb"\r?\n", b"\r\n", text) if is_crlf else text


def _get_inherited_settings(
    config: Mapping[str, Any], table_path: tuple[str | int, ...]
) -> dict[str, Any]:
    """Return the settings for a verifier's new `environment` table.

    A verifier without that table inherits another table's settings, so the new table must copy
    them.
    """
    verifier = config.get("verifier")
    verifier = verifier if isinstance(verifier, dict) else {}
    if table_path[0] == "verifier" and verifier.get("environment_mode") != "separate":
        raise ValueError(
            "a step builds tests/Dockerfile, whose image only [verifier.environment] could name, "
            "and that would make all verifiers separate; move it to the step's own tests/"
        )
    return dict(_get_environment_table(verifier if "environment" in verifier else config))


def parse_forgestore_settings(config: Mapping[str, Any]) -> ForgestoreSettings:
    """Return `[metadata.forgestore]`. Raise `ValueError` if it is invalid."""
    table = config.get("metadata")
    try:
        return msgspec.convert(
            table.get("forgestore", {}) if isinstance(table, dict) else {}, ForgestoreSettings
        )
    except msgspec.ValidationError as error:
        usage = f"it takes `seal`, one of {', '.join(SEAL_MODES)}, and `waive`, a list of tables"
        usage += " with the `path` and `digest` of a finding, and a `reason`"
        raise ValueError(f"has an invalid [metadata.forgestore]: {error}; {usage}") from None


def get_workdir(config: Mapping[str, Any]) -> str | None:
    return str(_get_environment_table(config).get("workdir") or "") or None


def get_env_assignments(config: Mapping[str, Any], *table_names: str) -> tuple[str, ...]:
    """Return the `env` entries of the tables `table_names` as `NAME=VALUE` strings."""
    env_tables = (
        table.get("env") for table in map(config.get, table_names) if isinstance(table, dict)
    )
    return tuple(
        f"{name}={value}"
        for env_table in env_tables
        if isinstance(env_table, dict)
        for name, value in env_table.items()
    )


def _get_environment_table(config: Mapping[str, Any]) -> Mapping[str, Any]:
    table = config.get("environment")
    return table if isinstance(table, dict) else {}


def extract_metadata(config: Mapping[str, Any]) -> dict[str, Any]:
    """Return `[metadata]` as JSON-compatible values. Raise `ValueError` if it is invalid."""
    table = config.get("metadata", {})
    if not isinstance(table, dict):
        raise ValueError("has a `metadata` that is not a table")
    return {key: _to_json_value(value, _MAX_METADATA_DEPTH) for key, value in table.items()}


def _to_json_value(value: Any, remaining_depth: int) -> Any:
    if isinstance(value, str):
        return value
    if not remaining_depth:
        raise ValueError(f"has metadata nested more than {_MAX_METADATA_DEPTH} levels deep")
    if isinstance(value, dict):
        return {key: _to_json_value(child, remaining_depth - 1) for key, child in value.items()}
    if isinstance(value, list):
        return [_to_json_value(child, remaining_depth - 1) for child in value]
    if isinstance(value, date | time):
        return value.isoformat()
    fits_json = math.isfinite(value) if isinstance(value, float) else abs(value) < 1 << 63
    return value if fits_json else str(value)


class BuildSettings(msgspec.Struct, frozen=True):
    """The settings in `[environment]` that a build uses."""

    build_timeout_sec: Annotated[float, msgspec.Meta(ge=0)] = 600


def get_build_timeout(config: Mapping[str, Any]) -> float:
    """Return the build timeout in seconds, without validating the other settings."""
    return convert_table(config.get("environment", {}), BuildSettings).build_timeout_sec


def convert_table[T](table: object, struct_type: type[T]) -> T:
    """Convert a TOML table to `struct_type`, with the coercions that Harbor applies."""
    try:
        return msgspec.convert(table, struct_type, strict=False)
    except msgspec.ValidationError as error:
        raise ValueError(f"task.toml does not match Harbor's schema: {error}") from None
