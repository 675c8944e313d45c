"""Run the real Harbor CLI without network access."""

import json

import pytest

from tests.helpers.common import PROJECT_ROOT
from tests.helpers.container_tools import run_offline

HARBOR_PATH = PROJECT_ROOT / "build/harbor/bin/harbor"
COMPOSE_PATH = PROJECT_ROOT / "build/containers/bin/docker-compose"
COMPOSE_OVERLAY = (
    "services: {main: {network_mode: none, pull_policy: never, stop_grace_period: 0s}}"
)

needs_harbor = pytest.mark.skipif(
    not (HARBOR_PATH.exists() and COMPOSE_PATH.exists()), reason="needs `make harbor containers`"
)


def prepare_job_command(home, tasks, agent, concurrency=4):
    """Set up `home`, and return the command for a Harbor job. Run it without network access."""
    plugin = home / ".docker/cli-plugins/docker-compose"
    if not plugin.exists():
        plugin.parent.mkdir(parents=True)
        plugin.symlink_to(COMPOSE_PATH)
        (home / "overlay.yaml").write_text(COMPOSE_OVERLAY)
    return [
        *("env", "-C", home, f"HOME={home}", f"DOCKER_CONFIG={home}/.docker"),
        *("HARBOR_TELEMETRY=0", "LITELLM_LOCAL_MODEL_COST_MAP=True"),
        *(HARBOR_PATH, "run", "-p", tasks, "-a", agent, "-n", str(concurrency), "-o", agent, "-y"),
        *("--extra-docker-compose", home / "overlay.yaml"),
    ]


def read_outcomes(home, agent):
    """Return each task's rewards, or its exception type if it was not graded."""
    outcomes = {}
    for trial in (path.parent for path in home.glob(f"{agent}/*/*/result.json")):
        result, lock = (
            json.loads((trial / name).read_text()) for name in ("result.json", "lock.json")
        )
        verifier_result = result["verifier_result"]
        exception_info = result["exception_info"]
        outcomes[lock["task"]["name"]] = (
            verifier_result["rewards"] if verifier_result else exception_info["exception_type"]
        )
    return outcomes


def run_job(home, tasks, agent):
    run_offline(*prepare_job_command(home, tasks, agent))
    return read_outcomes(home, agent)
