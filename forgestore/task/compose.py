"""Read and rewrite the keys of a compose file that select its images.

This module works on YAML nodes, not constructed values, so every scalar keeps its formatting.
"""

import copy
import io
import json
from functools import lru_cache
from typing import Any

import msgspec

from forgestore.base.encoding import to_text
from forgestore.task.record import ImageDeclaration
from forgestore.task.tree import TaskTree

COMPOSE_FILENAME = b"docker-compose.yaml"
_IMAGE_KEYS = ("image", "build", "pull_policy")
_MAX_FILE_BYTES = 1 << 20
_MAX_BUILD_VALUES = 1000  # YAML aliases can expand without bound
_YAML_TAG_PREFIX = "tag:yaml.org,2002:"

type ServiceDeclarations = dict[str, ImageDeclaration | None]
"""Image declarations by service. None means that another compose file defines the service."""


def read_services(tree: TaskTree, path: bytes) -> ServiceDeclarations:
    """Return the image declaration of each service. Raise `ValueError` if the file is invalid."""
    data = tree.read_file(path)
    try:
        return dict(_parse_services(data)) if data else {}
    except ValueError as error:
        raise ValueError(f"{to_text(path)} cannot be read: {error}") from None


def is_image_only(tree: TaskTree, path: bytes) -> bool:
    """Return whether the compose file is missing or only selects the image of `main`."""
    data = tree.read_file(path)
    if not data:
        return True
    has_sidecars = read_services(tree, path).keys() - {"main"}
    return not has_sidecars and _parse_service(data, "main").keys() <= {*_IMAGE_KEYS, "platform"}


def read_platform(tree: TaskTree, path: bytes, service_name: str) -> str:
    """Return a service's `platform`, or "". `read_services` must have validated the file."""
    data = tree.read_file(path) or b""
    node_pair = _parse_service(data, service_name).get("platform") if b"platform" in data else None
    return "" if node_pair is None or _is_null(node_pair[1]) else str(node_pair[1].value)


@lru_cache(maxsize=64)
def _parse_service(data: bytes, service_name: str) -> dict[str, tuple[Any, Any]]:
    services_node = _get_pairs(_create_yaml().compose(data)).get("services", (None, None))[1]
    return _get_pairs(_get_pairs(services_node).get(service_name, (None, None))[1])


@lru_cache(maxsize=64)  # tasks in a pool often have identical compose files
def rewrite_services(data: bytes, changes_json: bytes) -> bytes:
    """Return `data` with the image keys of the services in `changes_json` replaced."""
    yaml = _create_yaml()
    output = io.StringIO()
    document = yaml.compose(data)
    services_node = _detach_child(document, "services")
    for name, declaration in json.loads(changes_json).items():
        service = _detach_child(services_node, name)
        if any(key in _get_pairs(service, inherited_only=True) for key in _IMAGE_KEYS):
            service.value = list(map(_copy_scalars, _get_pairs(service).values()))
        image_values = {key: declaration[key] for key in _IMAGE_KEYS if key in declaration}
        new_pairs = _get_pairs(yaml.representer.represent_data(image_values))
        updated_pairs = [
            new_pairs.pop(key.value, None) if key.value in _IMAGE_KEYS else (key, value)
            for key, value in service.value
        ]
        service.value = [*filter(None, updated_pairs), *new_pairs.values()]
    yaml.serialize(document, output)
    serialized_yaml = output.getvalue().encode().replace(b"\r\n", b"\n")
    return serialized_yaml.replace(b"\n", b"\r\n") if b"\r\n" in data else serialized_yaml


@lru_cache(maxsize=64)
def _parse_services(data: bytes) -> ServiceDeclarations:
    from ruamel.yaml.error import YAMLError

    if len(data) > _MAX_FILE_BYTES:
        raise ValueError(f"it exceeds the size limit of {_MAX_FILE_BYTES >> 20} MiB")
    try:
        root_pairs = _get_pairs(_create_yaml().compose(data))
        service_pairs = _get_pairs(root_pairs["services"][1]) if "services" in root_pairs else {}
        declarations = {
            name: _parse_declaration(service) for name, (_, service) in service_pairs.items()
        }
    except (YAMLError, RecursionError) as error:
        raise ValueError(" ".join(str(error).split())) from None
    return declarations | {"include": None} if "include" in root_pairs else declarations


def _parse_declaration(service: Any) -> ImageDeclaration | None:
    node_pairs = _get_pairs(service)
    budget = iter(range(_MAX_BUILD_VALUES))

    def convert_node(node: Any) -> Any:
        if next(budget, None) is None:
            raise ValueError(f"a build has more than {_MAX_BUILD_VALUES} values")
        if node.id == "mapping":
            return {key: convert_node(value) for key, (_, value) in _get_pairs(node).items()}
        if node.id == "sequence":
            return list(map(convert_node, node.value))
        return None if _is_null(node) else str(node.value)

    image_fields = {
        key: convert_node(node_pairs[key][1]) for key in _IMAGE_KEYS if key in node_pairs
    }
    return None if "extends" in node_pairs else msgspec.convert(image_fields, ImageDeclaration)


def _get_pairs(node: Any, *, inherited_only: bool = False) -> dict[str, tuple[Any, Any]]:
    """Return a mapping node's (key, value) nodes by key, including those from merge keys.

    With `inherited_only`, return only those from merge keys.
    """
    if node is None or _is_null(node):
        return {}
    node_pairs: dict[str, tuple[Any, Any]] = {}
    stack = [node]
    visited_ids = set()
    while stack:
        mapping = stack.pop()
        if mapping.id != "mapping":
            raise ValueError(f"line {mapping.start_mark.line + 1} should start a mapping")
        for key, value in mapping.value if id(mapping) not in visited_ids else ():
            if str(key.tag) == f"{_YAML_TAG_PREFIX}merge":
                stack += reversed(value.value) if value.id == "sequence" else [value]
            elif not (inherited_only and mapping is node):
                node_pairs.setdefault(str(key.value), (key, value))
        visited_ids.add(id(mapping))
    return node_pairs


def _detach_child(parent: Any, name: str) -> Any:
    """Replace a mapping's child with a copy that no alias references, and return the copy."""
    key, shared_child = _get_pairs(parent)[name]
    child = copy.copy(shared_child)
    child.anchor = None
    child.value = list(map(_copy_scalars, shared_child.value))
    node_pairs = [(key, child) if node_pair[0] is key else node_pair for node_pair in parent.value]
    parent.value = node_pairs if node_pairs != parent.value else [*node_pairs, (key, child)]
    return child


def _copy_scalars(node_pair: tuple[Any, Any]) -> tuple[Any, ...]:
    """Copy the scalars in `node_pair`, so that they are not serialized as aliases."""
    return tuple(
        copy.copy(node) if node.id == "scalar" and not node.anchor else node for node in node_pair
    )


def _is_null(node: Any) -> bool:
    return str(node.tag) in (f"{_YAML_TAG_PREFIX}null", "!reset")


def _create_yaml() -> Any:
    from ruamel.yaml import YAML

    yaml = YAML()
    yaml.width = 1 << 20
    yaml.indent(mapping=2, sequence=4, offset=2)
    return yaml
