"""Tests for the order of writes, fsyncs and renames: data is durable before it is referenced."""

import os
import re
from itertools import groupby
from pathlib import Path

import pytest

from tests.invariants import scenarios
from tests.invariants.faults import intercept_writes

PATH_PATTERNS_BY_STAGE = {
    "content": r"/packs/\w+\.pack",
    "index": r"/packs/\w+\.idx",
    "git pack": r"/(objects/pack|history)/[\w-]+\.pack",
    "git index": r"/objects/pack/[\w-]+\.idx",
    "head": r"/heads/\d+",
    "ref": r"/packed-refs",
    "archive": r"/out/app\.tar",
    "setting": r"/(FORMAT|config\.toml|HEAD|config)",
}
TEMP_GIT_DIRECTORY = re.compile(r"/store/tmp/.*/(objects|refs)/")  # a sealed .git for a layer


def get_stage(path):
    if TEMP_GIT_DIRECTORY.search(str(path)):
        return None
    for stage, pattern in PATH_PATTERNS_BY_STAGE.items():
        if re.search(f"{pattern}$", str(path)):
            return stage
    return None


class DurabilityTracker:
    """Tracks unsynced files and directories, and records each operation that depends on them."""

    def __init__(self):
        self.unsynced_files = set()
        self.unsynced_names = {}
        self.rename_stages = []
        self.removal_stages = []
        self.violations = []

    def __call__(self, call_name, arguments):
        if call_name == "write":
            self.unsynced_files.add(os.fstat(arguments[0]).st_ino)
        elif call_name == "fsync":
            inode = os.fstat(arguments[0]).st_ino
            self.unsynced_files.discard(inode)
            self.unsynced_names.pop(inode, None)
        elif call_name in ("replace", "rename", "link") and get_stage(arguments[1]):
            source, path = map(Path, arguments[:2])
            if source.stat().st_ino in self.unsynced_files:
                self.violations.append(f"{path} is renamed before its data is synced")
            self._record_directory_change(path, get_stage(path))
            self.rename_stages.append(get_stage(path))
        elif call_name == "unlink" and get_stage(arguments[0]):
            path = Path(arguments[0])
            if path.suffix == ".pack" and path.with_suffix(".idx").exists():
                self.violations.append(f"{path} is removed before its index")
            self._record_directory_change(path, f"removal of {get_stage(path)}")
            self.removal_stages.append(get_stage(path))
        elif call_name == "mkdir":
            path = Path(os.fsdecode(arguments[0]))
            durable_directories = "store", "remote", "git", "packs", "heads", "history", "pack"
            if path.name in durable_directories and not TEMP_GIT_DIRECTORY.search(str(path)):
                self.unsynced_names.setdefault(path.parent.stat().st_ino, set()).add("mkdir")

    def get_unsynced_stages(self):
        return set().union(*self.unsynced_names.values())

    def _record_directory_change(self, path, stage):
        if unsynced_stages := self.get_unsynced_stages() - {stage}:
            message = f"{path} changes before the directory of {unsynced_stages} is synced"
            self.violations.append(message)
        self.unsynced_names.setdefault(path.parent.stat().st_ino, set()).add(stage)


def trace_scenario(tmp_path, scenario):
    (tmp_path / "root").mkdir()
    command = scenario(tmp_path / "root")
    tracker = DurabilityTracker()
    with intercept_writes(tracker):
        command()
    return tracker


# Output files, such as checkouts and archives, are not synced: the store can regenerate them.
@pytest.mark.parametrize(
    "scenario",
    [
        scenario
        for scenario, name in scenarios.SCENARIOS.items()
        if name not in ("image save", "seal")
    ],
)
def test_files_are_synced_before_rename_and_directories_before_next_step(tmp_path, scenario):
    tracker = trace_scenario(tmp_path, scenario)
    assert tracker.violations == []
    assert tracker.get_unsynced_stages() == set()


@pytest.mark.parametrize(
    ("scenario", "expected_order"),
    [
        (scenarios.set_up_add, ["content", "index", "git pack", "git index", "ref"]),
        (scenarios.set_up_retire, ["git pack", "git index", "ref"]),
        (scenarios.set_up_pin, ["git pack", "git index", "ref"]),
        (scenarios.set_up_first_push, ["content", "index", "git pack", "head", "ref"]),
        (scenarios.set_up_incremental_push, ["content", "index", "git pack", "head", "ref"]),
        (scenarios.set_up_pull_with_merge, ["content", "index", "git pack", "git index", "ref"]),
    ],
)
def test_write_order_is_content_then_index_then_git_objects_then_ref(
    tmp_path, scenario, expected_order
):
    rename_stages = trace_scenario(tmp_path, scenario).rename_stages
    assert list(dict.fromkeys(rename_stages)) == expected_order
    assert rename_stages[-len(expected_order) :] == expected_order
    assert rename_stages.count("ref") == 1


@pytest.mark.parametrize("scenario", [scenarios.set_up_image_add, scenarios.set_up_add_with_image])
def test_image_and_task_packs_are_written_before_any_index(tmp_path, scenario):
    rename_stages = trace_scenario(tmp_path, scenario).rename_stages
    stages = [stage for stage, _ in groupby(rename_stages)]
    assert stages == ["content", "index", "git pack", "git index", "ref"]
    assert rename_stages.count("ref") == 1


def test_gc_writes_new_pack_and_removes_indexes_before_packs(tmp_path):
    tracker = trace_scenario(tmp_path, scenarios.set_up_gc)
    assert tracker.rename_stages == ["content", "index", "git pack", "git index"]
    expected_stages = ["index"] * 3 + ["content"] * 3 + ["git index"] * 2 + ["git pack"] * 2
    assert tracker.removal_stages == expected_stages
