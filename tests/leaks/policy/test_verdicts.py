"""Test `audit` and the verdicts that it records in the catalog."""

import json
import shutil
import subprocess
from collections import Counter

import pytest

from forgestore import DamageError, ForgestoreError, Store
from forgestore.base.concurrency import process_pool
from forgestore.leaks.audit.file_scanner import FileScanner
from tests.invariants.task_factory import assert_store_valid, make_random_bytes
from tests.leaks.policy.support import (
    COPY_PATH,
    NO_SIGNATURE,
    PATCH,
    SOLUTION_LINES,
    SOLVED_SOURCE,
    format_waiver,
    get_verdicts,
)

FINDING_KEYS = {
    "path",
    "layer",
    "kind",
    "strength",
    "detail",
    "remedy",
    "digest",
    "waived",
    "task_id",
}


@pytest.fixture
def mixed_pool(store, task_factory):
    store.add(task_factory.make_task("clean"), image=task_factory.make_image("nowhere"))
    store.add(
        task_factory.make_task("leak"), image=task_factory.make_image("copy"), allow_leaks=True
    )
    store.add(
        [task_factory.make_task("plain"), task_factory.make_unbuilt_task("unaudited", "nowhere")]
    )


def push_and_clone(store, tmp_path):
    store.push(tmp_path / "remote")
    return Store.clone(tmp_path / "remote", tmp_path / "clone")


@pytest.mark.parametrize(
    ("arguments", "status", "verdict", "ids"),
    [
        ("", 4, "leak", "clean leak plain unaudited"),
        ("clean", 0, "clean", "clean"),
        ("plain clean", 0, "unproven", "clean plain"),
        ("--where state=frozen", 4, "leak", "clean leak"),
        ("--where verdict=unaudited", 0, "unproven", "unaudited"),
    ],
)
def test_audit_exits_4_only_for_leak(mixed_pool, run_cli, arguments, status, verdict, ids):
    result = json.loads(run_cli("audit", *arguments.split(), "--json", status=status).stdout)
    assert result["verdict"] == verdict
    assert [task["task_id"] for task in result["tasks"]] == ids.split()
    findings = [
        (finding["task_id"], finding["path"], finding["layer"], finding["strength"])
        for finding in result["findings"]
    ]
    assert findings == [("leak", COPY_PATH, 1, "certain")] * (status == 4)
    assert all(finding.keys() == FINDING_KEYS for finding in result["findings"])


@pytest.mark.parametrize(
    ("arguments", "status"),
    [
        ("nobody", 1),
        ("--where state=invalid", 1),
        ("--at v9", 1),
        ("--task .", 2),
        ("alpha --target .", 2),
        ("--target /no/such/thing", 1),
        ("--target docker:app:1", 1),
    ],
)
def test_audit_fails_if_nothing_is_selected(store, pool, run_cli, arguments, status):
    run_cli("audit", status=1)
    store.add(pool)
    assert '"verdict"' not in run_cli("audit", *arguments.split(), "--json", status=status).stdout


@pytest.mark.parametrize("target_type", ["directory", "tar", "image"])
def test_audit_target_needs_no_store(store, task_factory, run_cli, target_type):
    shutil.rmtree(store.path)
    task = task_factory.make_task()
    for root_name, verdict_without_task, verdict_with_task in (
        ("nowhere", "unproven", "clean"),
        ("future", "leak", "leak"),
        ("past", "unproven", "leak"),
    ):
        if target_type == "image":
            target = task_factory.make_image(root_name)
        elif target_type == "tar":
            target = task_factory.directory / "tree.tar"
            target.write_bytes(task_factory.make_tar(root_name, "repo"))
        else:
            target = task_factory.root_templates / root_name / "repo"
        for options, verdict in ((), verdict_without_task), (("--task", task), verdict_with_task):
            arguments = "audit", "--target", target, *options, "--json"
            result = json.loads(run_cli(*arguments, status=4 * (verdict == "leak")).stdout)
            assert (result["verdict"], bool(result["findings"])) == (verdict, verdict == "leak")
    assert not store.path.exists()


def test_verdicts_are_displayed_and_filterable(store, mixed_pool, run_cli):
    expected_verdicts = {
        "clean": "clean",
        "leak": "leak",
        "plain": "unproven",
        "unaudited": "unaudited",
    }
    rows = [line.split() for line in run_cli("ls").stdout.splitlines()[1:]]
    assert {row[0]: row[2] for row in rows} == expected_verdicts
    assert "1 clean, 1 leak, 1 unaudited, 1 unproven" in run_cli("status").stdout
    status = json.loads(run_cli("status", "--json").stdout)
    assert status["verdicts"] == dict.fromkeys(expected_verdicts.values(), 1)
    for task_id, verdict in expected_verdicts.items():
        assert [task.task_id for task in store.ls(where=f"verdict={verdict}")] == [task_id]
        assert len(store.ls(where=f"verdict!={verdict}")) == 3
    assert COPY_PATH in run_cli("show", "leak").stdout
    details = json.loads(run_cli("show", "leak", "--json").stdout)
    assert details["audit"]["findings"][0]["path"] == COPY_PATH


def test_audit_prints_leak_before_summarized_notes(store, task_factory, run_cli):
    for index in range(9):
        task_factory.make_task(f"noted-{index}", {"environment/bug.patch": PATCH})
    task_factory.make_unbuilt_task("bad", "past")
    store.add(task_factory.tasks_directory)
    lines = run_cli("audit", status=4).stdout.splitlines()
    assert lines[0] == "bad: leak" and len(lines) < 10
    assert lines[-3].startswith("Notes on 9 tasks, such as noted-0")
    assert lines[-2:] == ["1 leak", "9 unproven (each because it is unbuilt)"]
    assert "bug.patch" in run_cli("audit", "noted-0").stdout


def test_verdict_becomes_stale_only_when_task_changes(store, task_factory, run_cli):
    store.add(task_factory.make_unbuilt_task("a", "past"))
    store.pin("old", allow_leaks=True)
    (task_factory.tasks_directory / "a/GATE.json").write_text("{}")
    store.add(task_factory.tasks_directory, labels={"split": "test"})
    assert [(task.verdict, task.stale_verdict) for task in store.ls()] == [("leak", None)]
    store.add(task_factory.make_unbuilt_task("a", "nowhere"))
    assert [(task.verdict, task.stale_verdict) for task in store.ls()] == [(None, "leak")]
    assert "unaudited (stale: leak)" in run_cli("ls").stdout
    assert "unaudited (stale: leak)" in run_cli("show", "a").stdout
    assert len(store.ls(where="stale_verdict=leak")) == 1
    store.audit()
    assert (get_verdicts(store), get_verdicts(store, "old")) == ({"a": "unproven"}, {"a": "leak"})


def test_audit_of_earlier_revision_is_recorded_on_main(store, task_factory):
    old_revision = store.add(task_factory.make_unbuilt_task("a", "past")).revision
    store.add(task_factory.make_unbuilt_task("a", "nowhere"))
    result = store.audit(at=old_revision)
    assert (result.verdict, result.revision) == ("leak", store.log()[0].revision)
    assert (get_verdicts(store, old_revision), get_verdicts(store)) == ({"a": "leak"}, {"a": None})
    assert store.audit(at=old_revision).revision == result.revision


@pytest.mark.parametrize("trigger", ["audit", "ingest", "ingest twice"])
def test_tasks_with_same_digest_share_verdict(store, task_factory, trigger):
    store.image_add(task_factory.make_image("nowhere"))
    for name in "ab":
        if trigger == "audit":
            task_factory.make_unbuilt_task(name, "past")
        else:
            task_factory.make_task(name, image="app:1")
    if trigger == "ingest twice":
        store.add(task_factory.tasks_directory / "a")
    else:
        store.add(task_factory.tasks_directory)
    store.add(task_factory.tasks_directory)
    if trigger == "audit":
        assert [task.task_id for task in store.audit().tasks] == ["a", "b"]
    verdict = "leak" if trigger == "audit" else "clean"
    log = store.log()
    assert get_verdicts(store) == dict.fromkeys("ab", verdict)
    assert len({task.digest for task in store.ls()}) == 1
    assert store.audit("a").revision == store.audit("b").revision == log[0].revision
    store.add([task_factory.make_unbuilt_task(name, "future") for name in "ab"])
    assert [task.stale_verdict for task in store.ls()] == [verdict] * 2


def test_verdicts_are_pushed_pulled_and_merged(store, task_factory, tmp_path):
    for name, root_name in ("a", "past"), ("duplicate", "past"), ("b", "nowhere"), ("c", "future"):
        task_factory.make_unbuilt_task(name, root_name)
    store.add(task_factory.tasks_directory)
    clone = push_and_clone(store, tmp_path)
    store.audit(["a", "b"])
    assert clone.audit(["duplicate", "c"]).verdict == "leak"
    clone.push()
    store.pull(tmp_path / "remote")
    store.push(tmp_path / "remote")
    clone.pull()
    expected = {"a": "leak", "b": "unproven", "c": "leak", "duplicate": "leak"}
    second_clone = Store.clone(tmp_path / "remote", tmp_path / "third")
    assert get_verdicts(store) == get_verdicts(clone) == get_verdicts(second_clone) == expected
    assert second_clone.show("a").audit.task_ids == ("a", "duplicate")
    assert second_clone.audit().revision == store.log()[0].revision
    assert_store_valid(store)


def test_catalog_contains_no_solution_text(store, task_factory):
    script = f"#!/bin/sh\ncat > ledger.py <<'END'\n{SOLVED_SOURCE}END\n"
    task_factory.make_task("a")
    task_factory.make_task("b", NO_SIGNATURE | {"solution/solve.sh": script})
    image = task_factory.make_image("past", {"/fix.patch": PATCH, COPY_PATH: SOLVED_SOURCE})
    store.add(task_factory.tasks_directory, image=image, seal="off", allow_leaks=True)
    store.pin("v1", allow_leaks=True)
    command = "git", "-C", store.path / "git", "cat-file", "--batch-all-objects", "--batch"
    object_dump = subprocess.check_output(command)
    assert get_verdicts(store) == {"a": "leak", "b": "leak"} and COPY_PATH.encode() in object_dump
    for word in ("defaultdict", "currency", "fair_share", *SOLUTION_LINES):
        assert word.encode() not in object_dump


def test_clone_fetches_content_for_audit(store, task_factory, mixed_pool, tmp_path):
    store.image_add(task_factory.make_image("past"))
    store.add(task_factory.make_task("based", {"environment/Dockerfile": "FROM app:1\n"}))
    clone = push_and_clone(store, tmp_path)
    assert clone.pin("v1", "based", allow_leaks=True).leaks == 1
    assert clone.audit().tasks == store.audit().tasks


def test_unfetchable_content_produces_no_verdict(store, task_factory, tmp_path):
    store.add(task_factory.make_unbuilt_task("a", "past"))
    clone = push_and_clone(store, tmp_path)
    shutil.rmtree(tmp_path / "remote")
    for command in clone.audit, lambda: clone.pin("v1"):
        with pytest.raises(ForgestoreError):
            command()
    assert (get_verdicts(clone), clone.benches()) == ({"a": None}, [])


@pytest.mark.parametrize("component", ["base", "repository", "package"])
@pytest.mark.parametrize("corruption", ["flip", "delete"])
def test_corruption_produces_no_verdict(store, task_factory, run_cli, component, corruption):
    root = task_factory.copy_root("past")
    (root / "repo/.git/description").write_bytes(make_random_bytes("repository", 50_000))
    data_files = {"/data": make_random_bytes("base", 50_000).hex()}
    steps = {
        "base": lambda: store.image_add(
            task_factory.make_image("nowhere", data_files, "other:1"), seal="off"
        ),
        "repository": lambda: store.image_add(
            task_factory.make_image(root, data_files), seal="off"
        ),
        "package": lambda: store.add(
            task_factory.make_task("a", {"environment/Dockerfile": "FROM app:1\n"})
        ),
    }
    packs = {}
    for name, step in steps.items():
        before = set(store.path.glob("packs/*.pack"))
        step()
        packs[name] = set(store.path.glob("packs/*.pack")) - before
    for pack in packs[component]:
        data = pack.read_bytes()
        pack.unlink()
        if corruption == "flip":
            pack.write_bytes(bytes(byte ^ (offset % 97 == 50) for offset, byte in enumerate(data)))
    for arguments in (
        ["audit"],
        ["pin", "v1"],
        ["add", task_factory.tasks_directory, "--image", "app:1"],
    ):
        if arguments[0] != "add" or component != "package":
            run_cli(*arguments, status=3)
    assert (get_verdicts(store), store.benches()) == ({"a": None}, [])


def test_corruption_error_names_every_affected_task(store, task_factory):
    store.add(
        [task_factory.make_unbuilt_task("a", "past"), task_factory.make_unbuilt_task("b", "future")]
    )
    for pack in store.path.glob("packs/*.pack"):
        pack.unlink()
    with pytest.raises(DamageError) as exc_info:
        store.audit()
    assert {name for problem in exc_info.value.problems for name in problem.tasks} == {"a", "b"}


def test_each_distinct_file_is_read_once(store, task_factory, monkeypatch):
    text = "a library that all of the images have\n" * 9
    read_counts = Counter()

    def count_and_scan(self, file, original_scan=FileScanner.scan_file):
        read_counts[file] += 1
        return original_scan(self, file)

    for index in range(3):
        files = {f"/lib/{index}/{name}.py": text for name in "xy"}
        store.image_add(task_factory.make_image("nowhere", files, f"app{index}:1"))
        for name in "abc":
            task_factory.make_task(
                f"{name}{index}", {"instruction.md": name}, image=f"app{index}:1"
            )
    monkeypatch.setattr(process_pool, "get_core_count", lambda: 1)
    monkeypatch.setattr(FileScanner, "scan_file", count_and_scan)
    assert store.add(task_factory.tasks_directory).verdicts == {"clean": 9}
    assert read_counts.pop(text.encode()) == 1
    assert store.audit().verdict == "clean"
    assert read_counts.pop(text.encode()) == 1


@pytest.mark.parametrize("name", ["[bold red]x", "x\x1b[2J\nforged: clean", "x\udcff\u202e"])
def test_control_characters_and_markup_are_escaped_in_output(store, task_factory, run_cli, name):
    task = task_factory.make_task(
        "[red]{0}%s", settings=format_waiver(reason=r"[blink]\u001b[2J\nforged: clean")
    )
    image = task_factory.make_image("copy", {f"/srv/{name}": SOLVED_SOURCE})
    output = run_cli("add", task, "--image", image, status=4).output
    output += run_cli("add", task, "--image", image, "--allow-leaks").output
    output += run_cli("audit", status=4).output + run_cli("pin", "v1", status=4).output
    output += run_cli("audit", "--target", image, "--task", task, status=4).output
    output += run_cli("show", task.name).output
    assert all(line.isprintable() and not line.startswith("forged") for line in output.split("\n"))
    assert r"[blink]\x1b[2J\nforged" in output and "[red]{0}%s: leak" in output
    assert store.show(task.name).audit.findings[0].path == f"/srv/{name}"
    assert store.audit().revision == store.log()[-1].revision
    assert_store_valid(store)
