"""Image slots: the settings in which a package names or builds an image, as in Harbor."""

import posixpath
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import msgspec

from forgestore.base import checksums
from forgestore.base.digest import format_digest, sha256
from forgestore.base.encoding import to_bytes, to_json, to_text
from forgestore.task import compose, config
from forgestore.task.interpolation import expand_variables, merge_dotenv, resolve_template
from forgestore.task.record import AGENT_SLOT, ImageDeclaration
from forgestore.task.tree import TaskTree

_HARBOR_IMAGE_VARIABLE = re.compile(r"\$\{?(MAIN|PREBUILT)_IMAGE_NAME\}?")
_UNSUPPORTED_BUILD_KEYS = ("additional_contexts", "dockerfile_inline", "secrets", "ssh")

GUESSED_BUILD_KEY = "x-forgestore-guessed"
"""The key that marks a placeholder for a `build` that another store removed when freezing."""

type TablePath = tuple[str | int, ...]


@dataclass(frozen=True)
class ImageSlot:
    """One image of a task. A sidecar has a compose `service`, but no `table_path` in task.toml."""

    name: str
    directory: bytes
    table_path: TablePath | None
    service: str
    declaration: ImageDeclaration
    is_external: bool = False
    """Whether another compose file also defines the slot, so `declaration` may be incomplete."""
    variables: Mapping[str, str] = field(default_factory=dict)
    """The package's variables for compose interpolation. None come from the host."""

    @property
    def compose_file(self) -> bytes:
        return self.directory + b"/" + compose.COMPOSE_FILENAME

    def resolve_reference(self, tree: TaskTree) -> str | None:
        """Return the prebuilt image that Harbor would run, or None if it would build one."""
        if self.is_external:
            return None
        declaration = self.declaration
        compose_image = declaration.image
        if compose_image and _HARBOR_IMAGE_VARIABLE.fullmatch(compose_image):
            compose_image = None
        elif compose_image:
            compose_image = expand_variables(compose_image, self.variables) or compose_image
        if declaration.docker_image:
            return compose_image or declaration.docker_image  # the compose file takes precedence
        return None if self.find_dockerfile(tree) or declaration.build else compose_image

    def find_dockerfile(self, tree: TaskTree) -> bytes | None:
        """Return the path of the Dockerfile that would be built, if there is one."""
        name = self._expand_build_value("dockerfile") or "Dockerfile"
        path = tree.resolve_path(self._get_context_path() + b"/" + to_bytes(name))
        can_build = self.table_path is not None or self.declaration.build is not None
        return path if can_build and path and tree.find_file(path) else None

    def resolve_context(self, tree: TaskTree) -> bytes | None:
        return tree.resolve_path(self._get_context_path())

    def get_build_arguments(self) -> dict[str, str]:
        raw_arguments = self._get_build_settings().get("args") or {}
        if not isinstance(raw_arguments, dict | list):
            raise ValueError(f"the build `args` of {self.name} are neither a map nor a list")
        if isinstance(raw_arguments, list):
            assignments = (str(argument).partition("=") for argument in raw_arguments)
            raw_arguments = {key: value if is_set else None for key, is_set, value in assignments}
        arguments = {}
        for key, value in raw_arguments.items():
            if value is not None:
                arguments[key] = expand_variables(str(value), self.variables)
            elif key in self.variables:
                arguments[key] = self.variables[key]
        return arguments

    def get_build_target(self) -> str:
        return self._expand_build_value("target")

    def read_platform(self, tree: TaskTree) -> str:
        platform = compose.read_platform(tree, self.compose_file, self.service)
        return expand_variables(platform, self.variables)

    def find_unsupported_keys(self) -> list[str]:
        """Return the `build` keys that need inputs other than the Dockerfile and the context."""
        return [key for key in _UNSUPPORTED_BUILD_KEYS if self._get_build_settings().get(key)]

    def has_guessed_build(self) -> bool:
        return GUESSED_BUILD_KEY in self._get_build_settings()

    def compute_inputs_digest(self, tree: TaskTree) -> str:
        """Return a digest of the slot's declaration, the variables it uses and its build files."""
        declaration_json = to_json(self.declaration)
        words = re.findall(r"\w+", to_text(declaration_json))
        used_variables = sorted(self.variables.keys() & words)
        encoded_variables = b"".join(
            to_json([name, self.variables[name]]) for name in used_variables
        )
        return format_digest(
            sha256(declaration_json + encoded_variables + self.encode_build_files(tree))
        )

    def encode_build_files(self, tree: TaskTree) -> bytes:
        """Encode the entries that a build would read, except those that freezing edits.

        The platform is appended: it is the only other build input from the compose file.
        """
        entries = []
        if dockerfile := self.find_dockerfile(tree):
            edited_files = config.CONFIG_FILENAME, checksums.CHECKSUMS_FILENAME, self.compose_file
            edited_paths = set(map(tree.resolve_path, edited_files))
            context_entries = tree.list_descendants(self.resolve_context(tree) or b"")
            candidates = [*context_entries, tree.entries[dockerfile]]
            entries = [entry for entry in candidates if entry.path not in edited_paths]
        return msgspec.msgpack.encode(entries) + to_bytes(self.read_platform(tree))

    def _get_build_settings(self) -> Mapping[str, Any]:
        build = self.declaration.build
        return build if isinstance(build, dict) else {"context": build}

    def _get_context_path(self) -> bytes:
        """Return the unresolved context path. Harbor sets CONTEXT_DIR to the slot's directory."""
        relative_path = self._expand_build_value("context", CONTEXT_DIR=".") or "."
        return to_bytes(posixpath.join(to_text(self.directory), relative_path))

    def _expand_build_value(self, key: str, **harbor_variables: str) -> str:
        text = str(self._get_build_settings().get(key) or "")
        return expand_variables(text, {**self.variables, **harbor_variables})


def find_image_slots(tree: TaskTree, settings: Mapping[str, Any]) -> list[ImageSlot]:
    """Return a task's image slots, the agent's first. Raise `ValueError` for an invalid file."""
    image_slots = []
    for name, directory, table_path in _iter_environments(tree, settings):
        image = _get_table(settings, table_path).get("docker_image")
        services = compose.read_services(tree, directory + b"/" + compose.COMPOSE_FILENAME)
        variables = _load_variables(tree, settings, directory, table_path) if services else {}
        main_declaration = services.pop("main", ImageDeclaration())
        declaration = msgspec.structs.replace(
            main_declaration or ImageDeclaration(), docker_image=str(image) if image else None
        )
        is_external = main_declaration is None
        main_slot = ImageSlot(
            name, directory, table_path, "main", declaration, is_external, variables
        )
        image_slots.append(main_slot)
        image_slots += [
            ImageSlot(
                f"{name}/{service}",
                directory,
                None,
                service,
                sidecar or ImageDeclaration(),
                sidecar is None,
                variables,
            )
            for service, sidecar in services.items()
        ]
    return image_slots


def _load_variables(
    tree: TaskTree, settings: Mapping[str, Any], directory: bytes, table_path: TablePath
) -> dict[str, str]:
    """Return compose's variables. The environment's `env` table overrides its `.env` file."""
    candidate_paths = table_path, table_path[-2:], ("environment",)
    candidate_tables = (_get_table(settings, path) for path in candidate_paths)
    env_table = _get_table(next(filter(None, candidate_tables), {}), ("env",))
    config_variables = {
        name: value
        for name, text in env_table.items()
        if (value := resolve_template(str(text), {})) is not None
    }
    dotenv = tree.read_file(directory + b"/.env") or b""
    return merge_dotenv(dotenv.decode("utf-8-sig", "replace"), config_variables)


def is_verifier_separate(settings: Mapping[str, Any]) -> bool:
    """Return whether tests run in a separate container by default. A step may override this."""
    return _is_separate(_get_table(settings, ("verifier",)), False)


def has_separate_verifier(tree: TaskTree, settings: Mapping[str, Any]) -> bool:
    """Return whether the task's tests run in a verifier image instead of the agent's image."""
    return len(list(_iter_environments(tree, settings))) > 1


def _iter_environments(
    tree: TaskTree, settings: Mapping[str, Any]
) -> Iterator[tuple[str, bytes, TablePath]]:
    """Yield the name, directory and table path of the agent's and each verifier's environment."""
    yield AGENT_SLOT, b"environment", ("environment",)

    def defines_image(directory: bytes, table_path: TablePath) -> bool:
        names = b"Dockerfile", compose.COMPOSE_FILENAME
        files = (tree.find_file(directory + b"/" + name) for name in names)
        return bool(_get_table(settings, table_path).get("docker_image")) or any(files)

    is_separate = is_verifier_separate(settings)
    steps = settings.get("steps")
    uses_root = is_separate and not steps
    for step_index in range(len(steps) if isinstance(steps, list) else 0):
        if _is_separate(_get_table(settings, ("steps", step_index, "verifier")), is_separate):
            name = f"steps/{_get_table(settings, ('steps', step_index)).get('name')}"
            directory = to_bytes(f"{name}/tests")
            table_path = ("steps", step_index, "verifier", "environment")
            if defines_image(directory, table_path):
                yield f"{name}/verifier", directory, table_path
            else:
                uses_root = True
    if uses_root and defines_image(b"tests", ("verifier", "environment")):
        yield "verifier", b"tests", ("verifier", "environment")


def _is_separate(verifier: Mapping[str, Any], default: bool) -> bool:
    if "environment_mode" in verifier:
        return bool(verifier["environment_mode"] == "separate")
    return "environment" in verifier or default


def _get_table(settings: Any, path: TablePath) -> Mapping[str, Any]:
    for key in path:
        try:
            settings = settings[key]
        except KeyError, TypeError:
            return {}
    return settings if isinstance(settings, dict) else {}
