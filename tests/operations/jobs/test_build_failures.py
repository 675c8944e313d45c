"""Tests that a failed, rejected or interrupted build does not affect other tasks."""

import os
import signal
import subprocess
from pathlib import Path

import pytest

from forgestore.errors import UsageError
from forgestore.image.engine.cleanup import make_temp_tag
from forgestore.operations.build.image_builder import ImageBuilder
from tests.formats.taskforge import TaskforgeBuilder
from tests.helpers.common import build_command_line
from tests.leaks.seal.images.support import SampleProject
from tests.operations.jobs.support import (
    COMPOSE_PATH,
    SOLUTION_CODE,
    UNIQUE_STEP,
    BuildHarness,
    make_base_layers,
    wait_until,
)

LEAKING_FILES = {"environment/copy.py": SOLUTION_CODE, "solution/settle.py": SOLUTION_CODE}


def test_failed_build_does_not_affect_other_tasks(harness, docker, builder):
    def make_build_options(build):
        return {"files": {COMPOSE_PATH: f"services:\n  main:\n    build: {build}\n"}}

    short_timeout_files = {"task.toml": 'version = "1.0"\n[environment]\nbuild_timeout_sec = 1\n'}
    unset_image_files = {
        COMPOSE_PATH: 'services: {main: {image: "${IMG}"}}',
        "environment/Dockerfile": None,
    }
    cases = {
        "step": ({"steps": f"{UNIQUE_STEP}RUN exit 7"}, "`forgestore logs step`"),
        "slow": ({"steps": "RUN sleep 50", "files": short_timeout_files}, "build_timeout_sec"),
        "base": ({"steps": "FROM absent:1"}, "nor the engine has absent:1"),
        "copy": ({"steps": "COPY --from=absent:2 /a /a"}, "nor the engine has absent:2"),
        "outside": (make_build_options("../.."), "is outside the package"),
        "unset": ({"files": {"environment/Dockerfile": "ARG B\nFROM $B\n"}}, "its ARG a default"),
        "nameless": ({"files": unset_image_files}, "${IMG}, which has no default"),
        "args": (make_build_options("{args: 5}"), "neither a map nor a list"),
        "nul": (make_build_options('{args: {A: "\\0"}}'), "null byte"),
        "inline": (make_build_options("{dockerfile_inline: FROM base:1}"), "dockerfile_inline"),
    }
    for name, (options, _) in cases.items():
        harness.write_task(name, **options)
    harness.write_task("good", "ENV GOOD=1")
    harness.add_pool()

    result = harness.run_build(status=1)

    assert (result["frozen"], result["unchanged"], harness.get_frozen_ids()) == (1, 0, {"good"})
    reasons = {problem["path"]: problem["reason"] for problem in result["failed"]}
    assert reasons.keys() == cases.keys()
    assert all(problem["tasks"] == [problem["path"]] for problem in result["failed"])
    for name, (_, expected_text) in cases.items():
        assert expected_text in reasons[name]
    assert (docker("ps", "-aq"), docker.list_image_ids()) == ("", set())
    assert harness.run_build("base", "--skip-invalid")["frozen"] == 0


def test_short_timeout_does_not_fail_task_that_shares_the_build(harness):
    harness.write_task("a", "RUN sleep 1", {"task.toml": "environment.build_timeout_sec = 0.1\n"})
    harness.write_task("b", "RUN sleep 1")
    harness.add_pool()
    assert harness.run_build("--rebuild")["frozen"] == 2


def test_leaking_task_and_its_images_are_rejected_unless_allowed(harness):
    sidecar_files = {
        COMPOSE_PATH: "services:\n  side: {build: ../side}\n",
        "side/Dockerfile": "FROM base:1\nENV A=1",
    }
    harness.write_task("leaky", "COPY copy.py /opt/", LEAKING_FILES | sidecar_files)
    harness.write_task("good", "ENV GOOD=1")
    harness.add_pool()

    result = harness.run_build(status=4)

    assert (result["leaks"], harness.get_frozen_ids()) == (["leaky"], {"good"})
    assert "leaky" in str(result["failed"]) and "opt/copy.py" in str(result["failed"])
    stored_ids = {listed_image["id"] for listed_image in harness.run_json_command("image", "ls")}
    assert stored_ids == {harness.base_image, harness.get_tasks()["good"].env_id}
    assert not harness.run_json_command("log")[0].get("allowed")
    assert harness.store.audit(["leaky"]).verdict == harness.get_tasks()["leaky"].verdict == "leak"
    assert "opt/copy.py" in harness.run_command("pin", "v1", status=4).stderr
    assert "failed: leaky: " in harness.run_command("build", "--network=none", status=4).stderr
    assert harness.run_build("--allow-leaks")["verdicts"] == {"leak": 1}
    assert harness.run_json_command("log")[0]["allowed"] == "leaks"


def test_build_seals_history_and_fails_only_task_that_depends_on_it(harness, tmp_path):
    project = SampleProject(tmp_path / "project")
    steps = "ADD repo.tar /\nWORKDIR /repo"
    files = {"environment/repo.tar": project.layer}
    # A sidecar, despite its name.
    sidecar_files = {COMPOSE_PATH: "services:\n  verifier: {build: .}\n"}
    harness.write_task("good", steps, files | sidecar_files)
    harness.write_task(
        "reliant", steps, files | {"tests/test.sh": f"git checkout {project.fix} -- .\n"}
    )
    harness.add_pool()

    result = harness.run_build("--seal", "history", status=1)

    assert harness.get_frozen_ids() == {"good"} and "reliant" in str(result["failed"])
    for slot in ("environment", "environment/verifier"):
        members = harness.read_members("good", slot)
        assert "repo/.git/HEAD" in members
        assert not project.find_leaked_markers(*(data for _, data in members.values()))


@pytest.mark.parametrize("change", ["edit", "base", "retire", "label"])
def test_build_preserves_concurrent_changes(harness, monkeypatch, change):
    harness.write_task("one", "ENV A=1")
    harness.add_pool()
    original_method = ImageBuilder.build_image

    def change_task_and_build(*arguments):
        if change == "edit":
            harness.write_task("one", "ENV A=2")
        elif change == "base":
            harness.add_image("base:1", "later")
        elif change == "retire":
            harness.store.retire(["one"], note="dull")
        harness.add_pool(labels={"seen": "yes"} if change == "label" else {})
        return original_method(*arguments)

    monkeypatch.setattr(ImageBuilder, "build_image", change_task_and_build)
    result = harness.store.build(network="none")

    if change == "label":
        assert harness.get_frozen_ids() == {"one"}
        assert harness.get_tasks()["one"].labels == {"seen": "yes"}
    else:
        assert (result.frozen, harness.get_frozen_ids()) == (0, set())
        assert "changed while it was built" in result.failed[0].reason


def test_rebuild_uses_moved_base_and_keeps_log_on_failure(harness):
    harness.write_task("one", "RUN cat /mark; grep -q later /mark")
    harness.add_pool()
    harness.add_image("base:1", "later")
    assert "base:1 has moved" in harness.store.build(network="none").failed[0].reason
    assert harness.store.build(network="none", rebuild=True).frozen == 1
    log = harness.store.logs("one")["build"]

    harness.add_image("base:1", "broken")
    assert harness.store.build(network="none", rebuild=True).failed
    harness.store.gc()

    logs = harness.store.logs("one")
    assert logs["build"] == log and "broken" in logs["failed rebuild"]


def test_rebuild_keeps_imported_base_regardless_of_its_name(harness):
    taskforge_builder = TaskforgeBuilder(harness.directory / "forge")
    taskforge_builder.add_image(layers=make_base_layers("imported"))
    dockerfiles = {"taken": "FROM base:1", "unknown": "FROM absent:1", "argued": "ARG B\nFROM $B"}
    for name, text in dockerfiles.items():
        taskforge_builder.add_task(name, files={"environment/Dockerfile": f"{text}\n"})
    taskforge_builder.import_into(harness.store)
    assert harness.store.build(network="none").frozen == 3
    assert harness.store.build(network="none", rebuild=True).failed == []
    assert [harness.read_files(name)["mark"] for name in dockerfiles] == ["imported"] * 3


def test_noop_build_removes_images_of_dead_processes(harness, docker):
    harness.write_task("one", files={"task.toml": 'environment.docker_image = "base:1"\n'})
    harness.add_pool()
    docker.load_image(
        make_base_layers("left"), [make_temp_tag().replace(f"-{os.getpid()}-", "-999999999-")]
    )
    assert harness.store.build().unchanged == 1
    assert docker.list_image_ids() == set()


def _find_sleep_processes(seconds):
    def is_sleep_process(path):
        try:
            return path.read_bytes() == b"sleep\0%d\0" % seconds
        except OSError:
            return False

    return list(filter(is_sleep_process, Path("/proc").glob("[0-9]*/cmdline")))


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_interrupted_build_cleans_up_and_resumes(harness, docker, builder, stop_signal):
    sleep_seconds = 100_000 + os.getpid()
    harness.write_task("a", UNIQUE_STEP)
    harness.write_task("b", f"ENV B=1\n{UNIQUE_STEP}RUN sleep {sleep_seconds}")
    harness.add_pool()
    command = build_command_line("--store", harness.store_path, "build", "--network=none", "-j1")
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        try:
            wait_until(lambda: _find_sleep_processes(sleep_seconds))
            if stop_signal == signal.SIGKILL:
                wait_until(harness.get_frozen_ids)
        finally:
            (os.kill if stop_signal == signal.SIGKILL else os.killpg)(process.pid, stop_signal)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode != 0
    wait_until(lambda: not _find_sleep_processes(sleep_seconds))
    if stop_signal != signal.SIGKILL:
        assert (docker("ps", "-aq"), docker.list_image_ids()) == ("", set())
    assert harness.get_frozen_ids() == {"a"}
    initial_images = harness.get_image_ids("a")

    harness.write_task("b", "ENV B=2")
    harness.add_pool()
    result = harness.store.build(network="none")

    assert (result.frozen, result.unchanged, harness.get_image_ids("a")) == (1, 1, initial_images)
    assert (docker("ps", "-aq"), docker.list_image_ids()) == ("", set())


def test_sigint_or_sighup_during_single_build_cleans_up(harness, docker, builder):
    stop_signal = signal.SIGINT if builder == "buildkit" else signal.SIGHUP
    sleep_seconds = 100_000 + os.getpid()
    harness.write_task("one", f"ENV A=1\nRUN sleep {sleep_seconds}")
    revision = harness.add_pool().revision
    command = build_command_line("--store", harness.store_path, "build", "--network=none")
    with subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True) as process:
        try:
            wait_until(lambda: _find_sleep_processes(sleep_seconds))
        finally:
            os.killpg(process.pid, stop_signal)
        assert b"completed work is kept" in process.communicate(timeout=60)[1]
    assert (process.returncode != 0, harness.store.log()[0].revision) == (True, revision)
    assert (docker("ps", "-aq"), docker.list_image_ids()) == ("", set())


def test_missing_engine_raises_one_error(tmp_path):
    harness = BuildHarness(tmp_path)
    harness.write_task("one")
    revision = harness.add_pool().revision
    assert "cannot connect to a Docker engine" in harness.run_command("build", status=1).stderr
    harness.run_command("build", "-j0", status=2)
    harness.run_command("build", "--network=nome", status=2)
    with pytest.raises(UsageError, match="invalid --network"):
        harness.store.build(network="nome")
    harness.run_command("build", "nobody", status=1)
    assert harness.store.log()[0].revision == revision


def test_missing_docker_client_raises_one_error(harness, tmp_path):
    harness.write_task("one")
    harness.write_task("two", "ENV A=1")
    revision = harness.add_pool().revision
    process = harness.run_command("build", status=1, env=os.environ | {"PATH": str(tmp_path)})
    assert process.stderr.count("no `docker` on the PATH") == 1
    assert harness.store.log()[0].revision == revision
