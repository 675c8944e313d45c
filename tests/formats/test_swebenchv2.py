"""Test the import of pull requests in SWEBenchV2 0.3's format."""

import io
import json
import shutil
import subprocess
import tarfile

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from forgestore import ForgestoreError, Store, UsageError
from forgestore.formats.swebenchv2 import changes
from forgestore.formats.swebenchv2.schema import PullRequestFile
from tests.formats.taskforge import get_task_identities
from tests.formats.test_swebenchv2_score import NEW_SOURCE, OLD_SOURCE, PARTIAL_SOURCE
from tests.helpers import harbor
from tests.helpers.common import snapshot_directory
from tests.helpers.container_tools import make_shell_layer
from tests.operations.gate.support import SHELL_IMAGE, add_image

HELPER_SOURCE = (
    "def describe(ledger):\n    return ', '.join(str(entry.amount) for entry in ledger)\n"
)
PATCH = "@@ -1,3 +1,3 @@\n a\n-b\n+B\n c"


def make_file_record(name, status="modified", before=None, after=None, **fields):
    texts = {"before_edit": before, "after_edit": after}
    return {
        "filename": name,
        "status": status,
        **{key: value for key, value in texts.items() if value is not None},
    } | fields


def make_pull_request(number, *files):
    question = f"PR#{number}\nTitle:\nCheck {{x}} é\nDescription:\nNone"
    return {
        "question": question,
        "files": list(files) or [make_file_record("a.py", before=OLD_SOURCE, after=NEW_SOURCE)],
    }


def write_extraction(directory, *requests):
    path = directory / "log.json"
    document = {"repository": "team/app", "total_prs": len(requests), "prs": requests}
    path.write_text(json.dumps(document, ensure_ascii=False, indent=2))
    return path


def read_tar_files(path):
    with tarfile.open(fileobj=io.BytesIO(path.read_bytes())) as tar:
        return {
            member.name.partition("/")[2]: tar.extractfile(member).read().decode()
            for member in tar
            if member.isreg()
        }


REQUEST_WITH_ALL_STATUSES = make_pull_request(
    7,
    make_file_record("src/a.py", before=OLD_SOURCE, after=NEW_SOURCE, sha="5e1f"),
    make_file_record("src/é b.py", "added", after=HELPER_SOURCE),
    make_file_record("old.txt", "removed", before="bye"),
    make_file_record("win.bat", before="a\r\nb\r\n", after="a\r\nc"),
    make_file_record("lib/m.py", "renamed", "", PARTIAL_SOURCE.upper(), previous_filename="m.py"),
)


def test_pull_request_becomes_task_without_solution_in_environment(store, tmp_path):
    assert store.import_swebenchv2(write_extraction(tmp_path, REQUEST_WITH_ALL_STATUSES)).added == 1
    store.checkout("main", tmp_path / "out")
    task = tmp_path / "out/tasks/team__app-7"
    before = {
        "src/a.py": OLD_SOURCE,
        "old.txt": "bye",
        "win.bat": "a\r\nb\r\n",
        "m.py": PARTIAL_SOURCE.upper(),
    }
    after = {
        "src/a.py": NEW_SOURCE,
        "src/é b.py": HELPER_SOURCE,
        "win.bat": "a\r\nc",
        "lib/m.py": PARTIAL_SOURCE.upper(),
    }
    assert snapshot_directory(task / "environment").keys() == {"Dockerfile", "workspace.tar"}
    assert read_tar_files(task / "environment/workspace.tar") == before
    assert read_tar_files(task / "solution/merged.tar") == after
    assert (task / "instruction.md").read_text().startswith(REQUEST_WITH_ALL_STATUSES["question"])
    assert json.loads((task / "pull_request.json").read_text())["files"][0]["sha"] == "5e1f"

    subprocess.run(["tar", "-xf", task / "environment/workspace.tar"], cwd=tmp_path, check=True)
    work_directory = tmp_path / "workspace"
    subprocess.run(["git", "apply", task / "solution/gold.patch"], cwd=work_directory, check=True)
    patched_files = {
        name: data.decode()
        for name, (file_type, data) in snapshot_directory(work_directory).items()
        if file_type == "file"
    }
    patched_files["lib/m.py"] = patched_files.pop("m.py")  # a pure rename has no hunks
    assert patched_files == after


def test_ids_and_digests_are_stable(store, tmp_path):
    unnumbered_request = make_pull_request(0) | {"question": "Check x"}
    requests = [
        make_pull_request(7),
        unnumbered_request,
        unnumbered_request | {"pr_info": {"number": 9}},
    ]
    store.import_swebenchv2(write_extraction(tmp_path, *requests))
    other_store = Store.init(tmp_path / "other")
    path = write_extraction(tmp_path, *requests[::-1], make_pull_request(7))
    path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert "twice" in other_store.import_swebenchv2(path).notes[0].reason
    digests = {task.task_id: task.digest for task in store.ls()}
    assert digests == {task.task_id: task.digest for task in other_store.ls()}
    assert len(digests) == 3 and digests.keys() > {"team__app-7", "team__app-9"}
    assert store.import_swebenchv2(path).unchanged == 3 and len(store.log()) == 1


@pytest.mark.parametrize(
    ("file_record", "before", "after", "warning"),
    [
        (
            make_file_record("a", before="a\nb\nc\nd\n", patch=PATCH),
            "a\nb\nc\nd\n",
            "a\nB\nc\nd\n",
            None,
        ),
        (
            make_file_record("a", "renamed", "", "a\nB\nc\nd", patch=PATCH),
            "a\nb\nc\nd",
            "a\nB\nc\nd",
            None,
        ),
        (
            make_file_record("a", "modified", "a\nb\nc\nz", "a\nB\nc\n", patch=PATCH),
            "a\nb\nc\n",
            "a\nB\nc\n",
            "other",
        ),
        (
            make_file_record("a", "modified", "", "", patch=PATCH),
            "a\nb\nc\n",
            "a\nB\nc\n",
            "only the lines",
        ),
        (
            make_file_record("a", "modified", "x\r\n", "x\n", patch="@@ -1 +1 @@\n-x\r\n+x"),
            "x\r\n",
            "x\n",
            None,
        ),
        (make_file_record("a", "modified", "x\n", "", patch="@@ -1 +0,0 @@\n-x"), "x\n", "", None),
        (make_file_record("a", "modified", "", "x\n", additions=1, deletions=0), "", "x\n", None),
        (
            make_file_record("a", "modified", "x\ny\n", "", additions=1, deletions=1),
            None,
            None,
            "no content",
        ),
        (
            make_file_record("a", "added", patch="@@ -0,0 +1 @@\n+x\n\\ No newline at end of file"),
            None,
            "x",
            None,
        ),
        (make_file_record("a", "added", after="", additions=0), None, "", None),
        (make_file_record("a", "added", after="", additions=9), None, None, "no content"),
        (make_file_record("a", "added", after="x\0"), None, None, "binary"),
        (make_file_record("a", "deleted", patch="@@ -1 +0,0 @@\n-x"), "x\n", None, None),
        (make_file_record("a", "renamed", "", "x\n"), "x\n", "x\n", None),
    ],
)
def test_file_contents_are_reconstructed_from_extraction(file_record, before, after, warning):
    change_set = changes.reconstruct_changes(
        [PullRequestFile(**file_record), PullRequestFile("z", "added", after_edit="z")]
    )
    contents = (change_set.get_files_before().get("a"), change_set.get_files_after().get("a"))
    assert contents == tuple(None if text is None else text.encode() for text in (before, after))
    assert warning in change_set.warnings["a"] if warning else not change_set.warnings


TEXTS = st.lists(st.sampled_from(["a\n", "b\n", "é\n", "\n"]), min_size=1, max_size=14).map("".join)


@settings(max_examples=40)
@given(TEXTS, TEXTS, st.sampled_from(["", "end"]))
def test_either_version_is_derived_from_other_and_git_patch(
    tmp_path_factory, before, after, suffix
):
    after += suffix
    assume(before != after)
    directory = tmp_path_factory.mktemp("diff")
    (directory / "a").write_text(before)
    (directory / "b").write_text(after)
    process = subprocess.run(
        ["git", "diff", "--no-index", "a", "b"], cwd=directory, capture_output=True
    )
    patch = "@@" + process.stdout.decode().partition("\n@@")[2].removesuffix("\n")
    for contents in ((before, ""), ("", after)):
        file_record = PullRequestFile("a", "modified", *contents, patch)
        [change] = changes.reconstruct_changes([file_record]).files
        assert (change.before, change.after) == (before.encode(), after.encode())


def test_all_invalid_pull_requests_are_reported_and_skippable(store, tmp_path):
    names = ["../x", "/x", "a//b", "a/.git/config", "a\nb", "", "n" * 256]
    invalid_requests = [
        make_pull_request(index, make_file_record(name, "added", after="x"))
        for index, name in enumerate(names)
    ]
    invalid_requests += [
        make_pull_request(20) | {"files": []},
        make_pull_request(21, make_file_record("a", before="x", after="x")),
        make_pull_request(
            22,
            make_file_record("a", "added", after="x"),
            make_file_record("a/b", "added", after="x"),
        ),
        make_pull_request(23, make_file_record("a", "melted")),
        make_pull_request(24, make_file_record("a", "added", after="x" * (16 << 20) + "x")),
        make_pull_request(99, make_file_record("b", "added", after="x")),
        make_pull_request(25) | {"question": " "},
        {"files": []},
        None,
    ]
    path = write_extraction(tmp_path, make_pull_request(99), *invalid_requests)
    with pytest.raises(ForgestoreError, match="nothing was added") as exc_info:
        store.import_swebenchv2(path)
    locations = [problem.path.split()[0] for problem in exc_info.value.problems]
    assert locations == [f"prs[{index + 1}]" for index in range(len(invalid_requests))]
    assert store.ls() == []
    result = store.import_swebenchv2(path, skip_invalid=True, prefix="p-")
    assert len(result.skipped) == len(invalid_requests)
    assert [task.task_id for task in store.ls()] == ["p-team__app-99"]


@pytest.mark.parametrize("text", ["", "[]", '{"prs": []}', '{"repository": "a/b"}', "[" * 9999])
def test_file_in_other_format_is_rejected(store, tmp_path, text):
    (tmp_path / "log.json").write_text(text)
    with pytest.raises(ForgestoreError, match=r"log\.json (is not SWEBenchV2 output|has no pull)"):
        store.import_swebenchv2(tmp_path / "log.json")


def test_base_must_be_image_name_or_stored_image(store, tmp_path):
    add_image(store)
    [image] = store.image_ls()
    path = write_extraction(tmp_path, make_pull_request(1))
    for base, expected_id in [
        (SHELL_IMAGE, image.id),
        (image.id[7:19], image.id),
        ("debian:12", None),
    ]:
        store.import_swebenchv2(path, base=base)
        assert store.ls()[0].env_id == expected_id
    for base in ("a\nRUN b", "a b", "", "a@b", "sha256:" + "0" * 64):
        with pytest.raises(UsageError):
            store.import_swebenchv2(path, base=base)


@harbor.needs_harbor
def test_imported_tasks_pass_gate_and_exports_run_in_harbor(docker, store, pool_builder, tmp_path):
    """Test that imported tasks pass the gate, and that their exports run in Harbor.

    Harbor starts slowly, so the same job also covers a swe-task-forge task and export.
    """
    add_image(store)
    path = write_extraction(tmp_path, REQUEST_WITH_ALL_STATUSES)
    store.import_swebenchv2(path, base=SHELL_IMAGE)
    files = {
        "environment/Dockerfile": "ARG BASE\nFROM $BASE\nADD tree.tar /workspace/\n",
        "solution/solve.sh": "#!/bin/sh\necho 1 > /workspace/main.py\n",
        "tests/test.sh": "#!/bin/sh\ngrep -c 1 /workspace/main.py > /logs/verifier/reward.txt\n",
    }
    taskforge_task_id = f"a #1@{pool_builder.add_image(layers=[make_shell_layer()])[7:19]}"
    pool_builder.add_task(taskforge_task_id, files=files)
    pool_builder.import_into(store)
    assert store.build(network="none").frozen == 2
    assert store.audit(["team__app-7"]).verdict == "clean"
    [gate_result] = store.gate(["team__app-7"]).results
    assert (gate_result.verdict, *gate_result.empty, *gate_result.oracle) == ("pass", 0, 1)
    assert store.import_swebenchv2(path, base=SHELL_IMAGE).unchanged == 1

    store.export_harbor("main", dataset := tmp_path / "dataset")
    store.export_task_forge(output_directory := tmp_path / "out")
    new_store = Store.init(tmp_path / "fresh")
    new_store.import_task_forge(
        output_directory / "tasks", environments=output_directory / "environments"
    )
    assert get_task_identities(new_store) == get_task_identities(store)
    shutil.rmtree(dataset / taskforge_task_id)
    (output_directory / "tasks/tasks" / taskforge_task_id).rename(dataset / taskforge_task_id)
    for tarball in output_directory.glob("environments/*/image.tar.gz"):
        docker("load", "--input", tarball)
    rewards = harbor.run_job(tmp_path, dataset, "oracle")
    assert rewards == {taskforge_task_id: {"reward": 1}, "team__app-7": {"reward": 1}}
    assert store.runs_add(tmp_path / "oracle").unmatched == []
