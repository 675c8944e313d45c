"""Tests that the gate produces the same rewards as Harbor's `nop` and `oracle` jobs."""

import re
import shutil
from pathlib import Path

from tests.helpers import harbor
from tests.helpers.container_tools import run_command
from tests.image.layers import make_file
from tests.operations.gate.support import (
    REWARD_PATH,
    SOLVE_COMMAND,
    SOLVED_CONDITION,
    add_image,
    make_test_script,
    write_task,
)

ENTRYPOINT_SCRIPT = b'#!/bin/sh\nsleep 0.2\ntouch /tmp/entered\nexec "$@"\n'
SERVER_SCRIPT = b'#!/bin/sh\n(sleep 3; touch /tmp/up) &\nexec "$@"\n'
BUNDLED_TEST_SCRIPT = make_test_script(
    "test -e /app/out -a -e /top -a -e /app/state -a ! -e /tmp/done -a ! -e /app/given"
)

CASES = {
    "passes-when-empty": ("empty-passes", {"test": make_test_script("true")}),
    "fails-with-the-oracle": ("oracle-fails", {"solve": "exit 3"}),
    "slow-verifier": (
        "error",
        {
            "test": f"{make_test_script(SOLVED_CONDITION)}; sleep 60",
            "toml": "verifier.timeout_sec = 1",
        },
    ),
    "slow-solution": (
        "oracle-fails",
        {"solve": f"sleep 60; {SOLVE_COMMAND}", "toml": "agent.timeout_sec = 1"},
    ),
    "forged-reward": ("error", {"solve": f"echo 1 > {REWARD_PATH}.txt", "test": "true"}),
    "users": (
        "pass",
        {
            "solve": '[ "$(id -u) $HOME" = "1000 /home/dev" ] && ! touch /solution/x '
            f"&& {SOLVE_COMMAND}",
            "test": make_test_script(f"{SOLVED_CONDITION} -a $(id -u) = 1234"),
            "toml": 'agent.user = "dev"\nverifier.user = 1234',
        },
    ),
    "json-before-text": (
        "pass",
        {
            "solve": f"{SOLVE_COMMAND}; echo '{{\"reward\": 0}}' > {REWARD_PATH}.json",
            "test": f"! test -e {REWARD_PATH}.json || exit; {make_test_script(SOLVED_CONDITION)}\n"
            f'echo "{{\\"reward\\": $(cat {REWARD_PATH}.txt), \\"style\\": 0.5}}" '
            f"> {REWARD_PATH}.json\n"
            f"echo 0.25 > {REWARD_PATH}.txt",
        },
    ),
    "bare-json": (
        "error",
        {"test": f"{make_test_script(SOLVED_CONDITION)}; mv {REWARD_PATH}.txt {REWARD_PATH}.json"},
    ),
    "variables-workdir-upload": (
        "pass",
        {
            "solve": '[ "$A $B $C $DEBIAN_FRONTEND" = "all s  noninteractive" ] && cp given got',
            "test": make_test_script('[ "$A $B $C $PWD" = "all v default /srv" -a -s got ]'),
            "toml": 'environment.workdir = "/srv"\nenvironment.env = {A = "all", B = "e"}\n'
            'solution.env = {B = "s"}\nverifier.env = {B = "v", C = "${NOT_SET:-default}"}',
            "files": {"environment/Dockerfile": None, "environment/given": "x"},
        },
    ),
    "entrypoint": (
        "pass",
        {
            "image": "localhost/entry:1",
            "solve": f"test -e /tmp/entered -a $(id -u) = 1000 && {SOLVE_COMMAND}",
        },
    ),
    "healthcheck-of-the-image": (
        "pass",
        {"image": "localhost/server:1", "solve": f"test -e /tmp/up && {SOLVE_COMMAND}"},
    ),
    "healthcheck": (
        "pass",
        {
            "solve": f"[ $(wc -l < tries) = 2 ] && {SOLVE_COMMAND}",
            "toml": 'environment.healthcheck.command = "echo >> tries; [ $(wc -l < tries) = 2 ]"\n'
            "environment.healthcheck.interval_sec = 0.1",
        },
    ),
    "unhealthy": ("error", {"toml": 'environment.healthcheck = {command = "false", retries = 1}'}),
    "files": (
        "pass",
        {
            "files": {
                "solution/real": f"[[ -d /solution ]] && {SOLVE_COMMAND}\n",
                "tests/test.sh": make_test_script(
                    "[[ -e /tmp/done && -s /tests/near && ! -e /tests/no ]]"
                ),
                "tests/.harborignore": "no\n",
                "tests/no": "x",
                "tests/data": "x",
            },
            "solve": None,
        },
    ),
    "daemon": (
        "pass",
        {
            "solve": "sleep 600 & echo $! > /tmp/done",
            "test": make_test_script(f"{SOLVED_CONDITION} && kill -0 $(cat /tmp/done)"),
        },
    ),
    "separate-verifier": (
        "pass",
        {
            "image": "localhost/tar:1",
            "solve": f"{SOLVE_COMMAND}; mkdir out; touch out/kept out/x.log /logs/artifacts/a",
            "test": make_test_script(
                "test -e /app/out/kept -a ! -e /app/out/x.log -a -e /logs/artifacts/a "
                "-a ! -e /tmp/done -a $PWD = /srv && touch /app/out/new"
            ),
            "toml": 'artifacts = [{source = "/app/out", exclude = ["*.log"]}, "/absent"]\n'
            'verifier.environment.workdir = "/srv"\nverifier.user = "dev"',
        },
    ),
    "verifier-with-an-image": (
        "pass",
        {
            "solve": f"{SOLVE_COMMAND}; touch out /top",
            "test": "exit 1",
            "toml": 'artifacts = ["/app/out", "/app/state", "top"]\n'
            'verifier.collect = [{command = "cp /tmp/done /app/state"}]\n'
            'verifier.environment.docker_image = "localhost/verifier:1"',
            "files": {"environment/Dockerfile": None, "environment/given": "x"},
        },
    ),
}
REWARDS_BY_VERDICT = {
    "pass": (0, 1),
    "empty-passes": (1, 1),
    "oracle-fails": (0, 0),
    "error": (None, None),
}


def make_gnu_tar_members():
    """Return layer members for GNU tar, since Debian's busybox has no `tar --exclude`."""
    tar = shutil.which("tar")
    libraries = re.findall(r"/\S+", run_command("ldd", tar).decode())
    programs = {"usr/bin/tar": tar} | {path[1:]: path for path in libraries}
    return [make_file(name, Path(path).read_bytes(), mode=0o755) for name, path in programs.items()]


def populate_store(store, pool):
    add_image(store)
    entrypoint_config = {"Entrypoint": ["/start"]}
    add_image(
        store,
        "localhost/entry:1",
        make_file("start", ENTRYPOINT_SCRIPT, mode=0o755),
        User="dev",
        **entrypoint_config,
    )
    healthcheck = {"Test": ["CMD", "test", "-e", "/tmp/up"], "Interval": 5 * 10**8, "Retries": 100}
    server_script = make_file("start", SERVER_SCRIPT, mode=0o755)
    add_image(
        store, "localhost/server:1", server_script, Healthcheck=healthcheck, **entrypoint_config
    )
    add_image(
        store,
        "localhost/verifier:1",
        make_file("tests/test.sh", BUNDLED_TEST_SCRIPT.encode(), mode=0o644),
    )
    add_image(store, "localhost/tar:1", *make_gnu_tar_members())
    for name, (_, task_options) in CASES.items():
        write_task(pool / name, **task_options)
    (pool / "files/solution/solve.sh").symlink_to("real")
    (pool / "files/tests/near").symlink_to("data")
    (pool / "files/tests/test.sh").chmod(0o644)
    store.add(pool)


def test_gate_produces_expected_verdicts(docker, store, tmp_path):
    populate_store(store, tmp_path / "pool")
    actual = {
        result.task_id: (result.verdict, (*(result.empty or [None]), *(result.oracle or [None])))
        for result in store.gate(jobs=4).results
    }
    assert actual == {
        name: (verdict, REWARDS_BY_VERDICT[verdict]) for name, (verdict, _) in CASES.items()
    }
    assert not docker.list_image_ids()
    assert not docker("ps", "-aq")


@harbor.needs_harbor
def test_harbor_produces_same_rewards(docker, store, tmp_path):
    populate_store(store, tmp_path / "pool")
    store.checkout("main", tmp_path / "out", load=True)
    tasks_directory = tmp_path / "out/tasks"
    # Harbor applies no overlay to a separate verifier, and would create a network for it.
    (tasks_directory / "verifier-with-an-image/tests/docker-compose.yaml").write_text(
        harbor.COMPOSE_OVERLAY
    )
    (tasks_directory / "separate-verifier/environment/docker-compose.yaml").write_text(
        harbor.COMPOSE_OVERLAY
    )
    results_by_arm = [
        harbor.run_job(tmp_path / "harbor", tasks_directory, agent) for agent in ("nop", "oracle")
    ]
    actual = {
        name: tuple(
            arm_results[name]["reward"] if isinstance(arm_results[name], dict) else None
            for arm_results in results_by_arm
        )
        for name in CASES
    }
    expected = {name: REWARDS_BY_VERDICT[verdict] for name, (verdict, _) in CASES.items()}
    assert actual == expected, results_by_arm
