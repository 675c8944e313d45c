"""Generate the manifests of a Harbor dataset, with names that Harbor accepts."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import msgspec

from forgestore.base.digest import sha256
from forgestore.base.encoding import to_bytes, to_json
from forgestore.catalog.refs import TaskSelection
from forgestore.errors import Problem, UsageError

DATASET_FILENAME = "dataset.toml"
REGISTRY_FILENAME = "registry.json"

_NAME_COMPONENT = r"[A-Za-z0-9][A-Za-z0-9._-]*"
_QUALIFIED_NAME = re.compile(rf"(?!.*\.\.){_NAME_COMPONENT}/{_NAME_COMPONENT}")


class DatasetRow(NamedTuple):
    """A task's id, and its name and digest in Harbor."""

    task_id: str
    name: str
    harbor_digest: str | None


def resolve_dataset_name(requested_name: str | None, ref: str) -> str:
    if requested_name is not None and not _QUALIFIED_NAME.fullmatch(requested_name):
        hint = "write ORG/NAME in letters, digits, `.`, `_` and `-`, like team/bench-v1"
        message = f"Harbor does not accept {requested_name!r} as the name of a dataset"
        raise UsageError(message, hint)
    if requested_name:
        return requested_name
    return ref if _QUALIFIED_NAME.fullmatch(ref) else f"forgestore/{_sanitize_component(ref)}"


def resolve_task_name(task_id: str, settings: Mapping[str, Any], dataset: str) -> str:
    """Return the task's declared name if valid, or else its id in the dataset's organization."""
    table = settings.get("task")
    declared_name = str(table.get("name")) if isinstance(table, dict) else ""
    if _QUALIFIED_NAME.fullmatch(declared_name):
        return declared_name
    return f"{dataset.partition('/')[0]}/{_sanitize_component(task_id)}"


def _sanitize_component(text: str) -> str:
    """Convert `text` to a valid name component. If it changes, append a hash for uniqueness."""
    if _QUALIFIED_NAME.fullmatch(f"org/{text}"):
        return text
    return "-".join([*re.findall("[A-Za-z0-9]+", text), sha256(to_bytes(text)).hex()[:8]])


def render_manifests(
    name: str, selection: TaskSelection, rows: Sequence[DatasetRow]
) -> dict[str, bytes]:
    assert selection.revision is not None
    revision = selection.revision.revision
    common_fields = {
        "version": revision[:12],
        "description": f"{selection.ref}, exported by forgestore",
    }
    tables = [_render_table("[dataset]", {"name": name} | common_fields)]
    tables += [
        _render_table("[[tasks]]", {"name": row.name, "digest": row.harbor_digest})
        for row in rows
        if row.harbor_digest
    ]
    metadata = {"ref": selection.ref, "revision": revision}
    tables.append(_render_table("[metadata.forgestore]", metadata))
    # Harbor resolves a name with a slash on its hub, not in this file.
    short_name = name.partition("/")[2]
    tasks = [{"name": row.task_id, "path": row.task_id} for row in rows]
    registry = msgspec.json.format(to_json([{"name": short_name, **common_fields, "tasks": tasks}]))
    return {DATASET_FILENAME: b"\n".join(tables), REGISTRY_FILENAME: registry + b"\n"}


def _render_table(header: str, fields: Mapping[str, str]) -> bytes:
    """Render a TOML table. Printable strings have the same syntax in JSON and TOML."""
    lines = [b"%s = %s\n" % (key.encode(), to_json(value)) for key, value in fields.items()]
    return b"".join([header.encode(), b"\n", *lines])


def find_manifest_problems(rows: Sequence[DatasetRow]) -> Iterator[Problem]:
    ids_by_name = defaultdict[str, list[str]](list)
    for row in rows:
        ids_by_name[row.name].append(row.task_id)
        if row.harbor_digest is None:
            cause = "its Harbor digest depends on files outside the package"
            yield Problem(row.task_id, f"is not listed in {DATASET_FILENAME}, as {cause}")
    for name, ids in ids_by_name.items():
        if len(ids) > 1:
            reason = "names several tasks, which `harbor sync` and `publish` cannot distinguish"
            yield Problem(name, reason, tuple(ids))
