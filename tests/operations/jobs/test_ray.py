"""Tests that a Ray cluster produces the same results as a single machine."""

import json
import os
import shutil
import sys
import tempfile
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from forgestore import ForgestoreError, Store
from forgestore.operations.jobs import ray_runner
from forgestore.operations.jobs.job import JobOutcome
from tests.helpers.common import PROJECT_ROOT, run_cli_json
from tests.helpers.container_tools import run_offline
from tests.operations.jobs.support import COMPOSE_PATH, SOLUTION_CODE, BuildHarness

TEST_SCRIPT = "#!/bin/sh\n[ -e /done ] && r=1 || r=0\necho $r >/logs/verifier/reward.txt\n"
UNAVAILABLE_MESSAGE = (
    "Ray has no build for Python 3.15" if sys.version_info >= (3, 15) else "Ray is not installed"
)


def _populate_pool(harness):
    def write_task(name, steps, solution="touch /done", files=None):
        scripts = {"tests/test.sh": TEST_SCRIPT, "solution/solve.sh": f"#!/bin/sh\n{solution}\n"}
        harness.write_task(name, steps, scripts | (files or {}))

    write_task("quick-pass", "ENV A=1")
    write_task("quick-twin", "ENV A=1", "true")
    write_task("quick-empty", "RUN touch /done")
    for name in "12":
        write_task(f"slow-{name}", f"ENV SLOW={name}", "sleep 3; touch /done")
    write_task("broken", "RUN false")
    write_task(
        "leaky",
        "COPY a /opt/",
        files={"environment/a": SOLUTION_CODE, "solution/settle.py": SOLUTION_CODE},
    )
    sidecar_files = {
        COMPOSE_PATH: "services:\n  side: {build: ../s}\n",
        "s/Dockerfile": "FROM base:1\nENV S=1",
    }
    for name in "12":
        write_task(f"with-side-{name}", f"ENV WITH={name}", files=sidecar_files)
    harness.add_pool()


def _run_cluster_driver(directory):
    (directory / "home").mkdir()
    (directory / "home/ray_bootstrap_config.yaml").write_text(
        "max_workers: 0\nprovider: {type: local}\n"
    )
    # Socket paths are length-limited.
    with tempfile.TemporaryDirectory(dir="/tmp") as short_directory:
        run_offline(
            "env",
            f"HOME={directory}/home",
            f"PYTHONPATH={os.pathsep.join([str(PROJECT_ROOT), str(PROJECT_ROOT / 'cli')])}",
            f"RAY_TMPDIR={short_directory}",
            "RAY_USAGE_STATS_ENABLED=0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0",
            *(sys.executable, "-m", "tests.operations.jobs.cluster_driver", directory),
        )
    return json.loads((directory / "seen.json").read_text())


def _summarize_gates(result):
    return {
        gate["task_id"]: (gate["verdict"], gate["empty"], gate["oracle"])
        for gate in result["results"]
    }


@pytest.mark.ray
def test_cluster_matches_local_results_even_if_a_node_is_killed(harness, tmp_path):
    if not (find_spec("ray") and shutil.which("ip")):
        pytest.skip("this needs Ray, and iproute2")
    _populate_pool(harness)
    shutil.copytree(harness.store_path, tmp_path / "alone")

    observations = _run_cluster_driver(tmp_path)

    def run_locally(*arguments, status):
        return run_cli_json("--store", tmp_path / "alone", *arguments, status=status)

    message, seconds = observations["closed"]
    assert "cannot connect to a Ray cluster at 127.0.0.1:9" in message and seconds < 60

    cluster_build, status = observations["build"]
    local_build = run_locally("build", "--network=none", status=4)
    assert (status, cluster_build["frozen"], cluster_build["leaks"]) == (4, 7, ["leaky"])
    for build_result in (cluster_build, local_build):
        build_result["failed"] = [
            (problem["path"], problem["tasks"]) for problem in build_result["failed"]
        ]
    assert cluster_build | {"revision": None} == local_build | {"revision": None}
    assert harness.get_image_ids("quick-pass") == harness.get_image_ids("quick-twin")

    audit_result, status = observations["audit"]
    local_audit = run_locally("audit", status=status)
    assert audit_result | {"revision": None} == local_audit | {"revision": None}

    gate_result, status = observations["gate"]
    local_gate = run_locally("gate", "--where", "task_id~quick*", status=status)
    assert _summarize_gates(gate_result) == _summarize_gates(local_gate)
    assert _summarize_gates(gate_result) == {
        "quick-pass": ("pass", [0], [1]),
        "quick-twin": ("oracle-fails", [0], [0]),
        "quick-empty": ("empty-passes", [1], _summarize_gates(gate_result)["quick-empty"][2]),
    }
    gate_result, status = observations["killed"]
    assert status == 0
    assert _summarize_gates(gate_result) == dict.fromkeys(["slow-1", "slow-2"], ("pass", [0], [1]))
    assert (
        observations["left"]
        == observations["left after Ctrl-C"]
        == observations["left after the kill"]
        == ["", []]
    )

    local_revisions = [row.revision for row in harness.store.log()]
    assert len(observations["histories"]) == 2
    assert all(set(history) < set(local_revisions) for history in observations["histories"])
    remote = Store.clone(tmp_path / "remote", tmp_path / "copy")
    # Pushed by the caller before the last job.
    assert remote.log()[0].revision in local_revisions[1:]
    shutil.rmtree(tmp_path / "remote")
    assert harness.store.verify().ok
    assert "RUN false" in harness.store.logs("broken")["build"]


def test_node_follows_recreated_remote(tmp_path):
    class StubJob:
        def __call__(self, workspace, tasks):
            return JobOutcome(notes={workspace.history.read_refs().main: []})

        def close(self):
            pass

    for name in ("first", "second"):
        harness = BuildHarness(tmp_path / name)
        harness.write_task(name)
        revision = harness.add_pool().revision
        shutil.rmtree(tmp_path / "remote", ignore_errors=True)
        harness.store.push(tmp_path / "remote")
        [(_, outcome)] = ray_runner._run_on_node(str(tmp_path / "remote"), StubJob(), [(0, [])])
        assert list(outcome.notes) == [revision]


def test_tasks_that_share_an_image_are_assigned_to_one_worker():
    groups = [[SimpleNamespace(agent_image=image)] for image in ("a", "b", None, "a", None)]
    calls = [[index for index, _ in call] for call in ray_runner._partition_groups(groups)]
    assert calls == [[0, 3], [1], [2], [4]]


@pytest.mark.parametrize("command", ["build", "audit"])
def test_invalid_cluster_options_are_reported_before_connecting(tmp_path, monkeypatch, command):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("RAY_ADDRESS", "local")
    harness = BuildHarness(tmp_path)
    remote = tmp_path / "remote"
    harness.write_task("one")
    harness.add_pool()
    for options, expected_message in [
        ({"ray": "127.0.0.1:9"}, "no default remote"),
        ({"ray": "127.0.0.1:9", "remote": remote}, UNAVAILABLE_MESSAGE),
        ({"ray": "local", "remote": remote}, "does not start a Ray cluster"),
        ({"ray": "auto", "remote": remote}, "does not start a Ray cluster"),
        ({"remote": remote}, "requires --ray"),
    ]:
        with pytest.raises(ForgestoreError, match=expected_message):
            getattr(harness.store, command)(**options)
    assert not remote.exists()
