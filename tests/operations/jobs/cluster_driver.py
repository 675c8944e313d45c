"""Run commands on a two-node Ray cluster, and record the results for test_ray.py.

Ray makes outbound connections at startup, so this runs only with a loopback-only network.
"""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

from tests.helpers.common import build_command_line, run_cli, run_git
from tests.helpers.container_tools import DockerCli
from tests.operations.jobs.support import wait_until


def main(directory):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    assert (Path.home() / "ray_bootstrap_config.yaml").exists()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.chdir(directory)
    store_arguments = ("--store", "store")
    docker = DockerCli()
    observations = {}

    start_time = time.monotonic()
    completed_process = run_cli(
        *store_arguments, "audit", "--ray", "127.0.0.1:9", "--remote", "./remote", status=1
    )
    observations["closed"] = completed_process.stderr, time.monotonic() - start_time

    from ray.cluster_utils import Cluster

    cluster = Cluster()

    def add_node(name, **options):
        os.environ["XDG_CACHE_HOME"] = str(directory / name)
        return cluster.add_node(
            num_cpus=1, node_ip_address="127.0.0.1", object_store_memory=80 << 20, **options
        )

    def start_command(*arguments):
        ray_arguments = "--ray", cluster.address, "--remote", "./remote", "--json"
        return subprocess.Popen(
            build_command_line(*store_arguments, *arguments, *ray_arguments), stdout=subprocess.PIPE
        )

    def wait_for_result(process):
        return json.loads(process.communicate(timeout=120)[0]), process.returncode

    try:
        fast_health_checks = {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}
        add_node("head", include_dashboard=False, _system_config=fast_health_checks)
        second_node = add_node("second")
        observations["build"] = wait_for_result(start_command("build", "--network=none"))
        observations["audit"] = wait_for_result(start_command("audit"))
        observations["gate"] = wait_for_result(start_command("gate", "--where", "task_id~quick*"))
        observations["left"] = docker("ps", "-aq"), sorted(docker.list_image_ids())

        process = start_command("gate", "--where", "task_id~slow*", "--repeat=50")
        wait_until(lambda: _has_two_active_workers(docker))
        process.send_signal(signal.SIGINT)
        process.communicate(timeout=60)
        observations["left after Ctrl-C"] = docker("ps", "-aq"), sorted(docker.list_image_ids())

        process = start_command("gate", "--where", "task_id~slow*")
        wait_until(lambda: process.poll() is not None or _has_two_active_workers(docker))
        assert process.poll() is None, observations
        cluster.remove_node(second_node, allow_graceful=False)
        observations["killed"] = wait_for_result(process)
        observations["left after the kill"] = docker("ps", "-aq"), sorted(docker.list_image_ids())
        observations["histories"] = [
            run_git(git_directory, "rev-list", "main").split()
            for git_directory in directory.glob("*/forgestore/*/git")
        ]
    finally:
        cluster.shutdown()
    (directory / "seen.json").write_text(json.dumps(observations))


def _has_two_active_workers(docker):
    return len(set(docker("ps", "--format", '{{.Label "forgestore.owner"}}').split())) == 2


if __name__ == "__main__":
    main(Path(sys.argv[1]))
