"""Tests of a gate's container environment, and of how failed runs are reported."""

import io
import os
import signal
import subprocess
import time
from functools import partial

import pytest

from forgestore import Store
from forgestore.base import redaction
from forgestore.errors import ForgestoreError
from forgestore.image.engine.sandbox import Sandbox
from forgestore.operations.gate.reward import NESTED_REWARD_NOTE
from tests.helpers.common import (
    build_command_line,
    make_task,
    run_cli,
    run_cli_json,
    snapshot_directory,
)
from tests.helpers.container_tools import make_shell_layer
from tests.helpers.images import make_image
from tests.operations.gate.support import (
    REWARD_PATH,
    SOLVED_CONDITION,
    add_image,
    get_verdicts,
    make_test_script,
    write_task,
)

SECRET_KEY = "sk-0123456789abcdef"


def test_container_has_resource_limits_and_no_network(add_task, store):
    probe_script = (
        "cd /sys/fs/cgroup; echo net $(ls /sys/class/net/*/address | cut -d/ -f5).\n"
        "cat memory.max cpu.max memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us"
    )
    add_task("new", solve=probe_script, toml="environment.cpus = 1\nenvironment.memory_mb = 64")
    add_task("old", solve=probe_script, toml='environment.cpus = 1\nenvironment.memory = "0.0625G"')
    store.gate()
    for name in "new", "old":
        gate_log = store.logs(name)["gate"]
        assert "net lo.\n" in gate_log
        assert f"\n{64 << 20}\n100000" in gate_log


def test_infrastructure_failure_produces_error_verdict(add_task, store):
    add_image(store, "localhost/dies:1", Entrypoint=["false"])
    failing_healthcheck = {"Test": ["CMD", "false"], "Interval": 10**8, "Retries": 1}
    add_image(store, "localhost/sick:1", Healthcheck=failing_healthcheck)
    cases = {
        "dies": ("the container exited at startup", {"image": "localhost/dies:1"}),
        "sick": ("reports the container as unhealthy", {"image": "localhost/sick:1"}),
        "no-user": ("nobody-here", {"toml": 'agent.user = "nobody-here"'}),
        "no-workdir": ("/absent", {"toml": 'environment.workdir = "/absent"'}),
        "crash": ("wrote no reward", {"test": "kill -SEGV $$"}),
        "bad-size": ("not a size such as 2G", {"toml": 'environment.memory = "much"'}),
        "endless-size": ("not a size such as 2G", {"toml": 'environment.memory = "infG"'}),
        **{
            value: ("cpus", {"toml": f"environment.cpus = {value}"})
            for value in ("inf", "nan", "-1")
        },
    }
    for name, (_, task_options) in cases.items():
        add_task(name, **task_options)
    for result in run_cli_json("gate", status=1)["results"]:
        assert result["verdict"] == "error", result
        assert cases[result["task_id"]][0] in result["reason"]
        assert "http+docker" not in result["reason"]


def test_engine_failure_does_not_replace_stored_result(
    add_task, store, docker, monkeypatch, tmp_path
):
    add_task("a")
    revision = store.gate().revision
    original_run = Sandbox.run_command

    def kill_and_run(container, *arguments, **options):
        docker("kill", *docker("ps", "-q").split())
        return original_run(container, *arguments, **options)

    monkeypatch.setattr(Sandbox, "run_command", kill_and_run)
    second_report = store.gate(again=True)
    assert (get_verdicts(second_report), second_report.revision) == ({"a": "error"}, revision)
    assert not docker("ps", "-aq")

    monkeypatch.setenv("DOCKER_HOST", f"unix://{tmp_path}/absent")
    with pytest.raises(ForgestoreError, match="cannot connect to a Docker engine"):
        store.gate(again=True)
    assert get_verdicts(store.gate()) == {"a": "pass"}


def test_repeated_runs_detect_flaky_task(add_task, store, monkeypatch):
    add_task("a", test=make_test_script(f"{SOLVED_CONDITION} -a ! -e /tmp/unlucky"))
    assert get_verdicts(store.gate()) == {"a": "pass"}
    original_start = Sandbox.start_container
    setup_commands = iter(["true"] * 3 + ["touch /tmp/unlucky"])

    def start_with_setup_command(container, timeout):
        original_start(container, timeout)
        container.run_command(next(setup_commands), user=None)

    monkeypatch.setattr(Sandbox, "start_container", start_with_setup_command)
    [result] = store.gate(repeat=2).results
    assert (result.verdict, result.empty, result.oracle) == ("flaky", (0, 0, 0), (1, 1, 0))
    assert run_cli_json("gate", status=4)["skipped"] == ["a"]


def test_gate_handles_unusual_task_layouts(add_task, store, tmp_path):
    nested_reward_command = (
        f"""echo '{{"reward": {{"reward": '$(cat {REWARD_PATH}.txt)', "detail": "x"}}}}'"""
    )
    compose = "services: {main: {privileged: true}}"
    add_task(
        "nested",
        test=f"{make_test_script(SOLVED_CONDITION)}; {nested_reward_command} > {REWARD_PATH}.json",
    )
    add_task("unsolved", solve=None)
    add_task("unsolved-and-free", solve=None, test=make_test_script("true"))
    add_task("free-then-broken", test=f"{SOLVED_CONDITION} || echo 1 > {REWARD_PATH}.txt")
    add_task("compose", files={"environment/docker-compose.yaml": compose})
    add_task("compose-as-test-data", files={"tests/docker-compose.yaml": compose})
    steps = {"steps/one/instruction.md": "Go.", "steps/one/tests/test.sh": "true"}
    add_task("steps", toml='steps = [{name = "one"}]', files=steps)
    store.add(make_task(tmp_path / "unbuilt"))
    harbor_hint = "so Harbor's `oracle` and `nop` jobs serve as its gate"
    assert {result.task_id: (result.verdict, result.reason) for result in store.gate().results} == {
        "nested": ("pass", NESTED_REWARD_NOTE),
        "unsolved": ("no-solution", None),
        "unsolved-and-free": ("empty-passes", None),
        "free-then-broken": ("empty-passes", "in the oracle arm, the verifier wrote no reward"),
        "compose": ("error", f"it has a compose file, {harbor_hint}"),
        "compose-as-test-data": ("pass", None),
        "steps": ("error", f"it has several steps, {harbor_hint}"),
        "unbuilt": ("error", "it is unbuilt; run `forgestore build`"),
    }


def test_separate_verifier_gets_environment_files_in_its_workdir(add_task, store):
    add_task(
        "a",
        solve="touch /logs/artifacts/a",
        test=make_test_script("test -e /srv/given -a -e /logs/artifacts/a"),
        toml='verifier.environment.workdir = "/srv"',
        files={"environment/Dockerfile": None, "environment/given": "x"},
    )
    assert get_verdicts(store.gate()) == {"a": "pass"}


def test_host_variables_are_passed_only_on_request_and_redacted_in_logs(
    add_task, store, monkeypatch
):
    host_variables = {"KEY": SECRET_KEY, "OTHER": "of-the-host", "HTTP_PROXY": "of-the-host"}
    for name, value in host_variables.items():
        monkeypatch.setenv(name, value)
    add_task(
        "a",
        test=f"env; {make_test_script(SOLVED_CONDITION + ' -a ${#K} = 19 -a $P = 4711')}",
        toml='verifier.env = {K = "${KEY}", P = "${PIN}", O = "${OTHER:-default}"}',
    )
    assert "pass it with --env KEY" in run_cli("gate", status=1).stdout
    assert "UNSET is not set" in run_cli("gate", "--env", "UNSET", status=2).stderr
    run_cli("gate", "--env", "KEY", "--env", "PIN=4711")
    log = run_cli("logs", "a").stdout
    assert {"K=${KEY}", "P=${PIN}", "O=default"} <= set(log.splitlines())
    assert "of-the-host" not in log
    assert not any(
        SECRET_KEY.encode() in (data or b"") for _, data in snapshot_directory(store.path).values()
    )


def test_redaction_leaves_no_part_of_a_value():
    variables = {"A": SECRET_KEY[:10], "B": SECRET_KEY, "ONE": "1", "NONE": "", "RAW": "\udcff" * 8}
    text = b"%s 1 12 %s" % (SECRET_KEY.encode(), b"\xff" * 8)
    assert redaction.redact_variables(text, variables) == b"${B} ${ONE} 12 ${RAW}"
    for padding in range(len(SECRET_KEY)):
        output = io.BytesIO(SECRET_KEY.encode() * 20_000 + b"." * padding)
        tail = redaction.read_redacted_tail(output, {"B": SECRET_KEY})
        assert not set(tail) & set(SECRET_KEY.encode())


@pytest.mark.parametrize("stop_signal", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize(("jobs", "task_ids"), [("1", ["slow"]), ("1", []), ("2", [])])
def test_interrupted_gate_leaves_engine_unchanged(
    store, docker, tmp_path, stop_signal, jobs, task_ids
):
    add_image(store)
    add_image(store, "localhost/other:1", Env=["A=1"])
    store.add(write_task(tmp_path / "slow", test="sleep 601"))
    store.add(write_task(tmp_path / "slower", test="sleep 601", image="localhost/other:1"))
    store.image_load(["localhost/other:1"])
    initial_state = docker.list_tags(), docker.list_image_ids()
    command = build_command_line("--store", store.path, "gate", "-j", jobs, *task_ids)
    # A background job ignores SIGINT.
    reset_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, start_new_session=True, preexec_fn=reset_sigint) as process:
        try:
            while len(docker("ps", "-q").split()) < int(jobs):
                assert process.poll() is None
                time.sleep(0.05)
            (os.killpg if stop_signal == signal.SIGINT else os.kill)(process.pid, stop_signal)
            assert process.wait(60) != 0
        finally:
            process.kill()
    assert not docker("ps", "-aq")
    assert (docker.list_tags(), docker.list_image_ids()) == initial_state
    assert [task.gate for task in store.ls()] == [None, None]


def test_interrupted_gate_keeps_completed_results(add_task, store):
    add_task("a")
    add_task("b", test="sleep 601")

    def raise_interrupt(stage, done_count, total_count):
        if (stage, done_count) == ("Running gates", 1):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        Store(store.path, progress=raise_interrupt).gate(jobs=1)
    assert [task.gate for task in store.ls()] == ["pass", None]


@pytest.mark.parametrize("tags", [["localhost/mine:1"], []])
def test_gate_keeps_image_that_user_loaded(docker, store, tmp_path, tags):
    image_id = make_image(tmp_path / "image.tar", [make_shell_layer()])
    store.add(write_task(tmp_path / "a"), image=tmp_path / "image.tar")
    docker.load_image([make_shell_layer()], tags)
    initial_tags = docker.list_tags()
    assert docker.list_image_ids() == {image_id} == {store.ls()[0].env_id}
    assert get_verdicts(store.gate()) == {"a": "pass"}
    assert (docker.list_tags(), docker.list_image_ids()) == (initial_tags, {image_id})
