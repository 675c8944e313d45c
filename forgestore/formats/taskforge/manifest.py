"""Envelopes: the fields of a MANIFEST.jsonl line that forgestore reads and adds."""

import json
from typing import Any

import msgspec

from forgestore.catalog.filter import validate_label_name
from forgestore.errors import UsageError
from forgestore.image.record import DigestString
from forgestore.task.record import Task

SCHEMA = "forge-task.v1"
LABEL_KEYS = ("language", "route", "shape")
MAX_ENVELOPE_BYTES = 16 << 20
_MAX_LABEL_LENGTH = 200
_SOURCE_KEYS = ("source", "repo", "repository")


class EnvelopeExtension(msgspec.Struct, frozen=True, omit_defaults=True):
    """The `forgestore` field of an exported envelope, which lets an import restore the task.

    `images` has all of the task's images by env_id, and `bases` has the images of its FROM lines.
    `given` has the images of a partly built task by slot. `stale` lists the result and gate files
    in the package that belong to other versions.
    """

    digest: DigestString
    images: dict[str, DigestString] = {}
    bases: dict[str, DigestString] = {}
    given: dict[str, DigestString] = {}
    executable: list[str] = []
    labels: dict[str, str] = {}
    campaign: str | None = None
    pipeline: str | None = None
    stale: list[str] = []


class _EnvelopeEnvironment(msgspec.Struct, frozen=True):
    digest: str | None = None


class EnvelopeFields(msgspec.Struct, frozen=True):
    """The fields of an envelope that forgestore reads."""

    task_id: str
    schema: str = SCHEMA
    env_id: str | None = None
    environment: _EnvelopeEnvironment | None = None
    language: Any = None
    route: Any = None
    shape: Any = None
    forgestore: EnvelopeExtension | None = None

    @property
    def digest(self) -> str | None:
        return (self.environment and self.environment.digest) or None

    def derive_labels(self, task: Task) -> dict[str, str]:
        """Return the labels for `task`. Only short strings are used, as a catalog may be public."""
        labels = dict(self.forgestore.labels) if self.forgestore else {}
        for key in LABEL_KEYS:
            value = getattr(self, key)
            is_redundant = key == "shape" and key not in labels and value == task.shape
            if isinstance(value, str) and 0 < len(value) <= _MAX_LABEL_LENGTH and not is_redundant:
                labels[key] = value
        return labels


def decode_object(data: bytes) -> dict[str, Any]:
    """Decode a JSON object, allowing NaN as Python does. Raise `ValueError` if it is invalid."""
    if len(data) > MAX_ENVELOPE_BYTES:
        raise ValueError(f"it exceeds the limit of {MAX_ENVELOPE_BYTES >> 20} MiB")
    try:
        value = json.loads(data.decode("utf-8-sig"))
    except UnicodeDecodeError:
        raise ValueError("it is not UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not one JSON object: {error.msg}") from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return msgspec.convert(value, dict[str, Any])


def parse_envelope(line: bytes) -> EnvelopeFields:
    """Parse and validate one manifest line. Raise `ValueError` if it is invalid."""
    fields = msgspec.convert(decode_object(line), EnvelopeFields)
    if fields.schema != SCHEMA:
        raise ValueError(f"its schema is {fields.schema!r}, and only {SCHEMA} is read")
    if extension := fields.forgestore:
        try:
            for key in extension.labels:
                validate_label_name(key)
        except UsageError as error:
            raise ValueError(error.message) from None
        if extension.images and fields.env_id and fields.env_id not in extension.images:
            raise ValueError("its env_id was changed since the export; delete its `forgestore`")
        referenced_images = {*extension.bases.values(), *extension.given.values()}
        if not referenced_images.issubset(extension.images.values()):
            raise ValueError("it names an image that is not in `forgestore.images`")
    return fields


def get_task_source(envelope: dict[str, Any], task: Task) -> str | None:
    """Return a task's origin from its envelope, or else its `route` label or campaign."""
    provenance = envelope.get("provenance")
    if isinstance(provenance, dict):
        candidates = [provenance.get(key) for key in _SOURCE_KEYS]
    else:
        candidates = [provenance]
    names = (*candidates, task.labels.get("route"), task.campaign)
    return next((name for name in names if name and isinstance(name, str)), None)


def encode_envelope(fields: dict[str, Any]) -> bytes:
    return json.dumps(fields).encode()


def build_export_envelope(
    envelope: dict[str, Any], task: Task, extension: EnvelopeExtension
) -> bytes:
    """Return the task's imported envelope, or a default envelope, with its current image."""
    provenance = {"campaign": extension.campaign, "pipeline": extension.pipeline}
    defaults = {"schema": SCHEMA, "task_id": None, "env_id": None, "environment": {"digest": None}}
    fields = defaults | (envelope or {"provenance": provenance}) | {"task_id": task.task_id}
    if extension.images:
        env_ids = (env_id for env_id, image in extension.images.items() if image == task.env_id)
        fields["env_id"] = next(env_ids, None)
        fields["environment"] = {**(envelope.get("environment") or {}), "digest": task.env_id}
    labels = ({"shape": task.shape} if task.shape else {}) | extension.labels
    fields |= {key: labels[key] for key in LABEL_KEYS if key in labels}
    return encode_envelope(fields | {"forgestore": msgspec.to_builtins(extension)})
