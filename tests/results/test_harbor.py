"""Test the parsing and recording of Harbor trials."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.helpers import harbor
from tests.helpers.container_tools import run_offline
from tests.operations.gate.support import (
    REWARD_PATH,
    SOLVE_COMMAND,
    SOLVED_CONDITION,
    add_image,
    get_verdicts,
    write_task,
)
from tests.results.support import (
    make_exception_info,
    read_notes,
    read_outcomes,
    read_problems,
    read_valid_results,
    write_file,
    write_trial,
)

FULL_REWARD = {"reward": 1.0}
ZERO_REWARD = {"reward": 0.0}


@pytest.mark.parametrize(
    ("rewards", "exception", "outcome", "reward"),
    [
        (FULL_REWARD, None, "solved", 1),
        ({"reward": 0.5, "style": 1}, None, "failed", 0.5),
        ({"reward": 1, "style": 0}, None, "solved", 1),
        ({"tests": 1, "style": 0}, None, "failed", 0),
        ({"reward": float("nan")}, None, "error", None),
        (None, None, "error", None),
        (ZERO_REWARD, "AgentTimeoutError", "stopped", 0),
        (FULL_REWARD, "AgentTimeoutError", "solved", 1),
        (None, "AgentTimeoutError", "error", None),
        (ZERO_REWARD, "ContextWindowExceededError", "stopped", 0),
        (ZERO_REWARD, "AgentSafetyRefusalError", "failed", 0),
        (ZERO_REWARD, "ApiRateLimitError", "error", None),
        (FULL_REWARD, "ApiOverloadedError", "error", None),
        (ZERO_REWARD, "RuntimeError", "error", None),
        (None, "VerifierTimeoutError", "error", None),
        (None, "CancelledError", "error", None),
    ],
)
def test_outcome_follows_from_reward_and_exception(tmp_path, rewards, exception, outcome, reward):
    (record,) = read_valid_results(write_trial(tmp_path / "night", "t", rewards, exception)).records
    assert (record.outcome, record.reward, record.warning) == (outcome, reward, None)
    assert (record.run, record.task_id, record.model) == ("night", "t", "small")


def test_crash_fails_with_warning_and_invalid_reward_is_error(tmp_path):
    write_trial(tmp_path, "crash", ZERO_REWARD, "NonZeroAgentExitCodeError")
    write_trial(tmp_path, "invalid", ZERO_REWARD, "AgentTimeoutError", reward_valid=False)
    actual = [
        (record.outcome, bool(record.warning)) for record in read_valid_results(tmp_path).records
    ]
    assert actual == [("failed", True), ("error", False)]


def test_step_limits_unreported_by_harbor_count_as_stopped(tmp_path):
    turns = {"config": {"agent": {"kwargs": {"max_turns": 5}}}}
    for name, turn_count in ("terminus", 5), ("early", 4):
        write_trial(
            tmp_path,
            name,
            ZERO_REWARD,
            agent_result={"metadata": {"n_episodes": turn_count}},
            **turns,
        )
    exception_info = make_exception_info(
        "NonZeroAgentExitCodeError", 'stdout: {"subtype":"error_max_turns"}'
    )
    write_trial(tmp_path, "claude", ZERO_REWARD, exception_info=exception_info)
    mini_trial = write_trial(tmp_path, "mini", ZERO_REWARD)
    trajectory_path = mini_trial / "agent/mini-swe-agent.trajectory.json"
    write_file(trajectory_path, {"info": {"exit_status": "LimitsExceeded"}, "messages": []})
    expected_stops = dict.fromkeys(["terminus", "claude", "mini"], "stopped")
    assert read_outcomes(tmp_path) == expected_stops | {"early": "failed"}


def test_every_step_affects_trial_outcome(tmp_path):
    def make_step(name, rewards, exception=None):
        verifier_result = rewards and {"rewards": rewards}
        return {
            "step_name": name,
            "verifier_result": verifier_result,
            "exception_info": make_exception_info(exception),
        }

    first_step = make_step("a", FULL_REWARD)
    half_reward = {"reward": 0.5}
    write_trial(
        tmp_path,
        "timeout",
        half_reward,
        step_results=[first_step, make_step("b", ZERO_REWARD, "AgentTimeoutError")],
    )
    write_trial(
        tmp_path,
        "api",
        half_reward,
        step_results=[first_step, make_step("b", ZERO_REWARD, "ApiError")],
    )
    write_trial(
        tmp_path,
        "ungraded",
        FULL_REWARD,
        step_results=[first_step, make_step("b", None, "AgentTimeoutError")],
    )
    complete_trial = write_trial(
        tmp_path, "complete", FULL_REWARD, step_results=[first_step, make_step("b", FULL_REWARD)]
    )
    for name in "ab":
        trace_document = {"steps": [], "final_metrics": {"total_steps": 3}}
        last_trace = write_file(
            complete_trial / f"steps/{name}/agent/trajectory.json", trace_document
        )
    assert read_outcomes(tmp_path) == {
        "timeout": "stopped",
        "api": "error",
        "ungraded": "error",
        "complete": "solved",
    }
    (record,) = read_valid_results(complete_trial).records
    assert (record.steps, record.trace) == (6, str(last_trace))


def test_agent_files_are_not_results_and_links_are_not_followed(tmp_path):
    trial = write_trial(tmp_path / "job", "t", ZERO_REWARD)
    write_file(trial / "agent/results.json", [{"task_id": "t", "status": "solved"}])
    (trial / "agent/trajectory.json").symlink_to(write_file(tmp_path / "private", b"mine"))
    (write_trial(tmp_path / "job", "running") / "result.json").unlink()
    (record,) = read_valid_results(tmp_path / "job").records
    assert (record.outcome, record.trace) == ("failed", None)
    assert "trajectory.json: was not kept" in read_notes(tmp_path / "job")
    assert "running__job: has no result.json" in read_notes(tmp_path / "job")
    write_file(trial / "lock.json", b"{")
    assert "its lock.json is corrupt" in read_problems(trial)


def test_trials_match_by_digest_and_count_as_attempts(store, pool, tmp_path):
    store.add(pool)
    digests = {task.task_id: task.harbor_digest for task in store.ls()}
    for name, digest in ("renamed", digests["alpha"]), ("beta", "sha256:" + "0" * 64):
        trial = write_trial(tmp_path / "first", name, FULL_REWARD)
        write_file(trial / "lock.json", {"task": {"name": name, "digest": digest}})
        write_file(trial / "agent/trajectory.json", b"{}")
    result = store.runs_add([tmp_path / "first"])
    assert (result.added, result.unmatched) == (1, ["beta"])
    assert store.runs_add([tmp_path / "first"]).revision == result.revision
    with store.trace("first", "alpha") as trace:
        assert trace.read() == b"{}"
    store.runs_add([write_trial(tmp_path / "second", "alpha", ZERO_REWARD)], name="first")
    assert (store.stats().solved, store.stats().attempted) == (1, 2)


def test_arm_without_reward_determines_gate_verdict(store, pool, tmp_path):
    store.add(pool)
    missing_solution = make_exception_info(
        "FileNotFoundError", "Solution script not found: solve.sh"
    )
    write_trial(tmp_path / "nop", "alpha", ZERO_REWARD, agent="nop")
    write_trial(
        tmp_path / "oracle", "alpha", ZERO_REWARD, agent="oracle", exception_info=missing_solution
    )
    write_trial(tmp_path / "nop", "beta", None, "RewardFileNotFoundError", agent="nop")
    write_trial(tmp_path / "nop", "gamma", ZERO_REWARD, agent="nop")
    store.runs_add([tmp_path / "nop", tmp_path / "oracle"])
    assert [task.gate for task in store.ls()] == ["no-solution", "error", "partial"]


@harbor.needs_harbor
def test_harbor_jobs_on_checkout_match_gate_verdicts(docker, store, tmp_path):
    add_image(store)
    two_reward_script = (
        f"{SOLVED_CONDITION}; echo '{{\"a\": 1, \"b\": '$((!$?))'}}' > {REWARD_PATH}.json"
    )
    write_task(tmp_path / "pool/two-rewards", test=two_reward_script)
    write_task(
        tmp_path / "pool/slow", solve=f"sleep 30; {SOLVE_COMMAND}", toml="agent.timeout_sec = 1.9"
    )
    store.add(tmp_path / "pool")
    store.checkout("main", tmp_path / "out", load=True)
    arms = "nop", "oracle"
    commands = [
        harbor.prepare_job_command(tmp_path / arm, tmp_path / "out/tasks", arm) for arm in arms
    ]
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda command: run_offline(*command), commands))
    job_directories = [tmp_path / arm / arm for arm in arms]
    tasks = store.ls()
    recorded_digests = {
        record.harbor_digest for record in read_valid_results(*job_directories).records
    }
    assert recorded_digests == {task.harbor_digest for task in tasks}
    result = store.runs_add(job_directories)
    assert not result.runs
    assert store.runs_add(job_directories).revision == result.revision
    expected = {"two-rewards": "pass", "slow": "oracle-fails"}
    assert {task.task_id: task.gate for task in store.ls()} == expected
    assert get_verdicts(store.gate(jobs=2)) == expected


def test_unnamed_trials_use_directory_name_as_attempt(tmp_path):
    for name in ("one", "two"):
        write_file(tmp_path / name / "result.json", {"task_name": "a", "agent_info": {"name": "x"}})
    assert [record.attempt for record in read_valid_results(tmp_path).records] == ["one", "two"]
