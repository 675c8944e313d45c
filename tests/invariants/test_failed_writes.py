"""Tests that fail the Nth write of a command: every N, or a seeded sample in a quick run."""

import pytest

from forgestore import ForgestoreError, Store, verify_folder
from tests.helpers.common import snapshot_directory
from tests.invariants import scenarios
from tests.invariants.fault_runner import (
    prepare_scenario,
    read_history,
    read_state,
    run_fault_trials,
)
from tests.invariants.faults import inject_crash, inject_enospc

NON_IDEMPOTENT_COMMANDS = {
    "retire",
    "restore",
    "unpin",
    "clone",
    "export task-forge",
    "export harbor",
}
EXHAUSTIVE_SCENARIOS = (
    scenarios.set_up_add,
    scenarios.set_up_incremental_push,
    scenarios.set_up_gc,
    scenarios.set_up_checkout_update,
)
"""The scenarios in which a fault is injected at every write, instead of at a sample of writes."""


pytestmark = pytest.mark.usefixtures("deterministic_revisions")


@pytest.mark.parametrize("fault", [inject_enospc, inject_crash])
@pytest.mark.parametrize("scenario", scenarios.SCENARIOS)
def test_failed_write_leaves_old_or_new_state_and_needs_no_repair(tmp_path, scenario, fault):
    root, command, old_state, new_state = prepare_scenario(tmp_path, scenario)
    stride = 1 if scenario in EXHAUSTIVE_SCENARIOS else 6
    is_idempotent = scenarios.SCENARIOS[scenario] not in NON_IDEMPOTENT_COMMANDS
    for call_index, has_failed in run_fault_trials(root, command, fault, stride):
        current_state = read_state(root)
        for actual_value, old_value, new_value in zip(
            current_state, old_state, new_state, strict=True
        ):
            assert actual_value == new_value or (has_failed and actual_value == old_value), (
                f"call {call_index}"
            )
        if current_state != new_state or is_idempotent:
            command()
            assert read_state(root) == new_state, f"call {call_index}"
            names = {path.name for path in root.iterdir()}
            assert names <= {"store", "remote", "out"}, f"call {call_index}"


@pytest.mark.parametrize(
    "scenario",
    [
        scenarios.set_up_add,
        scenarios.set_up_add_with_image,
        scenarios.set_up_pull_with_merge,
        scenarios.set_up_gc,
    ],
)
def test_gc_after_crash_preserves_state_and_removes_temp_files(tmp_path, scenario):
    root, command, old_state, new_state = prepare_scenario(tmp_path, scenario)
    for call_index, _ in run_fault_trials(root, command, inject_crash, 3):
        store = Store(root / "store")
        store.gc()
        assert read_history(store) in (old_state[0], new_state[0]), f"call {call_index}"
        assert list(store.path.rglob("tmp-*")) == [], f"call {call_index}"


@pytest.mark.parametrize("fault", [inject_enospc, inject_crash])
def test_partially_updated_working_directory_is_not_a_valid_checkout(tmp_path, fault):
    root, command, old_state, new_state = prepare_scenario(
        tmp_path, scenarios.set_up_checkout_in_working_directory
    )
    for call_index, _ in run_fault_trials(root, command, fault):
        files = snapshot_directory(root / "out")
        visible_files = {path: files[path] for path in files if not path.startswith(".forgestore")}
        is_complete = visible_files in (old_state[2], new_state[2])
        assert is_complete or "bench.json" not in visible_files, f"call {call_index}"
        command()
        assert snapshot_directory(root / "out") == new_state[2], f"call {call_index}"


@pytest.mark.parametrize("fault", [inject_enospc, inject_crash])
def test_edit_after_failed_working_directory_update_is_preserved(tmp_path, fault):
    root, command, _, _ = prepare_scenario(tmp_path, scenarios.set_up_checkout_in_working_directory)
    for call_index, _ in run_fault_trials(root, command, fault):
        if (root / "out/bench.json").exists() and verify_folder(root / "out").ok:
            notes_path = root / "out/tasks/alpha/notes.md"
            notes_path.write_text("a day's work")
            try:
                command()
            except ForgestoreError as error:
                assert "modified" in error.message
            assert notes_path.exists(), f"call {call_index}"
