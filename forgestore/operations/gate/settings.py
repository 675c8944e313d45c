"""The trial settings in task.toml, with Harbor's defaults."""

import re
from collections.abc import Collection, Mapping
from typing import Annotated, Any

import msgspec

from forgestore.image.engine.sandbox import ResourceLimits
from forgestore.task.config import BuildSettings, convert_table
from forgestore.task.interpolation import TEMPLATE_PATTERN, resolve_template

type Variables = dict[str, str]
_NonNegativeFloat = Annotated[float, msgspec.Meta(ge=0, le=1e9)]
_NonNegativeInt = Annotated[int, msgspec.Meta(ge=0, le=10**9)]

_MEMORY_SIZE_PATTERN = re.compile(r"(\d{1,12}(\.\d*)?|\.\d+)\s*[GMK]")
_MEGABYTES_BY_UNIT = {"G": 1024, "M": 1, "K": 1 / 1024}


class HealthcheckSettings(msgspec.Struct, frozen=True):
    command: str
    interval_sec: _NonNegativeFloat = 5
    timeout_sec: float = 30
    start_period_sec: _NonNegativeFloat = 0
    start_interval_sec: _NonNegativeFloat = 5
    retries: int = 3


class EnvironmentSettings(BuildSettings, frozen=True):
    workdir: str | None = None
    env: Variables = msgspec.field(default_factory=dict)
    cpus: _NonNegativeFloat | None = None
    memory_mb: _NonNegativeInt | None = None
    memory: str | int | None = None
    gpus: _NonNegativeInt | None = None
    healthcheck: HealthcheckSettings | None = None

    def get_limits(self) -> ResourceLimits:
        memory_text = self.memory.strip().upper() if isinstance(self.memory, str) else ""
        if memory_text and not _MEMORY_SIZE_PATTERN.fullmatch(memory_text):
            raise ValueError(f"memory = {self.memory!r} is not a size such as 2G")
        legacy_megabytes = (
            int(float(memory_text[:-1]) * _MEGABYTES_BY_UNIT[memory_text[-1]])
            if memory_text
            else None
        )
        return ResourceLimits(self.cpus, self.memory_mb or legacy_megabytes, self.gpus)


class AgentSettings(msgspec.Struct, frozen=True):
    timeout_sec: float | None = None
    user: str | int | None = None


class CollectHook(msgspec.Struct, frozen=True):
    command: str
    service: str = "main"
    timeout_sec: float = 60
    user: str | int | None = None


class VerifierSettings(msgspec.Struct, frozen=True):
    timeout_sec: float = 600
    user: str | int | None = None
    env: Variables = {}
    environment: EnvironmentSettings | None = None
    collect: list[CollectHook] = []


class SolutionSettings(msgspec.Struct, frozen=True):
    env: Variables = {}


class ArtifactSettings(msgspec.Struct, frozen=True):
    source: str
    exclude: list[str] = []


class TrialSettings(msgspec.Struct, frozen=True):
    environment: EnvironmentSettings = EnvironmentSettings()
    agent: AgentSettings = AgentSettings()
    verifier: VerifierSettings = VerifierSettings()
    solution: SolutionSettings = SolutionSettings()
    artifacts: list[str | ArtifactSettings] = []

    def find_used_variables(self, names: Collection[str]) -> tuple[str, ...]:
        """Return the subset of `names` that the settings reference as `${NAME}`, sorted."""
        tables = self.environment, self.solution, self.verifier, self.verifier.environment
        templates = (template for table in tables if table for template in table.env.values())
        referenced_names = {
            match[1] for match in map(TEMPLATE_PATTERN.fullmatch, templates) if match
        }
        return tuple(sorted(referenced_names.intersection(names)))


def parse_settings(config: Mapping[str, Any]) -> TrialSettings:
    return convert_table(config, TrialSettings)


def resolve_variables(variables: Variables, user_values: Mapping[str, str]) -> Variables:
    """Expand each `${NAME}` from `user_values`, and not from the host as Harbor does."""

    def expand_template(template: str) -> str:
        if (expanded := resolve_template(template, user_values)) is None:
            name = template[2:-1]
            raise ValueError(f"the task requires the variable {name}; pass it with --env {name}")
        return expanded

    return {key: expand_template(template) for key, template in variables.items()}
