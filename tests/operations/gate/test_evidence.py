"""Tests that gate results are stored by digest, are synced, and restrict what can be pinned."""

from forgestore import Store
from tests.helpers.common import run_cli, run_cli_json, run_git
from tests.operations.gate.support import (
    SOLVE_COMMAND,
    SOLVED_CONDITION,
    get_verdicts,
    make_test_script,
)


def get_stored_verdicts(store):
    return {task.task_id: task.gate for task in store.ls()}


def test_gate_result_is_reused_until_task_changes(add_task, store):
    add_task(
        "a",
        solve=f"printf solving; {SOLVE_COMMAND}",
        test=f"echo testing >&2; {make_test_script(SOLVED_CONDITION)}; exit 7",
    )
    first_output = run_cli_json("gate")
    [result] = first_output["results"]
    field_values = [result[key] for key in ("task_id", "verdict", "empty", "oracle")]
    assert field_values == ["a", "pass", [0], [1]]
    assert run_cli_json("gate") == first_output | {"skipped": ["a"]}
    assert run_cli_json("gate", "--again")["results"][0]["oracle"] == [1, 1]
    assert (store.log()[0].action, store.log()[0].tasks) == ("gate", 1)
    assert run_cli("logs", "a").stdout.splitlines() == [
        *("# gate", "=== the empty arm, run 1", "--- test.sh exited with 7", "testing"),
        *("=== the oracle arm, run 1", "--- solve.sh exited with 0", "solving"),
        *("--- test.sh exited with 7", "testing"),
    ]
    assert "solving" not in run_git(store.path / "git", "log", "--all", "-p")

    add_task("a", solve="true")
    assert [(task.gate, task.stale_gate) for task in store.ls()] == [(None, "pass")]
    assert "ungated (stale: pass)" in run_cli("ls").stdout
    assert "oracle-fails" in run_cli("gate", status=4).stdout


def test_gate_runs_with_same_variables_are_combined(add_task, store, tmp_path):
    add_task(
        "a",
        solve=f"test $L = good || exit 3; {SOLVE_COMMAND}",
        toml='solution.env.L = "${LUCK:-good}"',
    )
    store.push(tmp_path / "remote")
    run_cli("--store", tmp_path / "other", "clone", tmp_path / "remote")
    other_store = Store(tmp_path / "other")
    [failed_result] = store.gate(env={"LUCK": "bad", "UNUSED": "x"}).results
    assert (failed_result.verdict, failed_result.reason, failed_result.env) == (
        "oracle-fails",
        "solve.sh exited with 3",
        ("LUCK",),
    )
    assert store.gate(env={"LUCK": "good"}).skipped == ["a"]

    assert get_verdicts(other_store.gate(env={"LUCK": "good"})) == {"a": "pass"}
    other_store.push()
    store.pull(tmp_path / "remote")
    assert get_stored_verdicts(store) == {"a": "flaky"}
    [combined_result] = store.gate(env={"LUCK": "good"}, again=True).results
    assert (combined_result.verdict, combined_result.oracle, combined_result.log) == (
        "flaky",
        (0, 1, 1),
        failed_result.log,
    )
    assert get_verdicts(store.gate()) == get_stored_verdicts(store) == {"a": "pass"}


def test_gate_results_merge_locally_and_across_remote(add_task, store, tmp_path):
    for name in "abc":
        add_task(name, solve=f"echo I am {name}; {SOLVE_COMMAND}")
    add_task("d", solve="true")
    remote = tmp_path / "remote"
    store.push(remote)
    run_cli("--store", tmp_path / "other", "clone", remote)
    other_store = Store(tmp_path / "other")
    store.gate(["a"])
    store.gate(["b"])
    assert get_stored_verdicts(store) == {"a": "pass", "b": "pass", "c": None, "d": None}
    assert get_verdicts(other_store.gate(["c", "d"])) == {"c": "pass", "d": "oracle-fails"}
    other_store.push()
    store.pull(remote)
    store.push(remote)
    other_store.pull()
    for synced_store in store, other_store:
        assert get_stored_verdicts(synced_store) == {
            "a": "pass",
            "b": "pass",
            "c": "pass",
            "d": "oracle-fails",
        }
        assert synced_store.gate().skipped == list("abcd")
        synced_store.gc()
        assert all(f"I am {name}" in synced_store.logs(name)["gate"] for name in "abc")
        assert synced_store.verify().ok


def test_pin_rejects_failed_gate(add_task, store):
    add_task("good")
    add_task("free", test=make_test_script("true"))
    add_task("broken", test="true")
    add_task("unsolved", solve=None)
    run_cli("gate", "unsolved")
    run_cli("gate", "broken", status=1)
    run_cli("gate", status=4)
    add_task("new", solve=f"{SOLVE_COMMAND} again")

    for condition, expected_ids in {
        "gate=pass": ["good"],
        "gate=ungated": ["new"],
        "gate!=pass": ["broken", "free", "new", "unsolved"],
        "gate~e*": ["broken", "free"],
    }.items():
        assert [task.task_id for task in store.ls(where=[condition])] == expected_ids
    expected_counts = dict.fromkeys(["pass", "empty-passes", "error", "no-solution", "ungated"], 1)
    assert run_cli_json("status")["gates"] == expected_counts
    assert run_cli_json("gate", "--where", "gate=pass")["skipped"] == ["good"]

    error_output = run_cli_json("pin", "v1", status=4)
    assert [problem["path"] for problem in error_output["problems"]] == ["free"]
    run_cli("pin", "v1", "--allow-failed", "--require", "gated", status=4)
    error_output = run_cli_json(
        "pin", "v1", "good", "new", "broken", "--require", "gated", status=1
    )
    assert [problem["path"] for problem in error_output["problems"]] == ["broken", "new"]
    assert store.benches() == []

    assert "1 task with a failed gate" in run_cli("pin", "v1", "--allow-failed").stderr
    run_cli("pin", "v2", "--where", "gate=pass", "--require", "gated")
    assert [(bench.tasks, bench.ungated, bench.failed) for bench in store.benches()] == [
        (5, 3, 1),
        (1, 0, 0),
    ]
    assert "Failed: 1" in run_git(store.path / "git", "cat-file", "tag", "v1")
